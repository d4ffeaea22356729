"""Serves the page and the state that it draws."""

import asyncio
from functools import cache
from importlib.resources import files
from time import monotonic
from typing import Any, NoReturn

from aiohttp import web

from router.admin.server import AdminError, json_reply
from router.dashboard import figures
from router.dashboard.history import STEP_SECS, WINDOWS, History
from router.dashboard.sampler import Sampler
from router.insight.insight import Insight
from router.proxy.gateway import Gateway

# Trusted types make the browser refuse any string as markup, so a name can only ever be text.
HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Dashboard:
    def __init__(self, gateway: Gateway, insight: Insight) -> None:
        self._gateway, self._misses = gateway, insight.misses
        self._sampler = Sampler(gateway, insight.misses)
        self._history = History()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", _file),
            web.get("/dashboard/state", self._state),
            web.get("/dashboard/{name}", _file),
        ]

    async def run(self) -> NoReturn:
        while True:
            self.sample()
            await asyncio.sleep(STEP_SECS)

    def sample(self) -> None:
        self._history.add(self._sampler.sample(monotonic()))

    async def _state(self, request: web.Request) -> web.Response:
        windows = {str(window): window for window in WINDOWS}
        window = windows.get(request.query.get("window", str(min(WINDOWS))))
        if window is None:
            raise AdminError(400, f"window is {' or '.join(windows)} seconds.")
        model = request.query.get("model")
        # A page that is open may outlast the model that it shows.
        reply = json_reply(
            self.state(window, model if model in self._gateway.fleet.catalog.dispatchers else None)
        )
        reply.headers.update(HEADERS)
        return reply

    def state(self, window: int, model: str | None) -> dict[str, Any]:
        gateway, fleet, now = self._gateway, self._gateway.fleet, monotonic()
        pools = [each.pool for name, each in fleet.catalog.dispatchers.items() if model in (None, name)]
        engines = [engine for engine in fleet.engines if model in (None, engine.dispatcher.model)]
        whole, points = self._history.whole(window, model), self._history.points(window, model)
        return {
            "policy": fleet.catalog.policy,
            "unready": gateway.unready,
            "routers": gateway.routers.count,
            "redis_up": fleet.feeds.redis_up if fleet.feeds.redis else None,
            "models": sorted(fleet.catalog.dispatchers),
            "model": model,
            "held": sum(pool.held for pool in pools),
            "in_flight": sum(len(engine.bookings) for engine in engines),
            "whole": whole
            and {"seconds": whole.seconds} | whole.totals._asdict() | figures.of_stretch(whole),
            "points": [{"age": round(points[-1].end - p.end, 1)} | figures.of_stretch(p) for p in points],
            "replicas": [figures.of_engine(engine, self._sampler.lately(engine), now) for engine in engines]
            + [figures.of_absent(replica) for replica in fleet.replicas.values() if not replica.engines],
            "misses": self._misses.report(model, window),
            "prefixes": self._misses.prefixes(model)["prefixes"],
        }


async def _file(request: web.Request) -> web.Response:
    name = request.match_info.get("name", "index.html")
    if name not in _page():
        raise web.HTTPNotFound
    kind = _TYPES[name.rpartition(".")[2]]
    return web.Response(body=_page()[name], content_type=kind, charset="utf-8", headers=HEADERS)


@cache
def _page() -> dict[str, bytes]:
    entries = (files("router.dashboard") / "page").iterdir()
    return {each.name: each.read_bytes() for each in entries if each.name.rpartition(".")[2] in _TYPES}
