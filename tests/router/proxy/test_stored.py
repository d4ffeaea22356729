"""Responses that a replica keeps are found again from any router, and only by their tenant."""

import json

import pytest

from tests.support.scripted import ScriptedReplica, rig, status

RESPONSES = "/v1/responses"
A, B = ({"x-api-key": key} for key in ("key-a", "key-b"))


async def storing():
    replica, kept = await ScriptedReplica().start(), set()

    async def script(seen):
        body = json.loads(seen.body or b"{}")
        wanted = body.get("previous_response_id") if seen.path == RESPONSES else seen.path.split("/")[3]
        if wanted and wanted not in kept:
            return seen.reply(b"{}", 404)
        kept.add(made := body.get("request_id", wanted))
        state = "cancelled" if seen.path.endswith("/cancel") else "completed"
        return seen.reply(json.dumps({"id": made, "status": state}).encode())

    replica.script = script
    return replica


@pytest.fixture
def tenants(tmp_path):
    (path := tmp_path / "t.yaml").write_text(
        "{secret: 0123456789abcdef, tenants: {a: {keys: [key-a]}, b: {keys: [key-b]}}}"
    )
    return "--tenants-file", path


async def statuses(r, response_id, headers):
    url = f"{r.url}{RESPONSES}/{response_id}"
    replies = [
        await r.post({"input": "more", "previous_response_id": response_id}, RESPONSES, headers=headers),
        await r.call("GET", url, headers=headers),
        await r.call("POST", url + "/cancel", headers=headers),
    ]
    return [reply.status for reply in replies]


@pytest.mark.parametrize("with_tenants", [False, True])
async def test_any_router_finds_the_replica_that_holds_a_response(tenants, with_tenants):
    replicas, flags = (
        [await storing() for _ in range(4)],
        ("--policy", "round_robin", *tenants * with_tenants),
    )
    async with rig(replicas, *flags) as first, rig(replicas, *flags) as second:
        for _ in range(4):
            made = json.loads((await first.post({"input": "hi"}, RESPONSES, headers=A)).data)
            assert await statuses(second, made["id"], A) == [200, 200, 200]


async def test_another_tenant_can_neither_read_nor_overwrite_it(tenants):
    async with rig([await storing()], *tenants) as r:
        mine = json.loads((await r.post({"input": "hi"}, RESPONSES, headers=A)).data)["id"]
        asked = len(r.seen)
        assert await statuses(r, mine, B) == [404, 404, 404]
        assert len(r.seen) == asked
        theirs = await r.post({"input": "hi", "request_id": mine}, RESPONSES, headers=B)
        assert json.loads(theirs.data)["id"] != mine


@pytest.mark.parametrize(
    "body", [b'{"input": "hi"}' + b" \n" * 5000, '{"input": "hi"}'.encode("utf-16")], ids=["blanks", "utf-16"]
)
async def test_any_json_that_an_engine_reads_gets_our_id(body):
    async with rig([await storing()]) as r:
        assert (
            json.loads((await r.post(body, RESPONSES)).data)["id"]
            == json.loads(r.seen[-1].body)["request_id"]
        )


async def test_without_a_store_the_body_is_not_edited():
    async with rig() as r:
        r.script(status(400))
        await r.post(body := b'{"input" : "hi"}', RESPONSES)
        assert r.seen[-1].body == body
