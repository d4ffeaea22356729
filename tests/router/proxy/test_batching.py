"""Streams whose chunks come fast are read in batches, and nobody can tell."""

import asyncio
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

import httptools
import pytest

from router.http import moderator
from router.proxy.relay import Attempt
from tests.support.scripted import DONE, answer, chat, chunk, request_bytes, rig
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes epoll")


@pytest.fixture(autouse=True)
def any_rate_is_fast(monkeypatch):
    for name in ("ON_RATE", "OFF_RATE", "RATE_SECS"):
        monkeypatch.setattr(moderator, name, -1e-9)
    monkeypatch.setattr(moderator, "RENEW_SECS", 600)


class Talker:
    """Streams until told how to end."""

    def __init__(self):
        self.said = b""
        self.ending = None

    async def __call__(self, seen):
        seen.start()
        while self.ending is None and not (seen.reader.at_eof() or seen.writer.is_closing()):
            self.say(seen, chunk(str(len(self.said))))
            await asyncio.sleep(0.001)
        seen.closed = self.ending is None
        if self.ending:
            await self.ending(seen)

    def say(self, seen, data):
        self.said += data
        seen.write(data)


@asynccontextmanager
async def talking():
    async with rig() as r:
        r.script(talker := Talker())
        yield r, talker
        await eventually_async(lambda: r.idle and not batched(r))


def batched(r):
    return len(r.router.gateway.moderator)


@pytest.mark.parametrize("size", [1, 50 * moderator.READ_BYTES])
async def test_a_batched_stream_is_whole_and_its_connection_serves_again(size):
    async def finish(seen):
        talker.say(seen, chunk("x" * size) + chunk("", "stop") + DONE)
        seen.end()

    async with talking() as (r, talker):
        reply = asyncio.create_task(r.post(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        talker.ending = finish
        assert (await reply).data == talker.said
        r.script(answer)
        for _ in range(2):  # a probe may have the connection for a moment
            assert (await r.post()).status == 200
        assert r.seen[-1].reused


@pytest.mark.parametrize("how", ["close", "abort"])
async def test_a_replica_that_dies_ends_a_batched_stream_in_an_error(how):
    async def die(seen):
        getattr(seen.writer.transport, how)()

    async with talking() as (r, talker):
        reply = asyncio.create_task(r.post(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        talker.ending = die
        assert b"The reply is incomplete" in (await reply).data


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def spelling(**request):
    """A batched stream, and a way to give the router exactly these bytes in one read."""

    async def begin(seen):
        seen.start()
        await seen.stall()

    async def say(data):
        reads = len(sizes)
        r.seen[0].writer.write(data)
        await eventually_async(lambda: sum(sizes[reads:]) == len(data))

    def read(descriptor):
        sizes.append(len(data := real_read(descriptor)))
        return data

    sizes, real_read = [], moderator._read
    async with rig() as r:
        r.script(begin)
        reader, writer = await r.connect(
            request_bytes(chat(stream=True), b"connection: close\r\n", **request)
        )
        await eventually_async(lambda: r.seen)
        r.seen[0].write(chunk(), chunk())
        await eventually_async(lambda: batched(r))
        with patch.object(moderator, "_read", read):
            yield r, say, reader
        writer.close()


async def body_of(reader):
    head, _, body = (await asyncio.wait_for(reader.read(), 30)).partition(b"\r\n\r\n")
    if b"chunked" not in head:
        return body
    pieces = []
    httptools.HttpResponseParser(SimpleNamespace(on_body=pieces.append)).feed_data(head + b"\r\n\r\n" + body)
    return b"".join(pieces)


@pytest.mark.parametrize("version", [b"1.1", b"1.0"])
async def test_whole_chunks_skip_the_parser_and_are_counted(version):
    usage = b'data: {"choices":[{"finish_reason":null}],"usage":{"prompt_tokens":77}}\n\n'
    events = [chunk("x" * size) for size in (1, 1, 150, 200, 3000, 1)]
    async with spelling(version=version) as (r, say, reader):
        (attempt,) = r.router.fleet.engines[0].replica.attempts
        with patch.object(Attempt, "on_data", autospec=True, side_effect=Attempt.on_data) as on_data:
            for event in events:
                await say(framed(event))
        assert attempt.booking.output_tokens == 2 + len(events)
        assert (on_data.call_count < len(events)) == (version == b"1.1")
        for event in (usage, chunk("", "stop"), DONE, b""):
            await say(framed(event))
        assert await body_of(reader) == b"".join([chunk(), chunk(), *events, usage, chunk("", "stop"), DONE])
        assert attempt.usage.prompt_tokens == 77


async def test_what_only_looks_like_a_whole_chunk_is_parsed():
    event, said = chunk(), [chunk(), chunk()]
    bait = framed(event)
    rest = b":" * 0xFC + b"\n\n"  # of a chunk whose size is "1" and then the bait's
    outer = framed(event + bait + b"\n")
    cut = outer.index(bait, 1)
    reads_and_payloads = [
        ([outer[:cut], bait, b"\n\r\n"], event + bait + b"\n"),
        ([b"%x\r\n" % (len(bait) + 1), bait, b"\n\r\n"], bait + b"\n"),
        ([b"1", bait, rest + b"\r\n"], event + b"\r\n" + rest),
        ([framed(b"data: {}\n"), bait], b"data: {}\n" + event),
    ]
    async with spelling() as (_, say, reader):
        for reads, payload in reads_and_payloads:
            for data in (bait, *reads):
                await say(data)
            said += event, payload
        for data in (DONE, b""):
            await say(framed(data))
        assert await body_of(reader) == b"".join(said) + DONE


async def test_an_abort_in_a_batched_stream_is_seen():
    async with spelling() as (_, say, reader):
        for event in (chunk(), chunk(), chunk("", "abort")):
            await say(framed(event))
        assert b"aborted the request" in await body_of(reader)


@pytest.mark.parametrize("where", ["shortcut", "write"])
async def test_a_fault_of_ours_in_one_stream_ends_only_that_one(where, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("planted")

    def on_chunk(attempt, data):
        if attempt is not victim:
            return real(attempt, data)
        return fail() if where == "shortcut" else SimpleNamespace(is_closing=bool, write=fail)

    victim, real = None, Attempt._on_chunk
    monkeypatch.setattr(Attempt, "_on_chunk", on_chunk)
    async with talking() as (r, _):
        reply = asyncio.create_task(r.post(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        (first,) = attempts = r.router.fleet.engines[0].replica.attempts
        _, writer = await r.connect(request_bytes(chat(stream=True)))
        await eventually_async(lambda: batched(r) == 2)
        (other,), victim = attempts - {first}, first
        await eventually_async(reply.done)
        assert b"The reply is incomplete" in reply.result().data
        assert "planted" in caplog.text
        relayed = other.booking.output_tokens
        await eventually_async(lambda: other.booking.output_tokens > relayed)
        writer.close()


async def test_a_client_that_leaves_a_batched_stream_closes_its_upstream():
    async with talking() as (r, _):
        _, writer = await r.connect(request_bytes(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        writer.close()
        await eventually_async(lambda: r.seen[0].closed)


async def test_a_client_that_falls_behind_slows_a_batched_stream():
    async with talking() as (r, _):
        reader, writer = await r.connect(request_bytes(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        (client,), (booking,) = r.router.server.connections, r.router.fleet.engines[0].bookings
        client.pause_writing()
        relayed = booking.output_tokens
        await asyncio.sleep(0.05)
        assert (batched(r), booking.output_tokens) == (0, relayed)
        client.resume_writing()
        await eventually_async(lambda: batched(r) and booking.output_tokens > relayed)
        assert await reader.read(1)
        writer.close()


async def test_batching_ends_when_the_rate_falls_and_the_stream_goes_on(monkeypatch):
    async with talking() as (r, _):
        _, writer = await r.connect(request_bytes(chat(stream=True)))
        await eventually_async(lambda: batched(r))
        for name in ("ON_RATE", "OFF_RATE"):
            monkeypatch.setattr(moderator, name, float("inf"))
        await eventually_async(lambda: not batched(r))
        (booking,) = r.router.fleet.engines[0].bookings
        relayed = booking.output_tokens
        await eventually_async(lambda: booking.output_tokens > relayed + 3)
        assert not batched(r)
        writer.close()


async def test_the_rates_that_switch_it(monkeypatch):
    monkeypatch.undo()
    clock = [0.0]
    monkeypatch.setattr(moderator, "monotonic", lambda: clock[0])
    counter = moderator.Moderator()

    def is_fast_at(rate):
        for _ in range(rate):
            clock[0] += 1 / rate
            counter.count()
        return counter.count(0)

    assert [is_fast_at(rate) for rate in (100, 2000, 3000, 2000, 1000)] == [False, False, True, True, False]
