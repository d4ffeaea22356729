import base64
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import chat, completion, rig

LONG = "A prompt that fills several blocks. " * 20


async def test_explain_names_the_warm_replica_and_changes_nothing():
    async with rig(3) as r:
        home = (await r.post(chat(LONG))).headers["x-kvroute-replica"]
        warm, cold, again = [
            json.loads((await r.admin("/explain", "POST", json=chat(text))).data)
            for text in (LONG, "x" + LONG, "x" + LONG)
        ]
        assert (warm["choice"], warm["exact_tokens"]) == (home, False)
        assert [each["url"] for each in warm["replicas"] if each["cached_tokens"]] == [home]
        assert cold["choice"] == again["choice"]
        assert [each["cached_tokens"] for each in again["replicas"]] == [0, 0, 0]
        assert len(r.seen) == 1


async def test_explain_counts_token_ids_exactly_and_refuses_what_is_not_json():
    async with rig() as r:
        answer = json.loads((await r.admin("/explain", "POST", json={"prompt": list(range(40))})).data)
        assert (answer["prompt_tokens"], answer["exact_tokens"]) == (40, True)
        assert (await r.admin("/explain", "POST", data=b"{")).status == 400


async def test_metrics_count_requests_and_tokens_and_keep_names_as_text():
    async def with_usage(seen):
        seen.reply(
            completion(prompt_tokens=50, completion_tokens=7, prompt_tokens_details={"cached_tokens": 32})
        )

    async with rig() as r:
        r.script(with_usage)
        await r.post(chat("a secret prompt", model='junk"\n'))
        text = (await r.admin("/metrics")).data.decode()
        values = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
        names = (
            "requests_total",
            "prompt_tokens_total",
            "cached_tokens_total",
            "output_tokens_total",
            "overhead_seconds_count",
        )
        assert [values[f"kvroute_{name}"] for name in names] == [1, 50, 32, 7, 1]
        assert "secret" not in text
        assert "junk" not in text


async def test_holding_can_be_turned_off_live():
    async with rig() as r:
        changed = await r.admin("/settings", "PATCH", json={"max_hold_secs": 0})
        assert json.loads(changed.data)["max_hold_secs"] == 0
        assert r.router.catalog.dispatchers["m"].pool.tuning.max_hold_secs == 0
        assert (
            b"did you mean max_hold_secs" in (await r.admin("/settings", "PATCH", json={"max_hold": 1})).data
        )
        assert (
            await r.admin("/settings", "PATCH", json={"queue_size": 5, "max_hold_secs": -1})
        ).status == 400
        assert r.router.catalog.tuning.queue_size != 5


async def test_wrong_replica_urls_are_named():
    async with rig() as r:
        assert b"did you mean http://h:1" in (await r.admin("/workers", "POST", json={"url": "h:1"})).data
        assert r.replicas[0].url.encode() in (await r.admin("/workers/http://127.0.0.1:1", "DELETE")).data


async def test_off_loopback_only_metrics_and_probes_are_open():
    # The rig binds loopback whatever the setting says.
    async with rig(1, "--admin-host", "0.0.0.0") as r:
        statuses = [
            (await r.admin(path)).status for path in ("/metrics", "/readiness", "/workers", "/settings")
        ]
        assert statuses == [200, 200, 403, 403]


async def test_the_admin_key_is_a_bearer_token_or_a_password():
    basic = "Basic " + base64.b64encode(b"anyone:k").decode()
    async with rig(1, "--admin-key", "k") as r:
        for header, status in [
            ("", 401),
            ("Bearer x", 401),
            ("Basic !", 401),
            ("Bearer k", 200),
            (basic, 200),
        ]:
            assert (await r.admin("/workers", headers={"authorization": header})).status == status


@pytest.mark.parametrize("headers", [{"origin": "https://elsewhere.example"}, {"host": "rebound.example"}])
async def test_a_web_page_cannot_use_the_admin_port(headers):
    async with rig() as r:
        response = await r.admin("/workers", "POST", json={"url": "http://127.0.0.1:1"}, headers=headers)
        assert (response.status, len(r.router.fleet.replicas)) == (403, 1)
