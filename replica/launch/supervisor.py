"""Keeps one replica running.

A start that fails is tried again while there is a default left to give up. If the very first start fails
even so, the launch is over: the cause is in the command line or the machine. After that, a replica
that dies or hangs is started again for ever, with backoff.
"""

import asyncio
import logging
import re
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

import httpx

from replica.launch.child import Child
from replica.launch.engine import Engine
from replica.launch.engine_log import EngineLog
from replica.launch.lifetime import Backoff, StartFailed
from replica.launch.plan import EngineOptions

log = logging.getLogger(__name__)

REMINDER_SECS = 30
CHECKS = 12
"""In the time that a replica may hang."""
_TOO_FEW_STATES = re.compile(r"max_num_seqs \((\d+)\) exceeds available Mamba cache blocks \((\d+)\)")


@dataclass
class Supervisor:
    name: str
    engine: Engine
    options: EngineOptions
    write_log: Callable[[str], object]
    log_place: str
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while starting. Replicas on one GPU share it, since each measures the free memory then."""
    has_served: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self) -> None:
        backoff = Backoff()
        async with httpx.AsyncClient(
            trust_env=False, timeout=min(10, self.options.hung_timeout_secs)
        ) as client:
            while True:
                try:
                    trouble, served_secs = await self._serve_with_remedies(client)
                except StartFailed as failure:
                    trouble, served_secs = str(failure), 0
                    if not self.has_served.is_set():
                        raise StartFailed(f"{self.name} {trouble} (its log is {self.log_place})") from None
                delay = backoff.after_run(served_secs)
                log.warning("%s %s; starting it again in %g s", self.name, trouble, delay)
                await asyncio.sleep(delay)

    async def _serve_with_remedies(self, client: httpx.AsyncClient) -> tuple[str, float]:
        engine = self.engine
        while True:
            try:
                return await self._serve(engine, client)
            except StartFailed as failure:
                if (remedy := _remedy(engine, str(failure))) is None:
                    raise
                engine, change = remedy
                log.warning("%s %s; starting it %s", self.name, failure, change)
            # If it has started without the remedy before, this failure may pass.
            if not self.has_served.is_set():
                self.engine = engine

    async def _serve(self, engine: Engine, client: httpx.AsyncClient) -> tuple[str, float]:
        """One life of vLLM. Returns how it ended, and for how long it served."""
        output = EngineLog(lambda stage: log.info("%s: %s", self.name, stage))
        try:
            async with self._started(engine, output, client) as child:
                since = time.monotonic()
                ending = await self._watch(child, client)
        except StartFailed as failure:
            # Only now has all of its output been read.
            raise StartFailed(f"{failure}: {output.cause}") from None
        # If it did not end by itself, its last error is only about being ended.
        if output.error and ending.startswith("exited"):
            ending += f": {output.error}"
        return ending, time.monotonic() - since

    @asynccontextmanager
    async def _started(
        self, engine: Engine, output: EngineLog, client: httpx.AsyncClient
    ) -> AsyncIterator[Child]:
        async with AsyncExitStack() as stack:
            async with self.turn:
                child = await stack.enter_async_context(self._spawned(engine, output))
                await self._wait_until_healthy(child, output, client)
            output.started()
            self.has_served.set()
            try:
                yield child
            except asyncio.CancelledError:
                await child.stop(engine.drain_secs and engine.drain_secs + 10)
                raise

    @asynccontextmanager
    async def _spawned(self, engine: Engine, output: EngineLog) -> AsyncIterator[Child]:
        pipe = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "encoding": "utf-8",
            "errors": "replace",
        }
        try:
            child = Child(engine.command(), engine.environment(), engine.leftovers, **pipe)
        except OSError as error:
            output.read(str(error))
            raise StartFailed("could not be started") from None
        reader = threading.Thread(target=output.follow, args=(child.output, self.write_log), daemon=True)
        reader.start()
        place = f"GPU {','.join(engine.gpus)}" if engine.gpus else "the CPU"
        log.info("%s: starting %s on %s", self.name, engine.model, place, extra={"pid": child.pid})
        try:
            yield child
        finally:
            await child.stop()
            await asyncio.to_thread(reader.join, 5)

    async def _wait_until_healthy(self, child: Child, output: EngineLog, client: httpx.AsyncClient) -> None:
        since, reminder = time.monotonic(), REMINDER_SECS
        while not await self._is_healthy(client):
            waited = time.monotonic() - since
            if child.ending:
                raise StartFailed(f"{child.ending} while starting")
            if waited > self.options.start_timeout_secs:
                raise StartFailed(f"was still {output.stage} after {waited:.0f} s (--start-timeout-secs)")
            if waited > reminder:
                log.info("%s: still %s after %.0f s", self.name, output.stage, waited)
                reminder += REMINDER_SECS
            await asyncio.sleep(0.2)
        log.info("%s: up after %.0f s", self.name, time.monotonic() - since, extra={"url": self.engine.url})

    async def _watch(self, child: Child, client: httpx.AsyncClient) -> str:
        endings = [asyncio.create_task(child.ended()), asyncio.create_task(self._until_hung(client))]
        try:
            return await next(asyncio.as_completed(endings))
        finally:
            for ending in endings:
                ending.cancel()

    async def _until_hung(self, client: httpx.AsyncClient) -> str:
        limit, last_healthy = self.options.hung_timeout_secs, time.monotonic()
        while time.monotonic() - last_healthy <= limit:
            await asyncio.sleep(limit / CHECKS)
            if await self._is_healthy(client):
                last_healthy = time.monotonic()
                if await self._stands_still(client, limit):
                    return f"finished no step for {limit:g} s"
        return f"failed its health checks for {limit:g} s"

    async def _stands_still(self, client: httpx.AsyncClient, secs: float) -> bool:
        """`/health` says 200 while the engine hangs. From vLLM 0.36, this is answered between two steps."""
        url = f"{self.engine.url}/health_generate?timeout_s={secs}"
        try:
            # Its other complaints, such as that the engine is asleep, are no reason for a restart.
            return b'"probe_timeout"' in (await client.get(url, timeout=secs + 10)).content
        except httpx.HTTPError:
            return False

    async def _is_healthy(self, client: httpx.AsyncClient) -> bool:
        try:
            return (await client.get(f"{self.engine.url}/health")).status_code == 200
        except httpx.HTTPError:
            return False


def _remedy(engine: Engine, failure: str) -> tuple[Engine, str] | None:
    """What to try after a failed start, and the words for it. Nothing that the user set is changed."""
    if shortage := _TOO_FEW_STATES.search(failure):
        # The count of blocks varies a little from one start to the next.
        fewer = int(shortage[2]) * 3 // 4
        if "--max-num-seqs" in engine.arguments or not 0 < fewer < (engine.max_sequences or int(shortage[1])):
            return None
        return replace(engine, max_sequences=fewer), f"with --max-num-seqs {fewer}"
    if engine.offload_bytes:
        return replace(engine, offload_bytes=0), "without host offloading"
    return None
