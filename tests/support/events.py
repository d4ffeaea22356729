"""An engine's event sockets, with switches for their faults, and a cache view that only records."""

import asyncio
import time
from array import array
from collections import deque
from contextlib import asynccontextmanager

import msgspec
import zmq
import zmq.asyncio

from policies.keys import chain, root_key
from policies.target import Target
from replica.events.sources import EventSource
from router.sync.feeds import Feeds
from router.tasks import Tasks
from tests.support.ports import free_port
from tests.support.waiting import eventually_async

BLOCK = 4


def stored(number):
    """A one-block prompt, whose engine hash is `number`."""
    return {
        "type": "BlockStored",
        "block_hashes": [number],
        "parent_block_hash": None,
        "token_ids": [number] * BLOCK,
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
    }


def removed(number):
    return {"type": "BlockRemoved", "block_hashes": [number], "medium": "GPU"}


def keys(*numbers):
    return {chain(root_key(), array("I", [number] * BLOCK).tobytes(), BLOCK)[0] for number in numbers}


class EventEngine:
    """`async with EventEngine() as engine:` then `engine.send(stored(1))`."""

    def __init__(self, *, replay=True, buffer=10_000, connects=False, ports=None):
        port, replay_port = ports or (free_port(), free_port())
        self.source = EventSource(
            f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.1:{replay_port}" if replay else None
        )
        self.buffer = deque(maxlen=buffer)
        self.number = 0
        self.answers_replays = True
        self.replays = []
        self._connects = connects

    async def __aenter__(self):
        await self.open()
        return self

    async def __aexit__(self, *_):
        await self.close()

    async def open(self):
        self._context = zmq.asyncio.Context()
        self.socket = self._context.socket(zmq.XPUB)
        self.socket.sndhwm = 100_000
        self.socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        (self.socket.connect if self._connects else self.socket.bind)(self.source.endpoint)
        self._tasks = Tasks()
        if self.source.replay_endpoint:
            self._router = self._context.socket(zmq.ROUTER)
            self._router.sndhwm = 1000  # as in vLLM 0.26, which drops the rest
            self._router.bind(self.source.replay_endpoint)
            self._tasks.start(self._serve_replays())

    async def close(self):
        await self._tasks.close()
        self._context.destroy(linger=0)

    def reboot(self):
        """Numbers start again, while the sockets stay as they are."""
        self.number = 0
        self.buffer.clear()

    async def subscribed(self):
        """Returns once one more subscriber would get what is sent."""
        async with asyncio.timeout(30):
            while not (await self.socket.recv()).startswith(b"\1"):
                pass

    def send(self, *events, lost=False, payload=None):
        batch = [self.number.to_bytes(8, "big"), payload or msgspec.msgpack.encode([time.time(), events, 0])]
        self.number += 1
        self.buffer.append(batch)
        if not lost:
            self.socket.send_multipart([b"", *batch])
        return [b"", *batch]

    async def _serve_replays(self):
        while True:
            client, _, start = await self._router.recv_multipart()
            self.replays.append(int.from_bytes(start, "big"))
            if self.answers_replays:
                for batch in [*(each for each in self.buffer if each[0] >= start), [b"\xff" * 8, b""]]:
                    await self._router.send_multipart([client, b"", b"", *batch])


class RecordingView:
    """Stands in for a target's cache, to show exactly which keys its feed has given it."""

    def __init__(self):
        self.keys = set()
        self.fed = self.complete = False
        self.updates = self.loads = 0
        self.trust, self.wants_resync = self, False

    def take_resync(self):
        wanted, self.wants_resync = self.wants_resync, False
        return wanted

    def apply(self, update):
        self.updates += 1
        if update.reset:
            self.keys, self.fed, self.complete = set(), True, False
            self.loads += 1
        assert self.fed, "after a loss, a feed must start with a reset"
        for change in update.changes:
            (self.keys.update if change.present else self.keys.difference_update)(change.keys)
        if update.complete is not None:
            self.complete = update.complete

    def lose_events(self):
        self.fed = False

    async def holds(self, *numbers, complete=True):
        def check():
            assert (self.fed, self.complete, self.keys) == (True, complete, keys(*numbers))
            return True

        await eventually_async(check, interval=0.01)

    async def is_lost(self):
        await eventually_async(lambda: not self.fed, interval=0.01)


def recording_target(url="http://127.0.0.1:1", rank=None):
    return Target(url, rank, cache=RecordingView())


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


@asynccontextmanager
async def started_feeds(redis_url=None, password=None):
    feeds = Feeds(redis_url, password)
    await feeds.start()
    try:
        yield feeds
    finally:
        await feeds.close()
