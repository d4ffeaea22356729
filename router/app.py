"""The router put together, and its life from the first probe to the last stream."""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from functools import partial

from policies.pool import Pool, Tuning
from router.admin.compat import OtherRouters
from router.admin.control import Control, MetricSource
from router.admin.explain import Explain
from router.admin.server import AdminServer
from router.admin.workers import Workers
from router.dashboard.dashboard import Dashboard
from router.discovery.discovery import Discovery
from router.doctor.doctor import Doctor
from router.fleet.catalog import WARM_UP_SECS, Catalog
from router.fleet.membership import Fleet
from router.http.server import Limits, Server
from router.insight.insight import Insight
from router.metrics import export
from router.prompts.reader import PromptReader
from router.proxy.gateway import Gateway
from router.scaling.scaling import Scaling
from router.settings import Settings
from router.sync.feeds import Feeds
from router.sync.routers import Routers
from router.tasks import Tasks
from router.tenants.directory import Directory
from router.tracing.tracing import Tracing

log = logging.getLogger(__name__)

EARLY_REQUEST_SECS = 5.0


class Router:
    def __init__(self, settings: Settings, reader: PromptReader | None = None) -> None:
        self.settings = settings
        self.tenants = Directory(settings)
        self.fleet, self.reader = new_fleet(settings, reader)
        self.feeds, self.catalog = self.fleet.feeds, self.fleet.catalog
        self.discovery = Discovery(settings, self.fleet)
        self.routers = Routers(self.feeds, self._pools, self._heard)
        self.gateway = Gateway(settings, self.fleet, self.reader, self.tenants, self.routers)
        self.insight = Insight(settings, self.gateway)
        self.dashboard = Dashboard(self.gateway, self.insight)
        self.tracing = Tracing(settings, self.gateway)
        self.scaling = Scaling(settings, self.gateway, self.discovery)
        self.server = Server(self.gateway, _limits(settings))
        self.admin = AdminServer(settings)
        self._tasks = Tasks()
        sources: list[MetricSource] = [
            partial(export.requests, self.gateway),
            partial(export.replicas, self.gateway),
            partial(export.router, self.gateway, self.server),
            self.discovery.metrics,
            self.insight.metrics,
            self.scaling.metrics,
        ]
        fleet, gateway = self.fleet, self.gateway
        for part in (Control(gateway, sources), Workers(fleet), Explain(gateway), OtherRouters(fleet)):
            self.admin.app.add_routes(part.routes())
        for tool in (self.insight, self.dashboard, self.scaling, Doctor(fleet, self.reader, self.insight)):
            self.admin.app.add_routes(tool.routes())

    async def start(self) -> None:
        await self.feeds.start()
        await self.routers.start()
        for url in self.settings.worker_urls:
            self.fleet.add(url)
        for part in (self.discovery, self.insight, self.dashboard, self.scaling):
            self._tasks.start(part.run())
        self._tasks.start(self.tenants.follow())
        self._tasks.start(self._warm_up())

    async def listen(
        self, main: socket.socket, admin: socket.socket, tls: ssl.SSLContext | None = None
    ) -> None:
        await self.server.listen(main, tls)
        await self.admin.listen(admin)

    async def drain(self) -> None:
        """Fail readiness, stop accepting once that has spread, and let what is held or running finish."""
        self.gateway.stopping = self.server.closing = True
        await asyncio.sleep(self.settings.shutdown_delay_secs)
        self.server.stop_listening()
        if self.settings.admin_fd is not None:  # our successor answers on the same socket
            await self.admin.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.shutdown_grace_period_secs):
                await self.server.emptied()

    async def close(self) -> None:
        if busy := self.server.busy:
            log.warning("stopping with requests unfinished", extra={"requests": busy})
        self.server.close()
        await self.admin.close()
        await self._tasks.close()
        await self.insight.close()
        await self.fleet.close()
        await self.catalog.close()
        await self.routers.close()
        await self.feeds.close()
        self.reader.close()
        await self.tracing.close()

    async def _warm_up(self) -> None:
        """The first request should find the index loaded, but a slow download must not keep it waiting."""
        asyncio.get_running_loop().call_later(EARLY_REQUEST_SECS, self.gateway.warm.set)
        with suppress(TimeoutError):
            async with asyncio.timeout(WARM_UP_SECS):
                await self.discovery.listed()
                await self.fleet.settled()
        self.gateway.warm.set()
        self.gateway.ready.set()

    def _pools(self) -> dict[str, Pool]:
        return {model: dispatcher.pool for model, dispatcher in self.catalog.dispatchers.items()}

    def _heard(self, pool: Pool) -> None:
        for dispatcher in self.catalog.dispatchers.values():
            if dispatcher.pool is pool:
                dispatcher.poke()


def new_fleet(settings: Settings, reader: PromptReader | None = None) -> tuple[Fleet, PromptReader]:
    """With no replicas yet."""
    reader = reader or PromptReader.of(settings)
    password = settings.redis_password.get_secret_value() if settings.redis_password else None
    catalog = Catalog(settings.policy, _tuning(settings), reader, settings.tokenizer)
    return Fleet(settings, catalog, Feeds(settings.redis_url, password)), reader


def _tuning(settings: Settings) -> Tuning:
    return Tuning(
        max_hold_secs=settings.max_hold_secs,
        ttft_target_secs=settings.ttft_target_secs,
        tpot_target_secs=settings.tpot_target_secs,
        slice_prompts=settings.slice_prompts,
        queue_size=settings.queue_size,
        # The other half stays free, so that a full queue does not lock out more urgent requests.
        queue_bytes=settings.max_buffered_size // 2,
    )


def _limits(settings: Settings) -> Limits:
    return Limits(
        settings.max_payload_size,
        settings.max_buffered_size,
        settings.max_connections,
        settings.client_timeout_secs,
    )
