"""An engine's two ZMQ sockets: the live stream, and the replay of its recent batches.

These are plain sockets watched by the event loop: `zmq.asyncio` cost more CPU time than the ledger.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from itertools import count, islice
from typing import NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

from replica.events.sources import EventSource

type Socket = zmq.Socket[bytes]

REPLAY_TIMEOUT_SECS = 2.0
_NEVER_DROPPED = 900  # ZMQ queues 1,000 messages for a peer unless told otherwise
_BREAK_SECS = 0.05
_END_OF_REPLAY = 2**64 - 1
_READ_AHEAD = 32
_READABLE, _DONTWAIT = int(zmq.POLLIN), int(zmq.DONTWAIT)
_OPENED = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED


class Batch(NamedTuple):
    number: int
    payload: bytes


class Notice(Enum):
    CONNECTED = auto()
    DISCONNECTED = auto()
    MALFORMED = auto()


class NoReplayError(Exception):
    """The replay socket did not answer, or stopped half way."""


@cache
def _context() -> zmq.Context[Socket]:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 16_384)  # four for each target
    return context


def _socket(kind: int, address: str) -> Socket:
    socket = _context().socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in address
    # A host that loses power closes nothing.
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 3
    socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, 3
    return socket


def _batch(frames: list[bytes]) -> Batch | None:
    """Releases differ in the frames that lead, but all end with these two."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return None
    return Batch(int.from_bytes(frames[-2], "big"), frames[-1])


def _readable(socket: Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & _READABLE)


async def _first_readable(timeout: float, *sockets: Socket) -> Socket | None:
    """A socket's descriptor only signals a change, so each wait begins by asking the sockets themselves."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while not (ready := next(filter(_readable, sockets), None)) and loop.time() < deadline:
        changed, descriptors = asyncio.Event(), [socket.fileno() for socket in sockets]
        timer = loop.call_at(deadline, changed.set)
        for descriptor in descriptors:
            loop.add_reader(descriptor, changed.set)
        try:
            await changed.wait()
        finally:
            timer.cancel()
            for descriptor in descriptors:
                loop.remove_reader(descriptor)
    return ready


class Stream:
    """The live batches, and notice of each connection's start and end. Raises `zmq.ZMQError` if it cannot."""

    def __init__(self, source: EventSource, *, bind: bool) -> None:
        self.socket = _socket(zmq.SUB, source.endpoint)
        self.socket.subscribe(source.topic)
        self._monitor = self.socket.get_monitor_socket(
            _OPENED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._peers = 0
        self._read: deque[Batch | Notice] = deque()
        """Several are read at once, since asking both sockets costs half as much as applying a batch."""
        try:
            (self.socket.bind if bind else self.socket.connect)(source.endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    async def receive(self, timeout: float) -> Batch | Notice | None:
        """None if nothing of interest came, which may be before the timeout."""
        if self._read:
            return self._read.popleft()
        ready = await _first_readable(timeout, self._monitor, self.socket)
        if ready is self._monitor:
            event = parse_monitor_message(self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return Notice.CONNECTED
            self._peers += 1 if event & _OPENED else -1
            return None if self._peers > 0 else Notice.DISCONNECTED
        if ready:
            self._read += islice(self._waiting(), _READ_AHEAD)
        return self._read.popleft() if self._read else None

    @property
    def has_more(self) -> bool:
        return bool(self._read) or _readable(self.socket)

    def queued(self) -> Iterator[Batch]:
        """What is left, after a notice."""
        return (news for news in self._waiting() if isinstance(news, Batch))

    def _waiting(self) -> Iterator[Batch | Notice]:
        with suppress(zmq.Again):
            while True:
                yield _batch(self.socket.recv_multipart(_DONTWAIT)) or Notice.MALFORMED

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close()


async def replay(address: str, start: int, unless: Stream | None = None) -> AsyncGenerator[Batch]:
    """The buffered batches from `start` on. Gives up if `unless` has a batch before the first one comes.

    vLLM 0.26 drops what a reader is too far behind for, the end marker included. So a long answer counts
    only up to its first break, and we ask again from its last batch, which then comes twice.
    Each answer has its own socket, so that the rest of an abandoned one is never read as the next.
    """
    while True:
        with _socket(zmq.DEALER, address) as socket:
            try:
                socket.connect(address)
                socket.send_multipart([b"", start.to_bytes(8, "big")], zmq.DONTWAIT)
            except zmq.ZMQError as error:
                raise NoReplayError from error
            watched = [socket, unless.socket] if unless else [socket]
            for taken in count():
                is_long = taken >= _NEVER_DROPPED
                ready = await _first_readable(_BREAK_SECS if is_long else REPLAY_TIMEOUT_SECS, *watched)
                batch = _batch(socket.recv_multipart()) if ready is socket else None
                if is_long and (batch is None or batch.number != start + 1):
                    break
                if batch is None:
                    raise NoReplayError
                if batch.number == _END_OF_REPLAY:
                    return
                yield batch
                start, watched, unless = batch.number, [socket], None
