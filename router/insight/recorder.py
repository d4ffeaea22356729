"""Records served requests as a trace. A request only joins a bounded queue; a thread does the rest."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

from policies.keys import TokenPrompt
from router.insight.trace import Rows, Served, TraceFile
from router.proxy.exchange import Exchange

log = logging.getLogger(__name__)

MOST_QUEUED_BYTES = 64 << 20
FLUSH_SECS = 0.25
STOP_SECS = 10.0
_ROW_BYTES = 1024


class Recording:
    def __init__(self, file: TraceFile, max_size: int, duration_secs: float, totals: Counter[str]) -> None:
        self.file = file
        self.ended: str | None = None
        """Why it takes no more requests."""
        self.dropped = 0
        self._max_size, self._totals = max_size, totals
        self._began = monotonic()
        self._deadline = self._began + duration_secs
        self._rows = Rows()
        self._queue: list[Served] = []
        self._queued_bytes = 0
        self._ending = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def add(self, exchange: Exchange) -> None:
        job, booking = exchange.job, exchange.booking
        if not (exchange.status == 200 and job and booking and exchange.api.uses_cache):
            return
        prompt = job.prompt
        if not (isinstance(prompt, TokenPrompt) and prompt.length) or job.arrived < self._began:
            return
        if self._queued_bytes > MOST_QUEUED_BYTES:
            self.dropped += 1
            self._totals["dropped"] += 1
            return
        self._queued_bytes += len(prompt.tokens) + _ROW_BYTES
        outputs, model = booking.output_tokens // job.sequences, exchange.dispatcher.model
        self._queue.append(
            Served(job.arrived - self._began, model, prompt, outputs, job.tenant, job.session, job.streamed)
        )

    def end(self, reason: str) -> None:
        self.ended = self.ended or reason
        self._ending.set()

    async def _run(self) -> None:
        while self._queue or not self.ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECS):
                    await self._ending.wait()
            if monotonic() >= self._deadline:
                self.end("its time was up")
            if self._queue:
                batch, size, before = self._queue, self._queued_bytes, self.file.rows
                self._queue = []
                problem = await asyncio.to_thread(self._write, batch)
                self._queued_bytes -= size
                self._totals["written"] += self.file.rows - before
                if problem:
                    self.ended, self._queue = problem, []
        with suppress(OSError):
            await asyncio.to_thread(self.file.close)
        fields = {"path": str(self.file.path), "requests": self.file.rows, "reason": self.ended}
        log.log(logging.INFO if self.ended == "stopped" else logging.WARNING, "recording ended", extra=fields)

    def _write(self, batch: list[Served]) -> str | None:
        for served in batch:
            line = self._rows.line(served)
            if self.file.size + len(line) > self._max_size:
                return "it reached its size limit"
            try:
                self.file.append(line)
            except OSError as error:
                return f"cannot write: {error.strerror}"
        return None


class Recorder:
    def __init__(self, max_size: int) -> None:
        self.totals = Counter({"written": 0, "dropped": 0})
        self._max_size = max_size
        self._recording: Recording | None = None
        self._starting = False

    @property
    def busy(self) -> bool:
        return self._starting or (self._recording is not None and not self._recording.task.done())

    def finished(self, exchange: Exchange) -> None:
        if self._recording is not None and self._recording.ended is None:
            self._recording.add(exchange)

    async def start(self, path: Path, duration_secs: float | None = None) -> None:
        """Raises OSError."""
        self._starting = True
        try:
            file = await asyncio.to_thread(TraceFile, path.absolute())
        finally:
            self._starting = False
        self._recording = Recording(file, self._max_size, duration_secs or inf, self.totals)
        log.info("recording traffic", extra={"path": str(file.path)})

    async def stop(self) -> None:
        """Returns once what was queued is in the file, unless the disk hangs."""
        if self._recording is not None:
            self._recording.end("stopped")
            await asyncio.wait([self._recording.task], timeout=STOP_SECS)

    def status(self) -> dict[str, Any]:
        if (recording := self._recording) is None:
            return {"recording": False, "path": None, "requests": 0, "bytes": 0, "dropped": 0, "ended": None}
        return {
            "recording": recording.ended is None,
            "path": str(recording.file.path),
            "requests": recording.file.rows,
            "bytes": recording.file.size,
            "dropped": recording.dropped,
            "ended": recording.ended,
        }
