"""The listener for clients: its connections, their deadlines, and the memory that their bodies take."""

import asyncio
import socket
import ssl
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from router.http.convoy import Convoy
from router.http.downstream import RETIRE_SECS, Downstream, Request
from router.http.messages import Reply
from router.tasks import Tasks

SWEEP_SECS = 0.5
TURN_SECS = 0.002
BACKLOG = 4096
ACCEPTS_IN_A_TURN = 32


class Handler(Protocol):
    def admit(self, request: Request) -> Reply | None:
        """Judge a request by its head. A reply settles it, and its body is not kept."""

    def refuse(self, request: Request, status: int, message: str) -> Reply:
        """Word an error that the HTTP layer found."""

    def serve(self, request: Request, client: Downstream) -> Coroutine[Any, Any, None]:
        """Answer through `client`. Cancelled if the client leaves."""


class Limits(msgspec.Struct, frozen=True):
    body_bytes: int
    buffered_bytes: int
    connections: int
    stall_secs: float


class Server:
    def __init__(self, handler: Handler, limits: Limits) -> None:
        self.handler = handler
        self.limits = limits
        self.loop = asyncio.get_running_loop()
        self.convoy = Convoy(TURN_SECS)
        self.connections: set[Downstream] = set()
        self.buffered = 0
        self.closing = False
        """Each reply now ends its connection."""
        self.stopped = False
        """It listens no more."""
        self.now = self.loop.time()
        """A coarse clock: one sweep enforces all deadlines, so that a request needs no timer."""
        self._listener: asyncio.Server | None = None
        self._opening = Tasks()
        self._sweeper: asyncio.TimerHandle | None = None

    async def listen(self, sock: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self._sweep()
        self._socket, self._tls = sock, tls
        self._listener = await self.loop.create_server(self._accepted, sock=sock, ssl=tls, backlog=BACKLOG)

    @property
    def busy(self) -> int:
        return sum(connection.busy for connection in self.connections)

    def stop_listening(self) -> None:
        self.closing = self.stopped = True
        if self._listener:
            self._accept(BACKLOG)  # closing would reset those in the kernel's queue, requests and all
            self._listener.close()
        for connection in self.connections:
            connection.retire()

    async def emptied(self) -> None:
        """After `stop_listening`. Those that it has just accepted are not among `connections` yet."""
        await self._opening.wait(RETIRE_SECS)
        while self.connections:
            await asyncio.sleep(0.05)

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
        self._opening.cancel()
        for connection in list(self.connections):
            connection.abort()

    def _accepted(self) -> Downstream:
        """uvloop takes one connection in a turn, and a busy router may have only a hundred turns a second."""
        self._accept(ACCEPTS_IN_A_TURN - 1)
        return Downstream(self)

    def _accept(self, most: int) -> None:
        with suppress(OSError):  # none is left; or the loop will meet the same error, and deal with it
            for _ in range(most):
                self._opening.start(self._open(self._socket.accept()[0]))

    async def _open(self, sock: socket.socket) -> None:
        with suppress(OSError):  # a handshake that failed
            await self.loop.connect_accepted_socket(lambda: Downstream(self), sock, ssl=self._tls)

    def _sweep(self) -> None:
        self.now = now = self.loop.time()
        self._sweeper = self.loop.call_later(SWEEP_SECS, self._sweep)
        for connection in [c for c in self.connections if c.read_by < now or c.write_by < now]:
            connection.expire()
