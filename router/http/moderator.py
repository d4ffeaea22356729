"""Reads flowing streams in batches while their chunks come fast, as a network card moderates its interrupts.

Waking up for one chunk costs more than relaying it. So at a high rate a flowing stream is taken out of the
event loop, into an epoll set that wakes nobody, and a timer reads all that have data. New requests, first
tokens and whole replies stay in the loop, and wait for nothing.
"""

import asyncio
import logging
import os
import select
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Protocol

log = logging.getLogger(__name__)

PERIOD_SECS = 0.003
"""From the end of one batch to the next."""
# In chunks a second. With fewer than four in a batch, the timer saves little.
ON_RATE, OFF_RATE = 8 / PERIOD_SECS, 4 / PERIOD_SECS
RATE_SECS = 0.1
MOST_IN_A_TURN = 128
READ_BYTES = 1 << 14


class Stream(Protocol):
    def data_received(self, data: bytes) -> None: ...
    def unbatch(self) -> None:
        """Leave the moderator, and be read by the loop again."""

    def abort(self) -> None: ...


class Moderator:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._streams: dict[int, Stream] = {}
        self._ticking = False
        self._fast = False
        self._chunks = 0
        self._since = monotonic()

    def __len__(self) -> int:
        return len(self._streams)

    def count(self, chunks: int = 1) -> bool:
        """Whether they come fast enough to be batched."""
        self._chunks += chunks
        now = monotonic()
        if now > self._since + RATE_SECS:
            rate = self._chunks / (now - self._since)
            self._fast = rate > (OFF_RATE if self._fast else ON_RATE) and self._epoll is not None
            self._chunks, self._since = 0, now
        return self._fast

    def add(self, descriptor: int, stream: Stream) -> None:
        assert self._epoll is not None
        self._epoll.register(descriptor, select.EPOLLIN)
        self._streams[descriptor] = stream
        if not self._ticking:
            self._ticking = True
            self._loop.call_later(PERIOD_SECS, self._tick)

    def remove(self, descriptor: int) -> None:
        assert self._epoll is not None
        del self._streams[descriptor]
        with suppress(OSError):  # a socket that is closed has left by itself
            self._epoll.unregister(descriptor)

    def _tick(self) -> None:
        assert self._epoll is not None
        ready = self._epoll.poll(0, MOST_IN_A_TURN)
        # All the reads come first, as each kind of work is quicker while its code is in the CPU's caches.
        for stream, data in [(self._streams[descriptor], _read(descriptor)) for descriptor, _ in ready]:
            try:
                if not 0 < len(data) < READ_BYTES:  # the loop deals with an end, an error or a flood
                    stream.unbatch()
                if data:
                    stream.data_received(data)
            except Exception:
                log.exception("a stream met a fault in the router itself")
                stream.abort()
        if not self.count(len(ready)):
            for stream in list(islice(self._streams.values(), MOST_IN_A_TURN)):
                stream.unbatch()
        self._ticking = bool(self._streams)
        if self._ticking:
            self._loop.call_later(0 if len(ready) == MOST_IN_A_TURN else PERIOD_SECS, self._tick)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, READ_BYTES)
    except OSError:
        return b""
