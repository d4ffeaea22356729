"""What events cost on their way through Redis: the publisher's CPU, and how soon a newcomer has the index."""

import asyncio
import gc
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from itertools import count

import msgspec
import psutil
import uvloop
import zmq
import zmq.asyncio
from pydantic import Field
from redis import RedisError
from redis.asyncio import Redis

from loadgen.bench.index_events import BLOCK, Figures, engine_step
from policies.target import Target
from replica.command.errors import UsageError
from replica.command.options import Options, parse
from replica.store.connection import connect
from replica.store.format import DATA_SECS, Lease, decode, names
from router.sync.feeds import Feeds

URL = "http://bench.invalid:8000"
_FILL_BLOCKS = 512
_DEADLINE_SECS = 90


class PublisherOptions(Options):
    """Measure a publisher process between made-up events and a Redis of its own."""

    tokens_per_sec: int = Field(40_000, ge=BLOCK, title="N", description="newly cached, and so evicted")
    batches_per_sec: int = Field(100, ge=1, title="N", description="engine steps that publish")
    blocks: int = Field(25_000, ge=1_000, description="blocks of 16 tokens in the engine's cache")
    targets: int = Field(64, ge=1, description="copies of that cache that a starting router loads")
    secs: float = Field(20, gt=0, description="length of the steady run")
    as_json: bool = Field(False, description="print the figures as one JSON object")


class _Engine:
    """Events in vLLM's shape from a full cache: one removal for each block, then the store."""

    def __init__(self, context: zmq.asyncio.Context, folder: str, blocks: int) -> None:
        self.endpoint, self.replay_endpoint = f"ipc://{folder}/events", f"ipc://{folder}/replay"
        self.sent = 0
        self._events, self._replays = context.socket(zmq.PUB), context.socket(zmq.ROUTER)
        self._events.sndhwm = self._replays.sndhwm = 0
        self._events.bind(self.endpoint)
        self._replays.bind(self.replay_endpoint)
        self._random, self._room = random.Random(0), blocks
        self._tokens = [self._random.randrange(150_000) for _ in range(1 << 16)]
        self._held: deque[int] = deque()
        self._buffer: deque[list[bytes]] = deque(maxlen=10_000)

    async def step(self, blocks: int) -> None:
        hashes = [self._random.getrandbits(64) for _ in range(blocks)]
        parent = self._held[-1] if self.sent % 8 else None
        self._held += hashes
        evicted = [self._held.popleft() for _ in range(len(self._held) - self._room)]
        events = engine_step(hashes, parent, self._random.choices(self._tokens, k=blocks * BLOCK), evicted)
        payload = msgspec.msgpack.encode([time.time(), events, 0])
        self._buffer.append([b"", self.sent.to_bytes(8, "big"), payload])
        self.sent += 1
        await self._events.send_multipart(self._buffer[-1])

    async def serve_replays(self) -> None:
        while True:
            client, _, start = await self._replays.recv_multipart()
            for frames in [*(each for each in self._buffer if each[1] >= start), [b"", b"\xff" * 8, b""]]:
                await self._replays.send_multipart([client, b"", *frames])


@contextmanager
def _process(*command: str) -> Iterator[psutil.Process]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.kill()


async def _published(redis: Redis, *, batches: int = 0, after_epoch: int = 0) -> Lease:
    while True:
        with suppress(RedisError):
            data = await redis.get(names(URL, 0).lease)
            lease = decode(data, Lease) if isinstance(data, bytes) else None
            if lease and lease.counts[0] >= batches and lease.epoch > after_epoch:
                return lease
        await asyncio.sleep(0.01)


async def _steady(engine: _Engine, publisher: psutil.Process, options: PublisherOptions) -> Figures:
    blocks_per_step = options.tokens_per_sec / BLOCK / options.batches_per_sec
    cpu, start, sent = sum(publisher.cpu_times()[:2]), time.monotonic(), 0
    for step in count(1):
        if due := int(step * blocks_per_step) - sent:
            await engine.step(due)
            sent += due
        await asyncio.sleep(start + step / options.batches_per_sec - time.monotonic())
        if (secs := time.monotonic() - start) >= options.secs:
            break
    return {
        "tokens_per_sec": sent * BLOCK / secs,
        "publisher_core_percent": 100 * (sum(publisher.cpu_times()[:2]) - cpu) / secs,
        "publisher_rss_mb": publisher.memory_info().rss / 1e6,
    }


async def _router_start(redis: Redis, redis_url: str, fleet: int) -> Figures:
    """The longest turn of the loop is in CPU time, so that a busy machine does not count."""
    source, targets = names(URL, 0), [Target(URL, rank) for rank in range(1, fleet + 1)]
    async with redis.pipeline() as pipe:
        for copy in (names(URL, target.rank) for target in targets):
            for part in range(3):
                pipe.copy(source[part], copy[part])
            pipe.expire(copy.lease, DATA_SECS)
        await pipe.execute()
    gc.freeze()  # as the router does once it has started
    feeds, start, cpu, longest = Feeds(redis_url), time.monotonic(), time.thread_time(), 0.0
    await feeds.start()
    for target in targets:
        feeds.attach(target, None)
    loaded = asyncio.gather(*(feeds.caught_up(target) for target in targets))
    while not loaded.done():
        turn = time.thread_time()
        await asyncio.sleep(0)
        longest = max(longest, time.thread_time() - turn)
    secs, cpu = time.monotonic() - start, time.thread_time() - cpu
    exact = all(target.cache.exact for target in targets)
    await feeds.close()
    if not exact:
        raise RuntimeError("the router did not load every snapshot")
    return {"router_start_secs": secs, "router_start_cpu_secs": cpu, "router_longest_turn_ms": longest * 1000}


async def _measure(
    options: PublisherOptions, folder: str, port: int, context: zmq.asyncio.Context
) -> Figures:
    redis_url, engine = f"unix://{folder}/redis", _Engine(context, folder, options.blocks)
    publish = [
        *(sys.executable, "-c", "from replica.cli import main; main()", "publish", "--log-level", "error"),
        *("--worker-url", f"http://127.0.0.1:{port}", "--advertise-url", URL, "--redis-url", redis_url),
        *("--kv-event-source", engine.endpoint, "--kv-event-replay-source", engine.replay_endpoint),
    ]
    replays = asyncio.create_task(engine.serve_replays())
    async with asyncio.timeout(options.secs + _DEADLINE_SECS), aclosing(connect(redis_url)) as redis:
        with _process(*publish) as publisher:
            for _ in range(options.blocks // _FILL_BLOCKS + 1):
                await engine.step(_FILL_BLOCKS)
            await _published(redis, batches=engine.sent)
            figures = await _steady(engine, publisher, options)
            last = await _published(redis, batches=engine.sent)
            figures |= await _router_start(redis, redis_url, options.targets)
        figures["redis_kb"] = sum([await redis.memory_usage(name, 0) or 0 for name in names(URL, 0)]) / 1000
        start = time.monotonic()
        with _process(*publish) as publisher:
            await _published(redis, after_epoch=last.epoch)
            figures["publisher_restart_secs"] = time.monotonic() - start
            figures["publisher_restart_cpu_secs"] = sum(publisher.cpu_times()[:2])
    replays.cancel()
    return figures


def main(argv: list[str], prog: str) -> None:
    options = parse(PublisherOptions, argv, prog)
    if not shutil.which("redis-server"):
        raise UsageError("this benchmark needs redis-server on PATH")
    context = zmq.asyncio.Context()
    with (
        tempfile.TemporaryDirectory(prefix="kvroute-") as folder,
        socket.socket() as no_server,
        _process("redis-server", "--port", "0", "--unixsocket", f"{folder}/redis", "--save", ""),
    ):
        no_server.bind(("127.0.0.1", 0))
        try:
            figures = uvloop.run(_measure(options, folder, no_server.getsockname()[1], context))
        finally:
            context.destroy(linger=0)
    rows = "\n".join(f"{name:<28}{value:>12,.2f}" for name, value in figures.items())
    print(json.dumps(figures) if options.as_json else rows)


if __name__ == "__main__":
    main(sys.argv[1:], "python -m loadgen.bench.publisher")
