"""Keeps a scaler beside each pool, and shows what they find."""

import asyncio
from collections.abc import Iterator
from time import monotonic

from aiohttp import web
from prometheus_client.core import Metric

from policies.scaling.scaler import TICK_SECS, Scaler
from policies.scaling.worth import APPRAISE_SECS, losses
from policies.target import Target
from router.admin.server import json_reply
from router.discovery.discovery import Discovery
from router.metrics.export import family
from router.proxy.dispatcher import Dispatcher
from router.proxy.exchange import Exchange
from router.proxy.gateway import Gateway
from router.scaling.deletion_costs import DeletionCosts
from router.scaling.options import ScalingOptions
from router.scaling.warm_ups import WarmUps

TURN_SECS = 0.0005
"""The longest that appraising keeps the loop to itself."""


class Scaling:
    def __init__(self, options: ScalingOptions, gateway: Gateway, discovery: Discovery) -> None:
        self._options, self._gateway = options, gateway
        self._scalers: dict[Dispatcher, Scaler] = {}
        self._worth: dict[Target, float] = {}
        self._warm_ups = WarmUps(gateway.headers)
        self._costs = DeletionCosts(discovery)
        gateway.observers.append(self._observe)

    async def run(self) -> None:
        try:
            await self._gateway.warm.wait()
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_ticking())
                group.create_task(self._keep_appraising())
        finally:
            await self._warm_ups.close()

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/scaling", self._show)]

    def metrics(self) -> Iterator[Metric]:
        demands = {d.model: s.demand for d, s in self._scalers.items() if s.demand.desired is not None}
        desired = (((model,), demand.desired or 0) for model, demand in demands.items())
        yield family("desired_replicas", "How many replicas the whole fleet should have", ("model",), desired)
        needs = (
            ((m, cause), n) for m, demand in demands.items() for cause, n in demand.needs._asdict().items()
        )
        yield family("needed_replicas", "What each cause alone asks for", ("model", "cause"), needs)
        worth = (((d.model, t.name), self._worth.get(t, 0.0)) for d in self._scalers for t in d.pool.targets)
        yield family(
            "replica_cache_worth_seconds",
            "Recomputing that its loss would cause",
            ("model", "replica"),
            worth,
        )
        warm_ups = self._warm_ups
        yield family(
            "warm_ups_total", "Our requests to fill caches", ("model", "outcome"), warm_ups.sent.items()
        )
        tokens = (((model,), count) for model, count in warm_ups.tokens.items())
        yield family("warm_up_tokens_total", "Tokens that they computed", ("model",), tokens)
        writes = [(("written",), self._costs.writes), (("failed",), self._costs.failures)]
        yield family("deletion_costs_total", "Tries to annotate a pod", ("outcome",), writes)

    def _observe(self, exchange: Exchange) -> None:
        booking, call = exchange.booking, exchange.call
        if booking and call and exchange.status == 200 and (scaler := self._scalers.get(exchange.dispatcher)):
            scaler.prefixes.served(booking)
            if call.salt and scaler.warming:
                self._warm_ups.note_salt(booking.job.prompt, call.salt)

    async def _show(self, request: web.Request) -> web.Response:
        await self._appraise()
        models = [
            {
                "model": dispatcher.model,
                "desired_replicas": scaler.demand.desired,
                "needed_replicas": scaler.demand.needs._asdict(),
                "shared_prefixes": len(scaler.prefixes.shared),
                "replicas": [
                    {
                        "url": target.url,
                        "rank": target.rank,
                        "cache_worth_secs": self._worth.get(target, 0.0),
                        "warming": bool(scaler.warming and scaler.warming.is_joining(target)),
                    }
                    for target in dispatcher.pool.targets
                ],
            }
            for dispatcher, scaler in self._scalers.items()
        ]
        return json_reply({"models": models})

    async def _keep_ticking(self) -> None:
        cut = self._warm_ups.cut if self._options.warm_replicas else None
        while not self._gateway.stopping:
            dispatchers = self._gateway.fleet.catalog.dispatchers.values()
            self._scalers = {d: self._scalers.get(d) or Scaler(d.pool, cut) for d in dispatchers}
            for scaler in self._scalers.values():
                if (bookings := scaler.tick(monotonic())) and scaler.warming:
                    self._warm_ups.send(scaler.warming, bookings)
            await asyncio.sleep(TICK_SECS)

    async def _keep_appraising(self) -> None:
        while True:
            await asyncio.sleep(APPRAISE_SECS)
            await self._appraise()
            if not (self._options.annotate_deletion_cost and self._gateway.routers.is_first):
                self._costs.forget()
                continue
            by_url: dict[str, float] = {}
            for target, seconds in self._worth.items():
                by_url[target.url] = by_url.get(target.url, 0.0) + seconds
            await self._costs.write(by_url, monotonic())

    async def _appraise(self) -> None:
        worth: dict[Target, float] = {}
        for dispatcher, scaler in self._scalers.items():
            worth |= dict.fromkeys(dispatcher.pool.targets, 0.0)
            since = monotonic()
            for target, seconds in losses(dispatcher.pool, scaler.prefixes, since):
                worth[target] += seconds
                if monotonic() - since > TURN_SECS:
                    await asyncio.sleep(0)
                    since = monotonic()
        self._worth = worth
