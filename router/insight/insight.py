"""The causes of misses and the recorder, as one part of the router."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client.core import Metric

from router.insight.options import InsightOptions
from router.proxy.gateway import Gateway


class Insight:
    def __init__(self, options: InsightOptions, gateway: Gateway) -> None:
        self._gateway = gateway

    def routes(self) -> list[web.RouteDef]:
        return []

    def metrics(self) -> Iterator[Metric]:
        yield from ()

    async def run(self) -> None:
        pass

    async def close(self) -> None:
        pass
