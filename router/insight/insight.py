"""The causes of misses and the recorder, as one part of the router: its hooks, routes and metrics."""

import asyncio
import logging
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic, thread_time
from typing import Annotated

import msgspec
from aiohttp import web
from prometheus_client.core import Metric

from policies.misses.ledger import LONGEST_WINDOW_SECS
from replica.command.errors import suggest
from router.admin.server import AdminError, json_reply
from router.insight.misses import WINDOW_SECS, Misses
from router.insight.options import InsightOptions
from router.insight.recorder import Recorder
from router.metrics.export import family
from router.proxy.gateway import Gateway

log = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"\w[\w.-]{0,120}", re.ASCII)


class _Start(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    duration_secs: Annotated[float, msgspec.Meta(gt=0)] | None = None


class Insight:
    def __init__(self, options: InsightOptions, gateway: Gateway) -> None:
        self._options = options
        self._catalog = gateway.fleet.catalog
        self.misses = Misses(options, self._catalog)
        self.recorder = Recorder(options.record_max_size)
        gateway.booked = self.misses.booked
        gateway.observers += [self.misses.finished, self.recorder.finished]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/misses", self._misses),
            web.get("/prefixes", self._prefixes),
            web.get("/recording", self._recording),
            web.post("/recording", self._start_recording),
            web.delete("/recording", self._stop_recording),
        ]

    def metrics(self) -> Iterator[Metric]:
        ledgers = self.misses.ledgers().items()
        yield family(
            "prompt_token_outcomes_total",
            "Prompt tokens, by the tier that served them or the cause of computing them",
            ("model", "outcome"),
            (((model, outcome), n) for model, ledger in ledgers for outcome, n in ledger.tokens.items()),
        )
        yield family(
            "recompute_seconds_total",
            "The prefill time of those that were computed, at the learned speeds",
            ("model", "cause"),
            (((model, cause), secs) for model, ledger in ledgers for cause, secs in ledger.seconds.items()),
        )
        rate = self.misses.sampler.rate if self._options.misses_cpu_percent else 0
        yield family("misses_sampled_ratio", "The share of conversations that are studied", (), [((), rate)])
        yield family("recording", "1 while traffic is being recorded", (), [((), self.recorder.busy)])
        yield family(
            "recorded_requests_total",
            "Requests written to a trace, or dropped because the writer was behind",
            ("outcome",),
            (((outcome,), count) for outcome, count in self.recorder.totals.items()),
        )

    async def run(self) -> None:
        if path := self._options.record_trace:
            try:
                await self.recorder.start(path)
            except OSError as error:
                log.error("cannot record traffic", extra={"path": str(path), "problem": error.strerror})
        while True:
            before, used = monotonic(), thread_time()
            await asyncio.sleep(1)
            self.misses.tick(monotonic() - before, thread_time() - used)

    async def close(self) -> None:
        await self.recorder.stop()

    async def _misses(self, request: web.Request) -> web.Response:
        try:
            window = float(request.query.get("window_secs", WINDOW_SECS))
        except ValueError:
            window = 0
        if not 1 <= window <= LONGEST_WINDOW_SECS:
            raise AdminError(400, f"window_secs is a number from 1 to {LONGEST_WINDOW_SECS:g}.")
        return json_reply(self.misses.report(self._model(request), window))

    async def _prefixes(self, request: web.Request) -> web.Response:
        return json_reply(self.misses.prefixes(self._model(request)))

    def _model(self, request: web.Request) -> str | None:
        model, models = request.query.get("model"), self._catalog.dispatchers
        if model is not None and model not in models:
            raise AdminError(404, f"{model!r} is not a model{suggest(model, models)}")
        return model

    async def _recording(self, request: web.Request) -> web.Response:
        return json_reply(self.recorder.status())

    async def _start_recording(self, request: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await request.read() or b"{}", type=_Start)
        except ValueError as error:
            raise AdminError(400, f"The body may give name and duration_secs: {error}") from None
        name = f"trace-{datetime.now(UTC):%Y%m%d-%H%M%S}.jsonl" if asked.name is None else asked.name
        if not _FILE_NAME.fullmatch(name):
            raise AdminError(
                400, "name is a plain file name, such as monday.jsonl; --record-folder says where."
            )
        if self.recorder.busy:
            raise AdminError(409, "A recording is running; DELETE /recording stops it.")
        path = (self._options.record_folder or Path()) / name
        try:
            await self.recorder.start(path, asked.duration_secs)
        except OSError as error:
            message = (
                f"Cannot create {path.absolute()}: {error.strerror}. --record-folder names another place."
            )
            raise AdminError(507, message) from None
        return await self._recording(request)

    async def _stop_recording(self, request: web.Request) -> web.Response:
        await self.recorder.stop()
        return await self._recording(request)
