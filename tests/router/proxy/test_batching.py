"""Streams whose chunks come fast are read in batches, and nobody can tell."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from router.http import moderator
from tests.support.scripted import DONE, answer, chat, chunk, request_bytes, rig
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it takes epoll")


@pytest.fixture(autouse=True)
def any_rate_is_fast(monkeypatch):
    for name in ("ON_RATE", "OFF_RATE", "RATE_SECS"):
        monkeypatch.setattr(moderator, name, -1e-9)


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
