"""The client's side of HTTP: framing, limits and slow peers."""

import asyncio
import gzip
import json
import random

import pytest

from router.http import server
from tests.support.scripted import CHAT, DONE, chat, chunk, completion, request_bytes, rig, stall
from tests.support.waiting import eventually_async

CLOSE = b"connection: close\r\n"
POST = b"POST %b HTTP/1.1\r\n" % CHAT.encode()


@pytest.fixture(autouse=True)
def quick_sweep(monkeypatch):
    monkeypatch.setattr(server, "SWEEP_SECS", 0.02)


async def test_a_chunked_body_arrives_whole_and_its_trailers_do_not():
    body = json.dumps(chat()).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\nx-late: 1\r\n\r\n"
    async with rig() as r:
        reply = await r.raw(POST + CLOSE + b"transfer-encoding: chunked\r\n\r\n" + chunks)
        assert reply.startswith(b"HTTP/1.1 200")
        assert r.seen[0].body == body
        assert not {"x-late", "transfer-encoding"} & r.seen[0].headers.keys()


@pytest.mark.parametrize(
    "lines",
    [
        b"content-length: 2\r\ntransfer-encoding: chunked\r\n",
        b"transfer-encoding: chunked\r\ncontent-length: 2\r\n",
        b"content-length: 2\r\ncontent-length: 3\r\n",
        b"content-length: +2\r\n",
        b"content-length: 2, 2\r\n",
        b"content-length : 2\r\n",
        b"transfer-encoding: gzip, chunked\r\n",
        b"transfer-encoding: identity\r\n",
        b"x-a: 1\r\n folded\r\n",
        b"x-a: 1\ncontent-length: 2\r\n",
    ],
)
async def test_ambiguous_framing_is_refused(lines):
    async with rig() as r:
        reply = await r.raw(POST + lines + b"\r\n0\r\n\r\n")
        assert reply.startswith(b"HTTP/1.1 400")
        assert not r.seen


async def test_pipelined_requests_are_answered_in_order():
    async with rig() as r:
        ids = [b"x-request-id: r%d\r\n" % n for n in range(3)]
        reply = await r.raw(
            request_bytes(lines=ids[0])
            + b"GET /nowhere HTTP/1.1\r\n\r\n"
            + request_bytes(lines=ids[1])
            + request_bytes(lines=ids[2] + CLOSE)
        )
        marks = [reply.index(mark) for mark in (ids[0], b"404 Not Found", ids[1], ids[2])]
        assert marks == sorted(marks)


async def test_an_http_1_0_client_gets_a_stream_without_chunks():
    async with rig() as r:
        head, _, body = (await r.raw(request_bytes(chat(stream=True), version=b"1.0"))).partition(b"\r\n\r\n")
        assert b"chunked" not in head
        assert body == chunk() + chunk("", "stop") + DONE


async def test_expect_continue_is_answered_before_the_body():
    head, _, body = request_bytes(lines=b"expect: 100-continue\r\n" + CLOSE).partition(b"\r\n\r\n")
    async with rig() as r:
        reader, writer = await r.connect(head + b"\r\n\r\n")
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(body)
        assert (await reader.read()).endswith(completion())
        writer.close()


async def test_an_offer_to_upgrade_is_ignored_and_the_body_kept():
    offer = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n"
    async with rig() as r:
        reply = await r.raw(request_bytes(lines=offer) + request_bytes(lines=CLOSE))
        assert reply.count(b"HTTP/1.1 200") == 2
        assert [json.loads(seen.body) for seen in r.seen] == [chat(), chat()]
        assert "upgrade" not in r.seen[0].headers


async def test_a_20_mib_body_arrives_intact():
    body = json.dumps(chat("hi", padding=random.Random(1).randbytes(10 << 20).hex())).encode()
    async with rig() as r:
        assert (await r.post(body)).status == 200
        assert r.seen[0].body == body


@pytest.mark.parametrize("chunked", [False, True])
async def test_one_byte_over_the_cap_is_a_json_413(chunked):
    async with rig(1, "--max-payload-size", 300_000) as r:
        assert (await r.post(b" " * 300_000, chunked=chunked or None)).status == 200
        response = await r.post(b" " * 300_001, chunked=chunked or None)
        assert response.status == 413
        assert "--max-payload-size" in json.loads(response.data)["error"]["message"]
        assert len(r.seen) == 1
        await eventually_async(lambda: r.idle)


async def test_bodies_past_the_memory_budget_are_refused_until_there_is_room():
    async with rig(1, "--max-buffered-size", 100_000) as r:
        r.script(stall)
        _, first = await r.connect(request_bytes(chat("x" * 60_000)))
        await eventually_async(lambda: r.seen)
        refused = await r.post(chat("y" * 60_000))
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        first.close()
        await eventually_async(lambda: r.idle)


@pytest.mark.parametrize("head", [b"x-big: " + b"a" * 70_000 + b"\r\n\r\n", b"x-endless: " + b"a" * 400_000])
async def test_oversized_headers_are_refused(head):
    async with rig() as r:
        assert (await r.raw(POST + head)).startswith(b"HTTP/1.1 431")


async def test_connections_past_the_limit_are_told_so():
    async with rig(1, "--max-connections", 1) as r:
        _, first = await r.connect()
        await eventually_async(lambda: r.router.server.connections)
        assert b"--max-connections" in await r.raw(b"")
        first.close()


@pytest.mark.parametrize("start", [POST + b"x-a", POST + b"content-length: 99\r\n\r\n{"])
async def test_a_slow_sender_gets_408(start):
    async with rig(1, "--client-timeout-secs", 0.05) as r:
        assert (await r.raw(start)).startswith(b"HTTP/1.1 408")
        await eventually_async(lambda: r.idle)


async def test_a_slow_reader_holds_the_replica_back_and_is_then_dropped():
    sent = 0

    async def flood(seen):
        nonlocal sent
        seen.start()
        while True:
            seen.write(piece := chunk("x" * 60_000))
            sent += len(piece)
            await seen.writer.drain()

    async with rig(1, "--client-timeout-secs", 0.3) as r:
        r.script(flood)
        _, writer = await r.connect(request_bytes(chat(stream=True)))
        writer.transport.pause_reading()
        await eventually_async(lambda: sent and r.idle)
        assert sent < 40 << 20  # the sockets' own buffers
        writer.close()


async def test_damaged_requests_never_crash_or_leak(caplog):
    rng, errors = random.Random(5), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    samples = [
        request_bytes() * 2,
        request_bytes(lines=b"connection: upgrade\r\nupgrade: h2c\r\nexpect: 100-continue\r\n"),
        POST + b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nx: y\r\n\r\nCONNECT a:1 HTTP/1.1\r\n\r\n",
    ]
    async with rig() as r:
        for _ in range(300):
            data = bytearray(rng.choice(samples))
            for _ in range(rng.randrange(3)):
                at = rng.randrange(len(data))
                data[at : at + rng.randrange(3)] = rng.choice([b"\r\n", b"\0", b" ", b":", rng.randbytes(2)])
            cut = rng.randrange(len(data))
            _, writer = await r.connect(data[:cut])
            await asyncio.sleep(0)
            writer.write(data[cut:])
            await asyncio.sleep(rng.choice([0, 0.001]))
            writer.close()
        await eventually_async(lambda: r.idle and not r.router.server.connections)
        assert (await r.post()).status == 200
    assert not errors
    assert "Traceback" not in caplog.text


async def test_a_compressed_body_counts_at_its_full_size():
    packed, gzipped = gzip.compress(json.dumps(chat("x" * 60_000)).encode()), {"content-encoding": "gzip"}
    async with rig(1, "--max-buffered-size", 100_000) as r:
        r.script(stall)
        first = asyncio.create_task(r.post(packed, headers=gzipped))
        await eventually_async(lambda: r.seen)
        assert (await r.post(packed, headers=gzipped)).status == 503
        first.cancel()
        await eventually_async(lambda: r.idle)


async def test_a_preflight_needs_no_key_and_so_may_have_no_body():
    async with rig(1, "--api-key", "k") as r:
        reply = await r.raw(b"OPTIONS %b HTTP/1.1\r\ncontent-length: 999999\r\n\r\n{" % CHAT.encode())
        assert reply.startswith(b"HTTP/1.1 400")
