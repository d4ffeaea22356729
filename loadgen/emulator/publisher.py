"""One emulated engine's event sockets: a PUB, and a ROUTER that replays recent batches."""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from loadgen.emulator.faults import Faults
from loadgen.emulator.options import EmulatorOptions

TOPIC = ""
_HIGH_WATER = 100_000
_REPLAY_BYTES = 64 << 20
_END = b"\xff" * 8


class Publisher:
    """A port of 0 takes a free one. Batches are numbered from 0."""

    def __init__(self, options: EmulatorOptions, faults: Faults, rank: int, ports: tuple[int, int]) -> None:
        self._options = options
        self._faults = faults
        self._rank = rank
        self._next = 0
        self._kept: deque[list[bytes]] = deque()
        self._kept_bytes = 0
        self._delayed: deque[list[bytes]] = deque()
        self._subscriptions = 0
        # A context of its own, since ending one is the only way to know that its ports are free again.
        self._context = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self._replaying: asyncio.Task[None] | None = None
        try:
            self._socket, port = self._bind(zmq.XPUB, ports[0])
            self.ports = (port, 0)
            if options.replay_batches:
                replay, replay_port = self._bind(zmq.ROUTER, ports[1])
                self.ports = (port, replay_port)
                self._replaying = asyncio.create_task(self._replay(replay))
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise OSError(error.errno, error.strerror) from None
        self.endpoint = f"tcp://{self._host}:{port}"
        self.replay_endpoint = f"tcp://{self._host}:{self.ports[1]}" if self.ports[1] else None

    @property
    def _host(self) -> str:
        return f"[{self._options.host}]" if ":" in self._options.host else self._options.host

    @property
    def subscriptions(self) -> int:
        """How many times anyone has subscribed, so that a test need not guess when it is heard."""
        while self._socket.poll(0):
            self._subscriptions += self._socket.recv().startswith(b"\x01")
        return self._subscriptions

    def describe(self) -> dict[str, Any]:
        """As in `/kv_event_sources`, where only a `*` says that the engine is the one that binds."""
        return {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"tcp://*:{self.ports[0]}",
            "replay_endpoint": f"tcp://*:{self.ports[1]}" if self.ports[1] else None,
            "buffer_steps": self._options.replay_batches,
            "hwm": _HIGH_WATER,
            "max_queue_size": _HIGH_WATER,
            "topic": TOPIC,
        }

    def publish(self, events: list[Any]) -> None:
        payload = msgspec.msgpack.encode((time.time(), events, self._rank))
        if self._faults.corrupt_batches:
            self._faults.corrupt_batches -= 1
            payload = payload[: len(payload) // 2]
        frames = [TOPIC.encode(), self._next.to_bytes(8, "big"), payload]
        self._next += 1
        self._kept.append(frames)
        self._kept_bytes += len(payload)
        while len(self._kept) > self._options.replay_batches or self._kept_bytes > _REPLAY_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[2])
        if self._faults.drop_batches:
            self._faults.drop_batches -= 1
        elif self._options.event_delay:
            self._delayed.append(frames)
            asyncio.get_running_loop().call_later(self._options.event_delay, self._send_delayed)
        else:
            self._socket.send_multipart(frames)

    async def close(self) -> None:
        self._delayed.clear()
        if self._replaying:
            self._replaying.cancel()
            await asyncio.wait([self._replaying])
        self._context.destroy(linger=0)

    def _send_delayed(self) -> None:
        if self._delayed:
            self._socket.send_multipart(self._delayed.popleft())

    def _bind(self, kind: int, port: int) -> tuple[zmq.Socket[bytes], int]:
        socket = self._context.socket(kind)
        self._sockets.append(socket)
        socket.sndhwm, socket.linger, socket.ipv6 = _HIGH_WATER, 0, ":" in self._host
        if kind == zmq.XPUB:
            socket.setsockopt(zmq.XPUB_VERBOSE, 1)
        socket.bind(f"tcp://{self._host}:{port or '*'}")
        return socket, int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    async def _replay(self, bound: zmq.Socket[bytes]) -> None:
        with zmq.asyncio.Socket.from_socket(bound) as socket:
            while True:
                request = await socket.recv_multipart()
                if len(request) != 3 or self._faults.freeze:
                    continue
                client, start = request[0], int.from_bytes(request[2], "big")
                wanted = [frames for frames in self._kept if int.from_bytes(frames[1], "big") >= start]
                for frames in (*wanted, [b"", _END, b""]):
                    await socket.send_multipart([client, b"", *frames])
