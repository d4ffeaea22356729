"""Models, adapters, ranks and replicas that come, go and restart."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import quote

from policies.pool import Tuning
from router.fleet import monitor
from router.fleet.catalog import Catalog
from router.fleet.models import Served
from tests.support.openai_server import PlainServer
from tests.support.scripted import ScriptedReplica, answer, chat, rig, status
from tests.support.waiting import eventually_async

QUICK = ("--health-check-interval-secs", 0.05)
LONG = "A prompt that fills several blocks. " * 20


async def serving(*cards, metrics=""):
    replica = await ScriptedReplica(cards).start()
    replica.metrics = metrics
    return replica


async def expected_hit(r, body):
    return json.loads((await r.admin("/explain", "POST", json=body)).data)["replicas"][0]["cached_tokens"]


async def test_each_model_has_its_own_replicas_and_the_listing_is_merged():
    a = await serving({"id": "a", "max_model_len": 99}, {"id": "alias"})
    b = await serving({"id": "b"}, {"id": "tuned", "parent": "b"})
    plain_b = await serving({"id": "b"})
    async with rig([a, b, plain_b]) as r:
        for model, replica in [("a", a), ("alias", a), *[("tuned", b)] * 4]:
            response = await r.post(chat(f"{model} {len(r.seen)} " * 30, model=model))
            assert response.headers["x-kvroute-replica"] == replica.url
        listing = json.loads((await r.call("GET", r.url + "/v1/models")).data)
        assert sorted(card["id"] for card in listing["data"]) == ["a", "alias", "b", "tuned"]
        assert {"id": "a", "max_model_len": 99} in listing["data"]
        unknown = await r.post(chat(model="c"))
        assert unknown.status == 404
        assert json.loads(unknown.data)["error"]["message"] == "The model `c` does not exist."


async def test_with_one_model_the_replica_judges_an_unknown_name():
    async with rig() as r:
        await r.post(chat(model="other"))
        assert len(r.seen) == 1


async def test_a_url_that_is_no_inference_server_gets_no_requests():
    replica = await serving({"id": "m"})
    replica.script = status(404)
    wrong = replica.url + "/v1/chat/completions"
    async with rig([await serving(), replica], "--policy", "round_robin") as r:
        await r.router.fleet.remove(replica.url)
        r.router.fleet.add(wrong)
        await r.router.fleet.settled()
        assert [(await r.post()).status for _ in range(4)] == [200] * 4
        worker = json.loads((await r.admin(f"/workers/{wrong}")).data)
        assert not worker["is_healthy"]
        assert worker["trouble"].startswith("it has neither /health nor /v1/models")


async def test_a_server_with_no_health_path_is_up_if_it_lists_models():
    replica = await serving({"id": "m"})
    replica.health = 404
    async with rig([replica]) as r:
        assert (await r.post()).status == 200


async def test_a_request_with_no_model_goes_to_a_server_that_names_one():
    named = await serving({"id": "m"})
    async with rig([await serving()]) as r:
        r.router.fleet.add(named.url)
        await r.router.fleet.settled()
        response = await r.post({"messages": chat()["messages"]})
        assert response.headers["x-kvroute-replica"] == named.url
    named.kill()


async def test_a_replica_that_wants_a_key_for_its_models_is_reported_once(caplog):
    async with PlainServer(api_key="theirs").running() as server, rig() as r:
        replica = r.router.fleet.add(server.url)
        await r.router.fleet.settled()
        await replica.ask_models()
        (record,) = [each for each in caplog.records if "lists no model" in each.message]
        assert (record.replica, record.status) == (server.url, 401)
        assert "--api-key" in record.message


async def test_adapters_and_salts_do_not_share_a_prefix():
    async with rig([await serving({"id": "m"}, {"id": "x", "parent": "m"})]) as r:
        await r.post(chat(LONG, model="x"))
        assert await expected_hit(r, chat(LONG, model="x")) > 0
        assert await expected_hit(r, chat(LONG)) == 0
        assert await expected_hit(r, chat(LONG, cache_salt="x")) == 0


async def test_each_rank_is_a_target_and_a_client_may_choose_one():
    metrics = "".join(f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in range(2))
    async with rig([await serving({"id": "m"}, metrics=metrics)], "--policy", "round_robin") as r:
        names = {(await r.post()).headers["x-kvroute-replica"] for _ in range(2)}
        assert names == {f"{r.replicas[0].url}@{rank}" for rank in range(2)}
        assert {seen.headers["x-data-parallel-rank"] for seen in r.seen} == {"0", "1"}
        for _ in range(2):
            response = await r.post(headers={"x-data-parallel-rank": "1"})
            assert response.headers["x-kvroute-replica"].endswith("@1")
        await r.post(headers={"x-data-parallel-rank": "7"})
        assert r.seen[-1].headers["x-data-parallel-rank"] == "7"


async def test_a_replica_that_restarts_between_two_probes_starts_empty():
    replica = await serving({"id": "m"}, metrics="process_start_time_seconds 1\n")
    async with rig([replica], *QUICK) as r:
        await r.post(chat(LONG))
        assert await expected_hit(r, chat(LONG)) > 0
        (before,) = r.router.fleet.engines
        replica.metrics = "process_start_time_seconds 2\n"
        await eventually_async(lambda: any(e is not before and e.available for e in r.router.fleet.engines))
        assert await expected_hit(r, chat(LONG)) == 0


async def test_a_replica_that_is_down_at_first_joins_when_it_is_up():
    replica = await serving({"id": "m"})
    replica.health = 503
    async with rig([replica], *QUICK) as r:
        assert (await r.post()).status == 503
        (worker,) = json.loads((await r.admin("/workers")).data)["workers"]
        assert (worker["is_healthy"], worker["trouble"]) == (False, "its health check answers 503")
        replica.health = 200
        await eventually_async(lambda: r.router.gateway.unready is None)
        assert (await r.post()).status == 200


async def test_a_removed_replica_finishes_its_work_takes_no_more_and_returns_empty():
    gate = asyncio.Event()

    async def gated(seen):
        await gate.wait()
        await answer(seen)

    async with rig() as r:
        old, new = r.replicas[0], await serving({"id": "m"})
        old.script = gated
        running = asyncio.create_task(r.post(chat(LONG)))
        await eventually_async(lambda: old.requests)
        assert (await r.admin("/workers", "POST", json={"url": new.url})).status == 200
        removal = asyncio.create_task(r.admin(f"/workers/{quote(old.url, safe='')}?wait=true", "DELETE"))
        await eventually_async(lambda: [e.available for e in r.router.fleet.engines] == [False, True])
        assert (await r.post()).headers["x-kvroute-replica"] == new.url
        assert not removal.done()
        gate.set()
        assert (await running).status == 200
        assert json.loads((await removal).data)["status"] == "removed"
        await r.router.fleet.remove(new.url)
        new.kill()
        r.router.fleet.add(old.url)
        await eventually_async(lambda: r.router.gateway.unready is None)
        assert await expected_hit(r, chat(LONG)) == 0


async def test_one_bad_listing_does_not_cost_a_replica_its_index(monkeypatch):
    monkeypatch.setattr(monitor, "MODELS_SECS", 0)
    async with rig(1, *QUICK) as r:
        await r.post(chat(LONG))
        r.replicas[0].models = "garbage"
        await asyncio.sleep(0.3)
        assert await expected_hit(r, chat(LONG)) > 0


async def test_a_new_model_under_the_same_name_gets_its_own_tokenizer():
    loaded, kept = [], []

    class Reader:
        keep_only = kept.append

        async def load(self, names, source, max_length):
            loaded.append(source)

    catalog = Catalog("random", Tuning(), Reader(), [])
    for root in ("org/old", "org/old", "org/new"):
        catalog.update([Served(("m",), root=root)])
        await catalog.tokenizers_tried()
    assert loaded == ["org/old", "org/new"]
    catalog.update([Served(("other",), root="org/other")])
    await catalog.tokenizers_tried()
    assert kept[-1] == {"other"}


async def test_nobody_waits_for_the_tokenizer_of_a_model_that_has_left():
    reader = SimpleNamespace(load=lambda *_: asyncio.Event().wait())
    catalog = Catalog("random", Tuning(), reader, [])
    catalog.update([Served(("m",), root="org/m")])
    waiting = asyncio.create_task(catalog.tokenizers_tried())
    await asyncio.sleep(0)
    catalog.update([])
    await asyncio.wait_for(waiting, 30)


async def test_a_load_that_starts_again_for_more_names_is_still_awaited():
    loaded = asyncio.Event()

    async def load(*_):
        await loaded.wait()

    catalog = Catalog("random", Tuning(), SimpleNamespace(load=load, keep_only=lambda _: None), [])
    catalog.update([Served(("m",), root="org/m")])
    waiting = asyncio.create_task(catalog.tokenizers_tried())
    await asyncio.sleep(0)
    catalog.update([Served(("m",), frozenset({"adapter"}), root="org/m")])
    await asyncio.sleep(0.01)
    assert catalog.awaits_first_tokenizer
    assert not waiting.done()
    loaded.set()
    await asyncio.wait_for(waiting, 30)
    assert not catalog.awaits_first_tokenizer


async def test_a_router_is_not_ready_until_a_late_replicas_tokenizer_has_been_tried():
    replica, gate = await serving({"id": "m"}), asyncio.Event()
    replica.health = 503
    async with rig([replica], *QUICK, "--tokenizer", "slow") as r:

        async def load(*_):
            await gate.wait()

        r.router.reader.load, replica.health = load, 200
        await eventually_async(lambda: any(engine.available for engine in r.router.fleet.engines))
        assert r.router.gateway.unready == "starting"
        gate.set()
        await eventually_async(lambda: r.router.gateway.unready is None)
