"""Reads flowing streams in batches while their chunks come fast, as a network card moderates its interrupts.

Waking up for one chunk costs more than relaying it. So at a high rate a flowing stream is taken out of the
event loop, into an epoll set that wakes nobody, and a timer reads all that have data. New requests, first
tokens and whole replies stay in the loop, and wait for nothing.

Most reads hold exactly one chunk. That would leave the parser as it was, and be framed again as it came, so
it takes a shortcut past both.
"""

import asyncio
import logging
import os
import select
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import Protocol

log = logging.getLogger(__name__)

PERIOD_SECS = 0.002
"""From the end of one batch to the next."""
# In chunks a second. With fewer than three in a batch, the timer saves little.
ON_RATE, OFF_RATE = 2700, 1300
RATE_SECS = 0.1
RENEW_SECS = 1.0
MOST_IN_A_TURN = 128
READ_BYTES = 1 << 14
# How a read of exactly one chunk begins, by its length.
_SIZE_LINES = {len(b"%x" % size) + size + 4: b"%x\r\n" % size for size in range(1, 2048)}

type Shortcut = Callable[[bytes], asyncio.WriteTransport | None]
"""Is offered a chunk with its framing. If it takes it, it says where that goes."""


class Stream(Protocol):
    def data_received(self, data: bytes) -> None: ...
    def shortcut(self) -> Shortcut | None:
        """It holds until the next `data_received`."""

    def delay_acks(self) -> None: ...
    def unbatch(self) -> None:
        """Leave the moderator, and be read by the loop again."""

    def abort(self) -> None: ...


class Moderator:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._streams: dict[int, Stream] = {}
        self._shortcuts: dict[int, Shortcut | None] = {}
        """Of the streams that have been read lately."""
        self._ticking = False
        self._fast = False
        self._chunks = 0
        self._since = self._renewed = monotonic()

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
        self._shortcuts.pop(descriptor, None)
        with suppress(OSError):  # a socket that is closed has left by itself
            self._epoll.unregister(descriptor)

    def _tick(self) -> None:
        assert self._epoll is not None
        ready = self._epoll.poll(0, MOST_IN_A_TURN)
        # Reads first and writes last, as each kind of work is quicker while its code is in the CPU's caches.
        reads, writes = [(number, self._streams[number], _read(number)) for number, _ in ready], []
        for descriptor, stream, data in reads:
            shortcut = self._shortcuts.get(descriptor)
            try:
                if shortcut and data.startswith(_SIZE_LINES.get(len(data), ())) and (out := shortcut(data)):
                    writes.append((stream, out, data))
                else:
                    self._deliver(descriptor, stream, data)
            except Exception:
                _give_up(stream)
        for stream, out, data in writes:
            try:
                if not out.is_closing():
                    out.write(data)
            except Exception:
                _give_up(stream)
        if not self.count(len(ready)):
            for stream in list(islice(self._streams.values(), MOST_IN_A_TURN)):
                stream.unbatch()
        if self._since > self._renewed + RENEW_SECS:  # a stream that has had a lull needs `delay_acks` again
            self._renewed = self._since
            self._shortcuts.clear()
        self._ticking = bool(self._streams)
        if self._ticking:
            self._loop.call_later(0 if len(ready) == MOST_IN_A_TURN else PERIOD_SECS, self._tick)

    def _deliver(self, descriptor: int, stream: Stream, data: bytes) -> None:
        if not 0 < len(data) < READ_BYTES:  # the loop deals with an end, an error or a flood
            stream.unbatch()
        if data:
            stream.data_received(data)
        if descriptor in self._streams:
            if descriptor not in self._shortcuts:
                stream.delay_acks()
            self._shortcuts[descriptor] = stream.shortcut()


def _give_up(stream: Stream) -> None:
    """Or the timer would stop, and every other stream with it."""
    log.exception("a stream met a fault in the router itself")
    stream.abort()


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, READ_BYTES)
    except OSError:
        return b""
