"""One examination of a fleet, and `POST /doctor`, which asks a running router for one."""

import asyncio
from contextlib import suppress

from aiohttp import web

from router.admin.server import AdminError, json_reply
from router.doctor import capacity, knowledge, replicas, store
from router.doctor.findings import Report, Status, sum_up
from router.doctor.probes import Probe, Prober
from router.fleet.engine import Engine
from router.fleet.health import Standing
from router.fleet.membership import Fleet
from router.insight.insight import Insight
from router.prompts.reader import PromptReader

DEFAULT_SECS, MOST_SECS = 30.0, 600.0
SETTLE_SECS = 10.0
AT_ONCE = 64


class Doctor:
    def __init__(self, fleet: Fleet, reader: PromptReader, insight: Insight | None = None) -> None:
        self._fleet, self._reader, self._insight = fleet, reader, insight
        self._slots = asyncio.Semaphore(AT_ONCE)

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/doctor", self._answer)]

    async def examine(self, timeout: float) -> Report:
        """`timeout` is for each request to a replica."""
        fleet = self._fleet
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_SECS):
                await fleet.settled()
        await fleet.catalog.tokenizers_tried()
        up = [
            e for e in fleet.engines if e.replica.health.standing < Standing.DOWN and not e.replica.draining
        ]
        probes = await asyncio.gather(*(self._probe(engine, timeout) for engine in up))
        findings = {
            "replicas": replicas.answering(fleet, probes),
            "prefix_caching": replicas.prefix_caching(probes),
            "cached_tokens": replicas.cached_tokens(probes),
            "alike": replicas.alike(probes),
            "tokens": knowledge.tokens(fleet, probes),
            "events": knowledge.events(fleet, probes),
            "redis": await store.redis(fleet, up),
            "index": knowledge.index(fleet),
            "working_set": capacity.working_set(fleet, self._insight.misses if self._insight else None),
            "tiers": capacity.tiers(fleet),
        }
        checks = [sum_up(name, each) for name, each in findings.items()]
        return Report(all(check.status is not Status.FAULT for check in checks), len(fleet.replicas), checks)

    async def _probe(self, engine: Engine, timeout: float) -> Probe:
        async with self._slots:
            return await Prober(engine, self._fleet, self._reader, timeout).run()

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            timeout = float(request.query.get("timeout_secs", DEFAULT_SECS))
        except ValueError:
            timeout = 0
        if not 0 < timeout <= MOST_SECS:
            raise AdminError(400, f"timeout_secs is a number above 0, and at most {MOST_SECS:g}.")
        return json_reply(await self.examine(timeout))
