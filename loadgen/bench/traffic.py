"""The benchmarks' clients: requests in a closed loop, and streams that stay open."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager

from loadgen.bench.corpus import body
from loadgen.bench.mocks import STAMP, Mocks
from replica.command.errors import UsageError
from router.http.messages import JSON, Headers
from router.http.upstream import Connection, Upstream

CHAT = b"/v1/chat/completions"
_OPEN_SECS = 120


async def post(upstream: Upstream, data: bytes) -> float:
    """The seconds that it took."""
    began, path = time.perf_counter(), b"/v1/completions" if b'"prompt":' in data[:200] else CHAT
    reply = await upstream.fetch(b"POST", path, JSON, 120, data)
    if reply.status != 200:
        raise UsageError(f"a request was answered {reply.status}: {reply.body[:300]!r}")
    return time.perf_counter() - began


async def closed_loop(upstream: Upstream, clients: Sequence[Iterator[bytes]], seconds: float) -> list[float]:
    """Each client sends at least one request, and all are waited for."""
    end, latencies = time.monotonic() + seconds, []

    async def client(bodies: Iterator[bytes]) -> None:
        for data in bodies:
            latencies.append(await post(upstream, data))
            if time.monotonic() > end:
                return

    await asyncio.gather(*map(client, clients))
    return latencies


class Streams:
    """Receives any number of streams."""

    def __init__(self) -> None:
        self.events = 0
        self.ended = 0
        self.delays: list[float] | None = None
        """Set to a list to collect how long each event took to come."""

    def on_head(self, status: int, headers: Headers) -> None:
        pass

    def on_data(self, data: bytes) -> None:
        self.events += data.count(STAMP)
        if self.delays is not None:
            now = time.monotonic_ns()
            self.delays += [(now - int(rest[:19])) / 1e9 for rest in data.split(STAMP)[1:] if len(rest) > 19]

    def on_end(self) -> None:
        self.ended += 1

    def on_break(self, stale: bool) -> None:
        self.ended += 1


@asynccontextmanager
async def open_streams(
    upstream: Upstream, mocks: Mocks, count: int, every: float, *, singly: bool = False
) -> AsyncIterator[Streams]:
    """`count` streams, each with an event `every` so many seconds."""
    streams, emitter = Streams(), asyncio.create_task((mocks.emit_singly if singly else mocks.emit)(every))
    connections: list[Connection] = []
    try:
        async with asyncio.timeout(_OPEN_SECS):
            for number in range(count):
                connections.append(await upstream.connect())
                data = body(
                    messages=[{"role": "user", "content": f"{number}: go on. " * 60}],
                    stream=True,
                    max_tokens=None,
                )
                connections[-1].send(b"POST", CHAT, JSON, [data], streams)
            while len(mocks.streams) < count and not streams.ended:
                await asyncio.sleep(0.02)
        yield streams
        if streams.ended:
            raise UsageError(f"{streams.ended} of {count} streams ended early")
    finally:
        emitter.cancel()
        for connection in connections:
            connection.drop(streams)
