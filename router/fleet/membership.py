"""The set of replicas, and which of their engines may be given work."""

import asyncio
import logging
import ssl
from functools import cached_property
from time import monotonic
from typing import cast

from router.fleet.catalog import Catalog
from router.fleet.engine import Engine
from router.fleet.health import Standing
from router.fleet.monitor import Monitor
from router.fleet.replica import Replica
from router.proxy.dispatcher import Dispatcher
from router.settings import Settings
from router.sync.feeds import Feeds
from router.tasks import Tasks
from router.tls import for_replicas

log = logging.getLogger(__name__)

MAX_REPLICAS = 10_000


class Fleet:
    def __init__(self, settings: Settings, catalog: Catalog, feeds: Feeds) -> None:
        self.settings = settings
        self.catalog = catalog
        self.feeds = feeds
        self.replicas: dict[str, Replica] = {}
        self._monitors: dict[str, Monitor] = {}
        self._tasks = Tasks()
        if settings.worker_ca_path or settings.worker_cert_path:  # a wrong file is an error now, not later
            self.tls = for_replicas(settings)

    @property
    def engines(self) -> list[Engine]:
        return [engine for replica in self.replicas.values() for engine in replica.engines]

    @property
    def oldest_release(self) -> tuple[int, int] | None:
        return min(filter(None, (replica.release for replica in self.replicas.values())), default=None)

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return for_replicas(self.settings)

    def add(self, url: str) -> Replica:
        """It gets work once it has answered a probe. Adding one that is draining takes it back."""
        if url not in self.replicas:
            if len(self.replicas) >= MAX_REPLICAS:
                raise ValueError(f"a router takes at most {MAX_REPLICAS} replicas")
            self.replicas[url] = Replica(url, self.settings, self.tls if url.startswith("https") else None)
            self._monitors[url] = Monitor(self.replicas[url], self)
        self._set_draining(self.replicas[url], False)
        return self.replicas[url]

    def remove(self, url: str) -> asyncio.Task[None]:
        """It gets no more work, and goes when its requests have ended."""
        self._set_draining(self.replicas[url], True)
        return self._tasks.start(self._drain(self.replicas[url]))

    def renew(self, url: str) -> None:
        """Another engine has taken this address, so what we know of its cache is void."""
        self._monitors[url].renew()

    async def settled(self) -> None:
        """Every replica has been asked once, and what they hold and their tokenizers are loaded."""
        for monitor in list(self._monitors.values()):
            await monitor.asked.wait()
        await asyncio.gather(self.catalog.tokenizers_tried(), *map(self.feeds.caught_up, self.engines))

    def recatalog(self) -> None:
        self.catalog.update(replica.served for replica in self.replicas.values() if replica.served)

    def review(self, dispatcher: Dispatcher) -> None:
        """Make the engines in the best standing available. A doubtful one is better than none."""
        now = monotonic()
        standings = {engine: engine.standing(now) for engine in cast(list[Engine], dispatcher.pool.targets)}
        best = min(Standing.DOUBTFUL, min(standings.values(), default=Standing.DOWN))
        for engine, standing in standings.items():
            engine.available = standing <= best
        dispatcher.poke()

    def suspect(self, replica: Replica) -> None:
        """A request has met a fault there."""
        replica.wake.set()
        if replica.engines:
            self.review(replica.engines[0].dispatcher)

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(monitor.close() for monitor in self._monitors.values()))

    def _set_draining(self, replica: Replica, draining: bool) -> None:
        replica.draining = draining
        self.suspect(replica)

    async def _drain(self, replica: Replica) -> None:
        while replica.draining and (replica.attempts or any(engine.load for engine in replica.engines)):
            await asyncio.sleep(0.05)
        if replica.draining and self.replicas.get(replica.url) is replica:
            del self.replicas[replica.url]
            await self._monitors.pop(replica.url).close()
            self.recatalog()
            log.info("replica removed", extra={"replica": replica.url})
