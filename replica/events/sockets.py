"""An engine's two ZMQ sockets: the live stream, and the replay of its recent batches."""

from collections.abc import AsyncGenerator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from replica.events.sources import EventSource

REPLAY_TIMEOUT_SECS = 2.0
_END_OF_REPLAY = 2**64 - 1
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
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, 16_384)  # four for each target
    return context


def _socket(kind: int, address: str) -> zmq.asyncio.Socket:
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


def _readable(socket: zmq.asyncio.Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


class Stream:
    """The live batches, and notice of each connection's start and end. Raises `zmq.ZMQError` if it cannot."""

    def __init__(self, source: EventSource, *, bind: bool) -> None:
        self.socket = _socket(zmq.SUB, source.endpoint)
        self.socket.subscribe(source.topic)
        self._monitor = self.socket.get_monitor_socket(
            _OPENED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._poller = zmq.asyncio.Poller()
        self._poller.register(self.socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._peers = 0
        try:
            (self.socket.bind if bind else self.socket.connect)(source.endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    async def receive(self, timeout: float) -> Batch | Notice | None:
        """None if nothing of interest came, which may be before the timeout."""
        ready = dict(await self._poller.poll(timeout * 1000))
        if self._monitor in ready:
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return Notice.CONNECTED
            self._peers += 1 if event & _OPENED else -1
            return None if self._peers > 0 else Notice.DISCONNECTED
        return (_batch(await self.socket.recv_multipart()) or Notice.MALFORMED) if ready else None

    async def queued(self) -> AsyncGenerator[Batch]:
        while _readable(self.socket):
            if batch := _batch(await self.socket.recv_multipart()):
                yield batch

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close()


async def replay(address: str, start: int, unless: Stream | None = None) -> AsyncGenerator[Batch]:
    """The buffered batches from `start` on. Gives up if `unless` has a batch before the first one comes.

    Each replay has its own socket, so that the rest of an abandoned one is never read as an answer.
    """
    with _socket(zmq.DEALER, address) as socket:
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            raise NoReplayError from error
        await socket.send_multipart([b"", start.to_bytes(8, "big")])
        poller = zmq.asyncio.Poller()
        poller.register(socket, zmq.POLLIN)
        if unless:
            poller.register(unless.socket, zmq.POLLIN)
        await poller.poll(REPLAY_TIMEOUT_SECS * 1000)
        while _readable(socket):
            batch = _batch(await socket.recv_multipart())
            if batch is None:
                break
            if batch.number == _END_OF_REPLAY:
                return
            yield batch
            if not _readable(socket):
                await socket.poll(int(REPLAY_TIMEOUT_SECS * 1000))
        raise NoReplayError
