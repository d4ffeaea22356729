"""Watches one replica for as long as it is in the fleet, and keeps its engines true to what it says."""

import asyncio
import logging
from contextlib import suppress
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from policies.index.trust import Cause
from router.fleet.engine import Engine
from router.fleet.events import event_sources
from router.fleet.health import ASK_SECS, Standing
from router.fleet.models import Served
from router.fleet.replica import UNKNOWN_RELEASE, Replica
from router.fleet.scrape import Scrape
from router.tasks import Tasks

if TYPE_CHECKING:
    from router.fleet.membership import Fleet

log = logging.getLogger(__name__)

TICK_SECS = 0.25
MODELS_SECS = 5.0
BUSY_PROBE_SECS = 1.0
LEAST_PROBE_GAP_SECS = 0.1
STOOD_STILL_SECS = 1.0


class Monitor:
    def __init__(self, replica: Replica, fleet: Fleet) -> None:
        self.asked = asyncio.Event()
        self._replica = replica
        self._fleet = fleet
        self._booted = -inf
        self._models_due = -inf
        self._troubles: dict[str, str] = {}
        self._doubts: dict[str, Cause | None] = {}
        self._told_of_slow_tier = False
        self._tasks = Tasks()
        self._tasks.start(self._keep_asking())
        self._tasks.start(self._keep_watch())

    def renew(self) -> None:
        self._retire()
        self._replica.wake.set()

    async def close(self) -> None:
        self._retire()
        await self._tasks.close()
        self._replica.upstream.expire(everything=True)

    async def _keep_asking(self) -> None:
        replica = self._replica
        while True:
            began = monotonic()
            replica.wake.clear()
            try:
                if await replica.probe():
                    await self._learn()
            except Exception:  # whatever one odd answer does to us, the probes must go on
                log.exception("cannot make sense of a replica", extra={"replica": replica.url})
            self._review()
            self.asked.set()
            await self._rest(began)

    async def _rest(self, since: float) -> None:
        """Only a replica that is well and idle waits longer than a second for its next probe."""
        replica, interval = self._replica, self._fleet.settings.health_check_interval_secs
        await asyncio.sleep(LEAST_PROBE_GAP_SECS)
        due = since + min(interval, BUSY_PROBE_SECS)
        while not replica.wake.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(due - monotonic()):
                    await replica.wake.wait()
            if due >= since + interval or replica.attempts or replica.health.standing or not replica.engines:
                return
            due = min(due + BUSY_PROBE_SECS, since + interval)

    async def _learn(self) -> None:
        replica = self._replica
        scrape = await replica.ask_metrics()
        if self._rebooted(scrape):
            log.info("replica restarted", extra={"replica": replica.url})
            self._retire()
        if not replica.engines or monotonic() >= self._models_due:
            served = await replica.ask_models()
            self._models_due = monotonic() + MODELS_SECS
            if served and replica.served and served.model != replica.served.model:
                self._retire()
            if served and not replica.engines:
                await self._boot(served, scrape or Scrape())
            if served and served != replica.served:
                replica.served = served
                self._fleet.recatalog()
        if replica.release == UNKNOWN_RELEASE:
            replica.release = await replica.ask_release()
        if scrape:
            replica.scrape = scrape
        for engine in replica.engines:
            self._describe(engine, scrape)

    def _rebooted(self, scrape: Scrape | None) -> bool:
        replica = self._replica
        if not replica.engines or scrape is None:
            return False
        if len(scrape.engines) > len(replica.engines):
            return True
        if scrape.started and replica.scrape.started:
            return scrape.started != replica.scrape.started
        return replica.health.died > self._booted

    async def _boot(self, served: Served, scrape: Scrape) -> None:
        replica, fleet = self._replica, self._fleet
        sources = await event_sources(replica.url, len(scrape.engines) or 1, fleet.settings, replica.upstream)
        if sources is None:
            return
        replica.release = await replica.ask_release()
        dispatcher = fleet.catalog.dispatcher(served.model)
        self._booted = monotonic()
        for rank, source in enumerate(sources):
            engine = Engine(replica, rank if len(sources) > 1 else None, dispatcher)
            replica.engines.append(engine)
            dispatcher.pool.add(engine, self._booted)
            fleet.feeds.attach(engine, source)

    def _describe(self, engine: Engine, scrape: Scrape | None) -> None:
        served = self._replica.served or Served()
        engine.max_length, engine.adapters = served.max_length, served.adapters
        if scrape is None or not scrape.engines:
            return
        metrics = (
            next(iter(scrape.engines.values())) if engine.rank is None else scrape.engines.get(engine.rank)
        )
        if metrics is None:
            return
        engine.metrics, engine.active_adapters = metrics, scrape.active_adapters
        if metrics.block_size:
            capacity = metrics.capacity(len(self._replica.engines))
            engine.cache.configure(
                metrics.block_size, capacity, hybrid=metrics.hybrid, match_unit=metrics.match_unit
            )
        if "hit_tokens" in metrics.values:
            engine.cache.check_counters(int(metrics.values["hit_tokens"]), monotonic())
        if gauges := metrics.gauges:
            engine.dispatcher.pool.observe(engine, gauges, monotonic())
            engine.dispatcher.poke()
        if not self._told_of_slow_tier and engine.dispatcher.pool.describe(engine).get("fetch_is_slower"):
            self._told_of_slow_tier = True
            log.warning(
                "fetching offloaded blocks is slower than recomputing them; consider turning that tier off",
                extra={"replica": engine.name},
            )

    def _retire(self) -> None:
        engines, self._replica.engines = self._replica.engines, []
        for engine in engines:
            engine.available = False
            self._fleet.feeds.detach(engine)
            engine.dispatcher.pool.remove(engine)
            self._fleet.review(engine.dispatcher)
        self._troubles.clear()
        self._doubts.clear()

    async def _keep_watch(self) -> None:
        replica = self._replica
        while True:
            before = monotonic()
            await asyncio.sleep(TICK_SECS)
            now = monotonic()
            if (lost := now - before - TICK_SECS) > STOOD_STILL_SECS:  # our own pause is not its fault
                replica.excuse(lost)
            replica.upstream.expire()
            for engine in replica.engines:
                engine.take_pulse(self._fleet.feeds.status(engine).batches, now)
                if engine.watchdog.silence(now) >= ASK_SECS and not engine.asking:
                    engine.asking = True
                    self._tasks.start(self._test(engine))
                self._report_trust(engine)
            self._review()
            self._rescue(now)

    async def _test(self, engine: Engine) -> None:
        try:
            await self._replica.test(engine)
        finally:
            engine.asking = False

    def _report_trust(self, engine: Engine) -> None:
        cause = engine.cache.trust.cause
        if cause is not self._doubts.get(engine.name):
            self._doubts[engine.name] = cause
            if cause:
                log.warning(f"the index is in doubt: {cause.explanation}", extra={"replica": engine.name})
            else:
                log.info("the index agrees with the replica again", extra={"replica": engine.name})

    def _rescue(self, now: float) -> None:
        """End the waits that nothing else would end."""
        replica = self._replica
        if replica.health.frozen(now) or any(e.watchdog.standing is Standing.DOWN for e in replica.engines):
            for attempt in list(replica.attempts):
                if replica.health.frozen(now) or attempt.engine.watchdog.standing is Standing.DOWN:
                    attempt.hung()
        for attempt in [a for a in replica.attempts if a.check_by < now]:
            attempt.check(now)

    def _review(self) -> None:
        replica, now = self._replica, monotonic()
        troubles = {engine.name: engine.trouble(now) for engine in replica.engines}
        troubles = troubles or ({replica.url: replica.health.reason} if replica.health.reason else {})
        standings = [engine.standing(now) for engine in replica.engines]
        for name, trouble in troubles.items():
            if trouble == self._troubles.get(name):
                continue
            if not trouble:
                log.info("replica ready", extra={"replica": name})
            elif replica.draining:
                log.info("replica draining", extra={"replica": name})
            elif replica.served is None:
                log.info(f"waiting for a replica: {trouble}", extra={"replica": name})
            else:
                log.warning(f"replica out of service: {trouble}", extra={"replica": name})
        if replica.engines and (troubles != self._troubles or any(standings)):
            self._fleet.review(replica.engines[0].dispatcher)
        self._troubles = troubles
