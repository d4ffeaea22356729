"""Metrics, probes, and the settings that can change while the router runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric

from replica.command.errors import suggest
from router.admin.server import AdminError, json_reply
from router.proxy.gateway import Gateway

type MetricSource = Callable[[], Iterable[Metric]]

type _Target = Annotated[float, msgspec.Meta(gt=0)] | None
_LIVE_SETTINGS: dict[str, object] = {
    "max_hold_secs": Annotated[float, msgspec.Meta(ge=0)],
    "ttft_target_secs": _Target,
    "tpot_target_secs": _Target,
    "slice_prompts": bool,
    "queue_size": Annotated[int, msgspec.Meta(ge=0)],
}


class Control:
    def __init__(self, gateway: Gateway, sources: list[MetricSource]) -> None:
        self._gateway = gateway
        self._sources = sources

    def routes(self) -> list[web.RouteDef]:
        probes = [web.get(path, self.probe) for path in ("/health", "/liveness", "/readiness")]
        settings = [web.get("/settings", self.settings), web.patch("/settings", self.change)]
        return [web.get("/metrics", self.metrics), *probes, *settings]

    def collect(self) -> Iterator[Metric]:
        for source in (*self._sources, PROCESS_COLLECTOR.collect):
            yield from source()

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"content-type": CONTENT_TYPE_LATEST})

    async def probe(self, request: web.Request) -> web.Response:
        reply = self._gateway.probe(request.path.encode())
        return web.Response(body=reply.body, status=reply.status, content_type="application/json")

    async def settings(self, request: web.Request) -> web.Response:
        catalog = self._gateway.fleet.catalog
        return json_reply(
            {"policy": catalog.policy} | {name: getattr(catalog.tuning, name) for name in _LIVE_SETTINGS}
        )

    async def change(self, request: web.Request) -> web.Response:
        catalog, name, changes = self._gateway.fleet.catalog, "the body", {}
        try:
            for name, value in msgspec.json.decode(await request.read(), type=dict[str, object]).items():
                if name not in _LIVE_SETTINGS:
                    raise AdminError(400, f"{name} cannot be changed live{suggest(name, _LIVE_SETTINGS)}")
                changes[name] = msgspec.convert(value, _LIVE_SETTINGS[name])
        except ValueError as error:
            raise AdminError(400, f"{name}: {error}") from None
        for name, value in changes.items():
            setattr(catalog.tuning, name, value)
        for dispatcher in catalog.dispatchers.values():
            dispatcher.poke()
        return await self.settings(request)
