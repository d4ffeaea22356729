"""Runs the sources that the settings name."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import Metric

from router.discovery.names import Name
from router.discovery.options import DiscoveryOptions
from router.discovery.roster import Pod, Roster
from router.discovery.source import Source
from router.fleet.membership import Fleet
from router.metrics.export import family

if TYPE_CHECKING:
    from router.discovery.pods import Pods


class Discovery:
    """With no discovery flag it does nothing, and no call waits."""

    def __init__(self, options: DiscoveryOptions, fleet: Fleet) -> None:
        self._roster = Roster(fleet)
        urls = dict.fromkeys(options.service_discovery_dns)
        self._sources: list[Source] = [Name(url, self._roster) for url in urls]
        self._kubernetes: Pods | None = None
        if options.service_discovery:
            from router.discovery import pods

            self._kubernetes = pods.Pods(options, self._roster)
            self._sources.append(self._kubernetes)

    @property
    def pods(self) -> dict[str, Pod]:
        """By URL, those that are ready and not terminating."""
        return {url: pod for url, pod in self._roster.seen.items() if pod}

    async def run(self) -> None:
        """Keeps the fleet up to date until cancelled."""
        async with asyncio.TaskGroup() as group:
            for source in self._sources:
                group.create_task(source.run())

    async def listed(self) -> None:
        """Returns once each source has put its first findings in the fleet, or has failed."""
        for source in self._sources:
            await source.tried.wait()

    async def annotate(self, pod: Pod, annotations: dict[str, str]) -> None:
        """Needs `patch` on pods. Raises `OSError`, with the cause, if it could not be done."""
        if self._kubernetes:
            await self._kubernetes.annotate(pod, annotations)

    def metrics(self) -> Iterator[Metric]:
        states = (((source.name,), source.up) for source in self._sources)
        yield family("discovery_up", "1 if this way of finding replicas answers", ("source",), states)
