"""Listing, adding and draining replicas."""

import asyncio
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from replica.command.errors import suggest
from replica.command.urls import server_url
from router.admin.server import AdminError, json_reply
from router.fleet.engine import Engine
from router.fleet.health import Standing
from router.fleet.membership import Fleet
from router.fleet.replica import Replica


class _NewWorker(msgspec.Struct):
    url: str


class Workers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/workers", self.listing),
            web.post("/workers", self.add),
            web.get("/workers/{url:.+}", self.show),
            web.delete("/workers/{url:.+}", self.remove),
        ]

    async def listing(self, request: web.Request) -> web.Response:
        return json_reply({"workers": [describe(r, self._fleet) for r in self._fleet.replicas.values()]})

    async def show(self, request: web.Request) -> web.Response:
        return json_reply(describe(self.find(request.match_info["url"]), self._fleet))

    async def add(self, request: web.Request) -> web.Response:
        try:
            url = msgspec.json.decode(await request.read(), type=_NewWorker).url
        except ValueError as error:
            raise AdminError(400, f'Send {{"url": "http://HOST:PORT"}}: {error}') from None
        return json_reply(describe(self.join(url), self._fleet))

    async def remove(self, request: web.Request) -> web.Response:
        url = self.find(request.match_info["url"]).url
        drained = self._fleet.remove(url)
        if request.query.get("wait") in ("true", "1"):
            await asyncio.shield(drained)
        return json_reply({"url": url, "status": "draining" if url in self._fleet.replicas else "removed"})

    def join(self, url: str) -> Replica:
        try:
            return self._fleet.add(server_url(url))
        except ValueError as error:
            raise AdminError(400, str(error)) from None

    def find(self, url: str) -> Replica:
        try:
            return self._fleet.replicas[server_url(url)]
        except KeyError, ValueError:
            raise AdminError(404, f"{url} is not a replica{suggest(url, self._fleet.replicas)}") from None


def describe(replica: Replica, fleet: Fleet) -> dict[str, Any]:
    now, served = monotonic(), replica.served
    troubles = [engine.trouble(now) for engine in replica.engines] or [replica.health.reason or "starting"]
    return {
        "url": replica.url,
        "is_healthy": any(engine.standing(now) is Standing.GOOD for engine in replica.engines),
        "load": sum(len(engine.bookings) for engine in replica.engines),
        "draining": replica.draining,
        "trouble": next(filter(None, troubles), None),
        "model_id": served and served.model,
        "adapters": sorted(served.adapters) if served else [],
        "tokenizer_problem": served and fleet.catalog.tokenizer_problems.get(served.model),
        "targets": [_describe_engine(engine, fleet) for engine in replica.engines],
    }


def _describe_engine(engine: Engine, fleet: Fleet) -> dict[str, Any]:
    cache = engine.cache
    return {
        "name": engine.name,
        "available": engine.available,
        "load": len(engine.bookings),
        "prefill_backlog_tokens": engine.prefill_tokens,
        "block_size": cache.block_size,
        "capacity_tokens": cache.capacity,
        "hybrid": cache.hybrid,
        "exact_index": cache.exact,
        "index_problem": cache.trust.cause and cache.trust.cause.explanation,
        "blocks": {tier.name.lower(): count for tier, count in cache.blocks().items()},
        "learned": engine.dispatcher.pool.describe(engine),
        "events": fleet.feeds.status(engine)._asdict(),
    }
