import json

import pytest

from replica.command.errors import UsageError
from replica.command.options import flag, parse
from router.compat import IGNORED, REFUSED, RENAMED, translate
from router.settings import Settings
from tests.support.scripted import ScriptedReplica, chat, completion, rig, status


def test_a_vllm_router_command_line_works():
    argv, remarks = translate(
        [
            *("--host", "127.0.0.1", "--worker-urls", "http://a:1", "http://b:2", "--policy", "kv_aware"),
            *("--kv-event-source", "http://a:1=tcp://a:5557", "--kv-event-source", "http://b:2=tcp://b:5557"),
            *("--kv-event-block-size=16", "--max-concurrent-requests", "-1", "--enable-igw"),
            *("--prometheus-port", "9", "--queue-timeout-secs=30", "--model-path", "org/model"),
        ]
    )
    settings = parse(Settings, argv, "kvroute")
    assert (settings.policy, settings.admin_port, settings.max_hold_secs) == ("cache_aware", 9, 30)
    assert (len(settings.worker_urls), len(settings.kv_event_source), settings.tokenizer) == (
        2,
        2,
        ["org/model"],
    )
    named = [remark.split()[0] for remark in remarks]
    assert named == ["--policy", "--kv-event-block-size", "--max-concurrent-requests", "--enable-igw"]


@pytest.mark.parametrize("argv", [["--vllm-pd-disaggregation"], ["--prefill", "http://a:1", "9000"]])
def test_disaggregation_is_refused(argv):
    with pytest.raises(UsageError, match=f"{argv[0]} is not supported: .* no prefill/decode"):
        translate(argv)


def test_no_flag_of_ours_is_shadowed():
    ours = set(map(flag, Settings.model_fields))
    assert not ours & {*IGNORED, *REFUSED, *RENAMED}
    assert ours >= set(RENAMED.values())


async def test_the_other_routers_admin_routes():
    extra = await ScriptedReplica().start()
    async with rig() as r:
        first = r.replicas[0].url
        await r.admin(f"/add_worker?url={extra.url}", "POST")
        assert json.loads((await r.admin("/list_workers")).data) == {"urls": [first, extra.url]}
        assert json.loads((await r.admin("/get_loads")).data)["workers"][0] == {"worker": first, "load": 0}
        assert json.loads((await r.admin("/get_model_info")).data)["model_id"] == "m"
        await r.admin(f"/remove_worker?url={extra.url}", "POST")
        assert json.loads((await r.admin("/get_server_info")).data)["workers"][0]["url"] == first
        assert b"admin port" in (await r.call("GET", r.url + "/list_workers")).data
    extra.kill()


async def test_a_flush_empties_the_index_only_if_the_replica_did_flush():
    body = chat("A prompt that fills several blocks. " * 20)
    async with rig() as r:
        await r.post(body)
        for code, flushed in [(404, False), (200, True)]:
            r.script(status(code))
            assert (
                json.loads((await r.admin("/flush_cache", "POST")).data)["workers"][0]["flushed"] is flushed
            )
            (replica,) = json.loads((await r.admin("/explain", "POST", json=body)).data)["replicas"]
            assert (replica["cached_tokens"] == 0) is flushed


async def test_cors_is_the_replicas_business_unless_origins_are_set():
    async def open_to_all(seen):
        seen.reply(completion(), lines=b"access-control-allow-origin: *\r\n")

    asking = {"origin": "https://app.example", "access-control-request-headers": "authorization"}
    allowed = "access-control-allow-origin"
    for flags, origin in [
        ((), "*"),
        (("--cors-allowed-origins", "https://app.example"), "https://app.example"),
    ]:
        async with rig(1, "--api-key", "k", *flags) as r:
            r.script(open_to_all)
            preflight = await r.call("OPTIONS", r.url + "/v1/chat/completions", headers=asking)
            refused, served = await r.post(headers=asking), await r.post(headers=asking | {"x-api-key": "k"})
            assert [reply.headers.getall(allowed) for reply in (preflight, served)] == [[origin]] * 2
            assert refused.headers.get(allowed) == (origin if flags else None)
            stranger = await r.post(headers={"origin": "https://other.example", "x-api-key": "k"})
            assert (allowed in stranger.headers) is not bool(flags)
