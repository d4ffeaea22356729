"""Keeps the router running, and replaces it on request without closing its ports.

We own the listening sockets, so between two routers a connection waits in the backlog and is never
refused. The old router is told to drain only once the new one accepts.
"""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from replica.command.errors import UsageError
from replica.launch.child import PYTHON, Child
from replica.launch.lifetime import Backoff, StartFailed

log = logging.getLogger(__name__)

START_SECS = 120


class Launch(NamedTuple):
    flags: list[str]
    environment: dict[str, str]
    drain_secs: float


class RouterKeeper:
    def __init__(
        self, main: socket.socket, admin: socket.socket, launch: Launch, reread: Callable[[], Launch]
    ) -> None:
        self.accepting = asyncio.Event()
        self._sockets = {"--listen-fd": main.fileno(), "--admin-fd": admin.fileno()}
        self._launch, self._reread = launch, reread
        self._replacing = False
        self._draining: set[asyncio.Task[None]] = set()

    def replace(self) -> None:
        self._replacing = True

    async def run(self) -> None:
        """When cancelled, it drains every router before it returns."""
        router, backoff = await self._start(self._launch), Backoff()
        self.accepting.set()
        try:
            while True:
                since = time.monotonic()
                while not (router.ending or self._replacing):
                    await asyncio.sleep(0.1)
                if self._replacing:
                    router = await self._upgrade(router)
                else:
                    router = await self._revive(router, backoff, time.monotonic() - since)
        finally:
            self._drain(router)
            await asyncio.gather(*self._draining)

    async def _upgrade(self, old: Child) -> Child:
        self._replacing = False
        log.info("starting a new router")
        try:
            launch = self._reread()
            new = await self._start(launch)
        except (UsageError, StartFailed) as failure:
            log.error("keeping the old router: %s", failure)
            return old
        self._drain(old)
        self._launch = launch
        log.info("the new router has taken over, and the old one is draining", extra={"pid": new.pid})
        return new

    async def _revive(self, dead: Child, backoff: Backoff, ran_secs: float) -> Child:
        # Clients are waiting, so the first try is at once.
        delay = backoff.after_run(ran_secs) - 1
        log.warning("the router %s; starting it again in %g s", dead.ending, delay)
        await asyncio.sleep(delay)
        try:
            new = await self._start(self._launch)
        except StartFailed as failure:
            log.error("%s", failure)
            return dead
        self._drain(dead)
        return new

    def _drain(self, router: Child) -> None:
        task = asyncio.create_task(router.stop(self._launch.drain_secs))
        self._draining.add(task)
        task.add_done_callback(self._draining.discard)

    async def _start(self, launch: Launch) -> Child:
        ours, theirs = os.pipe()
        with open(ours, "rb", buffering=0) as ready:
            with open(theirs, "wb"):
                descriptors = self._sockets | {"--ready-fd": theirs}
                flags = [*launch.flags, *(f"{flag}={number}" for flag, number in descriptors.items())]
                router = Child(
                    [*PYTHON, "router", "serve", *flags],
                    launch.environment,
                    pass_fds=list(descriptors.values()),
                )
            try:
                async with asyncio.timeout(START_SECS):
                    await _until_readable(ours)
                    if ready.read(1):
                        return router
                    raise StartFailed(f"the router {await router.ended()} while starting")
            except BaseException as error:
                await router.stop()
                if isinstance(error, TimeoutError):
                    raise StartFailed(f"the router did not start in {START_SECS} s") from None
                raise


async def _until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
