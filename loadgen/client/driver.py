"""Plays a workload in real time. A request that goes out late is still timed from when it was due."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

import aiohttp
import numpy as np

from loadgen.client.connection import TOO_LONG, send
from loadgen.client.identity import Identities
from loadgen.client.probe import Server
from loadgen.client.prompts import PromptWriter
from loadgen.report.runs import ClientLoad
from loadgen.results import REFUSED, Result, Results
from loadgen.workloads.base import ClosedLoop, OpenLoop, Request, Workload
from loadgen.workloads.ideal import IdealCache

_RETRIES = 2
"""A user who is refused tries again, as the SDKs do. Each try is a result."""
_BURST = 64
_TICK_SECS = 0.02
_TICKS_KEPT = 200_000
_PAUSE_AFTER_ERROR_SECS = 0.05
"""Else users with no pauses would spin on a server that is down."""


class Driver:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        server: Server,
        writer: PromptWriter,
        identities: Identities,
        timeout: float,
    ) -> None:
        self.results = Results()
        """Of the requests that have ended. It stays valid if `play` is cancelled."""
        self.sent = 0
        self._session = session
        self._server = server
        self._writer = writer
        self._identities = identities
        self._timeout = timeout
        self._ideal = IdealCache()
        self._lags: deque[float] = deque(maxlen=_TICKS_KEPT)
        self._started, self._cpu_started = time.perf_counter(), time.thread_time()

    def now(self) -> float:
        return time.perf_counter() - self._started

    def client_load(self) -> ClientLoad:
        lag = float(np.percentile(self._lags, 99)) if self._lags else 0.0
        return ClientLoad(lag, (time.thread_time() - self._cpu_started) / self.now())

    async def play(self, workload: Workload) -> None:
        self._started, self._cpu_started = time.perf_counter(), time.thread_time()
        watch = asyncio.create_task(self._watch_lag())
        try:
            async with asyncio.TaskGroup() as tasks:
                if isinstance(workload, ClosedLoop):
                    for user, requests in enumerate(workload.users()):
                        tasks.create_task(self._act(user, requests, workload.duration))
                else:
                    await self._arrive(workload, tasks)
        finally:
            watch.cancel()

    async def _arrive(self, workload: OpenLoop, tasks: asyncio.TaskGroup) -> None:
        for number, request in enumerate(workload.requests()):
            # All that are due go in one turn of the loop: one a turn would fall ever further behind.
            if request.time > self.now() or number % _BURST == 0:
                await self._sleep_until(request.time)
            tasks.create_task(self._send(request, request.time, None))

    async def _act(self, user: int, requests: Iterator[Request], duration: float) -> None:
        free = 0.0
        for request in requests:
            due = free + request.time
            for _ in range(1 + _RETRIES):
                if due > duration:
                    return
                await self._sleep_until(due)
                result, retry_after = await self._send(request, due, user)
                if result.error != REFUSED:
                    break
                due = self.now() + retry_after
            free = self.now() + (_PAUSE_AFTER_ERROR_SECS if result.error else 0)

    async def _sleep_until(self, due: float) -> None:
        await asyncio.sleep(max(0.0, due - self.now()))

    async def _send(self, request: Request, due: float, user: int | None) -> tuple[Result, float]:
        self.sent += 1
        self._lags.append(self.now() - due)
        # Timers may fire up to a millisecond early.
        result = Result(min(due, self.now()), request.prompt_tokens, user=user, tenant=request.tenant)
        server, retry_after = self._server, 0.0
        # The length of real text is an estimate, so the server is the judge of that.
        if (
            server.context
            and not request.body
            and result.prompt_tokens + request.output_tokens > server.context
        ):
            result.error, result.ended = TOO_LONG, self.now()
        else:
            result.ideal_cached_tokens = self._ideal.admit(request)
            call, headers = self._writer.call(request, server.dialect), self._identities.headers(request)
            retry_after = await send(
                self._session, server.url, call, headers, result, self.now, self._timeout
            )
        self.results.append(result)
        return result, retry_after

    async def _watch_lag(self) -> None:
        """A busy client also notices tokens late, even when it has nothing to send."""
        while True:
            due = self.now() + _TICK_SECS
            await self._sleep_until(due)
            self._lags.append(self.now() - due)
