"""What passes between client and replica, and what is released when either leaves."""

import asyncio
import json
import random

import pytest

from router.proxy.events import EventSplitter
from tests.support.scripted import DONE, answer, chat, chunk, completion, request_bytes, rig, stall
from tests.support.waiting import eventually_async


@pytest.mark.parametrize(
    "body",
    [
        b'{ "z":1.50, "model":"m",\n"messages":[{"role":"user","odd":{"b":1,"a":"\\u00e9"},"content":"x"}]}',
        b"{not json",
        b"\xff\xfe",
        b"[]",
    ],
)
async def test_the_replica_gets_the_clients_bytes(body):
    async with rig() as r:
        response = await r.post(body, path="/v1/chat/completions?a=%20b", headers={"x-mine": "1"})
        assert response.data == completion()
        seen = r.seen[0]
        assert (seen.body, seen.path, seen.headers["x-mine"]) == (body, "/v1/chat/completions?a=%20b", "1")


async def test_the_client_gets_the_replicas_bytes_however_they_are_cut():
    stream = b": ping\n\n" + chunk("é") + chunk().replace(b"\n", b"\r\n") + chunk("", "stop") + DONE
    rng = random.Random(2)

    async def in_shreds(seen):
        seen.start()
        cuts = sorted(rng.sample(range(1, len(stream)), 12))
        seen.write(*(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)), b"")

    async with rig() as r:
        r.script(in_shreds)
        for _ in range(30):
            assert (await r.post(chat(stream=True))).data == stream


def test_the_splitter_gives_whole_events_and_loses_nothing():
    rng = random.Random(3)
    for _ in range(300):
        events = [b"data: %d" % n + rng.choice([b"\n\n", b"\r\n\r\n"]) for n in range(rng.randrange(1, 6))]
        data, splitter, found = b"".join(events) + b"data: part", EventSplitter(), []
        while data:
            size = rng.randrange(1, 20)
            found += splitter.feed(data[:size])
            data = data[size:]
        assert (found, splitter.rest) == (events, b"data: part")


async def test_a_reply_that_ends_with_its_connection_is_whole():
    async def old_server(seen):
        seen.writer.write(b"HTTP/1.0 200 OK\r\nset-cookie: a=1\r\nset-cookie: b=2\r\n\r\n" + completion())
        seen.drop()

    async with rig() as r:
        r.script(old_server)
        response = await r.post()
        assert response.data == completion()
        assert response.headers.getall("set-cookie") == ["a=1", "b=2"]


async def test_request_ids_are_kept_or_made_and_the_reply_says_where_it_ran():
    async with rig() as r:
        kept, made = await r.post(headers={"X-Request-Id": "abc"}), await r.post()
        assert kept.headers["x-request-id"] == r.seen[0].headers["x-request-id"] == "abc"
        assert made.headers["x-request-id"] == r.seen[1].headers["x-request-id"] != "abc"
        assert made.headers["x-kvroute-replica"] == r.replicas[0].url


async def one_chunk_then_stall(seen):
    seen.start()
    seen.write(chunk())
    await seen.stall()


@pytest.mark.parametrize(
    ("script", "streamed"), [(stall, False), (stall, True), (one_chunk_then_stall, True)]
)
async def test_clients_that_leave_close_their_upstream_and_free_every_counter(script, streamed):
    async with rig(2, "--max-hold-secs", 0) as r:
        r.script(script)
        clients = [await r.connect(request_bytes(chat(f"{n} " * 99, stream=streamed))) for n in range(100)]
        await eventually_async(lambda: len(r.seen) == 100)
        assert r.load == 100
        for _, writer in clients:
            writer.close()
        await eventually_async(lambda: r.idle and all(seen.closed for seen in r.seen))
        assert len(r.seen) == 100


async def test_clients_that_leave_while_held_free_every_counter():
    async with rig(1, "--policy", "dynamo_queue") as r:  # it holds by a plain rule
        r.script(stall)
        clients = [await r.connect(request_bytes(chat(f"{n:3} " * 8000, stream=True))) for n in range(100)]
        pool = r.router.catalog.dispatchers["m"].pool
        await eventually_async(lambda: pool.held)
        for _, writer in clients:
            writer.close()
        await eventually_async(lambda: r.idle and not r.router.server.connections)


async def test_a_client_that_leaves_just_as_its_reply_begins_is_no_error(caplog):
    async def as_it_leaves(seen):
        await answer(seen)
        for connection in r.router.server.connections:
            connection.abort()

    async with rig() as r:
        r.script(as_it_leaves)
        for number in range(10):
            await r.raw(request_bytes(chat(stream=number % 2 == 0)))
        await eventually_async(lambda: r.idle)
    assert "Traceback" not in caplog.text


async def test_open_streams_stay_counted_over_many_health_rounds():
    async with rig(1, "--health-check-interval-secs", 0.01) as r:
        r.script(one_chunk_then_stall)
        clients = [await r.connect(request_bytes(chat(stream=True))) for _ in range(20)]
        await eventually_async(lambda: len(r.seen) == 20)
        await asyncio.sleep(0.35)
        assert json.loads((await r.admin("/workers")).data)["workers"][0]["load"] == 20
        for _, writer in clients:
            writer.close()
        await eventually_async(lambda: r.idle)


async def test_a_later_turn_follows_its_prefix_with_no_tokenizer_and_no_events():
    async with rig(4) as r:
        r.script(answer)
        homes = set()
        for user in range(12):
            body = chat(f"User {user} has a long question. " * 40)
            home = (await r.post(body)).headers["x-kvroute-replica"]
            homes.add(home)
            body["messages"] += [{"role": "assistant", "content": "hi"}, {"role": "user", "content": "more"}]
            later = await r.post(body)
            assert later.headers["x-kvroute-replica"] == home
            assert int(later.headers["x-kvroute-expected-cached-tokens"]) > 200
        assert len(homes) > 1


@pytest.mark.parametrize(
    "path",
    [
        "/reset_prefix_cache",
        "/sleep",
        "/v1/load_lora_adapter",
        "/collective_rpc",
        "/metrics",
        "/v1/chat/completions/../../sleep",
        "/v1/chat/completions/%2e%2e/%2e%2e/sleep",
        "//sleep",
        "/v1/responses/../load_lora_adapter",
        "/v1/responses/..%2fload_lora_adapter/cancel",
        "/v1/responses/../cancel",
        "http://127.0.0.1/sleep",
    ],
)
async def test_control_paths_are_not_forwarded_however_they_are_spelled(path):
    async with rig() as r:
        for method in (b"POST", b"GET", b"OPTIONS"):
            reply = await r.raw(b"%b %b HTTP/1.1\r\nconnection: close\r\n\r\n" % (method, path.encode()))
            assert reply.startswith(b"HTTP/1.1 404")
        assert not r.seen


async def test_a_wrong_deadline_header_is_named():
    async with rig() as r:
        response = await r.post(headers={"x-kvroute-max-hold-secs": "soon"})
        assert response.status == 400
        assert b"x-kvroute-max-hold-secs" in response.data


async def test_chats_that_open_with_one_block_keep_their_replica():
    async with rig(2) as r:
        away = r.router.fleet.replicas[r.replicas[1].url]
        away.draining = True  # so that all begin on one, which then looks as if it had a hot prefix
        r.router.fleet.suspect(away)
        chats = [chat(f"{user} {'opens briefly. ' * 7}") for user in range(4)]
        for body in chats:
            await r.post(body)
        r.router.fleet.add(away.url)
        for body in chats:
            body["messages"] += [
                {"role": "assistant", "content": "hi"},
                {"role": "user", "content": "more " * 20},
            ]
            assert (await r.post(body)).headers["x-kvroute-replica"] == r.replicas[0].url


async def test_each_admin_path_points_to_its_port():
    async with rig() as r:
        for resource in r.router.admin.app.router.resources():
            reply = await r.call("GET", r.url + resource.canonical)
            assert reply.status != 404 or b"on the admin port" in reply.data, resource.canonical
