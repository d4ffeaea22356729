"""Keeps each target's cache view up to date: from Redis if a publisher is there, else from the engine."""

import asyncio
from typing import TYPE_CHECKING, NoReturn

from policies.target import Target
from replica.events.pacing import GATHER_SECS
from replica.events.sources import EventSource
from replica.store.connection import connect
from router.sync.feed import Feed, FeedStatus
from router.tasks import Tasks

if TYPE_CHECKING:
    from redis.asyncio import Redis

    from router.sync.follower import Follower

__all__ = ["FeedStatus", "Feeds"]

_DOUBT_SECS = 0.5
_WAKES_PER_SEC = 1000
"""For the batches of all engines that we follow ourselves. Waking costs more than a batch."""


class Feeds:
    """No call waits for Redis or for an engine, except `caught_up`."""

    def __init__(self, redis_url: str | None, redis_password: str | None = None) -> None:
        self.redis: Redis | None = None
        self._feeds: dict[Target, Feed] = {}
        self._follower: Follower | None = None
        self._tasks = Tasks()
        if redis_url:
            from router.sync import follower

            self.redis = connect(redis_url, redis_password)
            self._follower = follower.Follower(self.redis, self._feeds.values())

    @property
    def redis_up(self) -> bool:
        return self._follower is not None and self._follower.outage.up

    async def start(self) -> None:
        self._tasks.start(self._heed_doubts())
        if self._follower:
            self._follower.start(self._tasks)

    async def close(self) -> None:
        for target in list(self._feeds):
            self.detach(target)
        await self._tasks.close()
        if self.redis:
            await self.redis.aclose()

    def attach(self, target: Target, source: EventSource | None) -> None:
        """Call once the engine is up. Attaching a target again replaces its source."""
        if old := self._feeds.get(target):
            if old.source == source:
                return
            old.lose()
            self.detach(target)
        feed = self._feeds[target] = Feed(target, source, self._tasks, self._gather_secs)
        if self._follower:
            self._follower.attached(feed)
        else:
            feed.subscribe()

    def detach(self, target: Target) -> None:
        """Nothing reaches its cache after this call."""
        if feed := self._feeds.pop(target, None):
            feed.close()
            if self._follower:
                self._follower.detached(feed)

    def resync(self, target: Target) -> None:
        """Load its whole index again."""
        if feed := self._feeds.get(target):
            feed.resync()
            if self._follower:
                self._follower.poll_now()

    async def caught_up(self, target: Target) -> None:
        """Returns once its first snapshot or replay is applied, or known to be absent."""
        if feed := self._feeds.get(target):
            await feed.caught_up.wait()

    def status(self, target: Target) -> FeedStatus:
        feed = self._feeds.get(target)
        return feed.status if feed else FeedStatus()

    def _gather_secs(self) -> float:
        return min(len(self._feeds) / _WAKES_PER_SEC, GATHER_SECS)

    async def _heed_doubts(self) -> NoReturn:
        """A view asks for its index again when replicas keep reporting other hits than it expected."""
        while True:
            await asyncio.sleep(_DOUBT_SECS)
            for target in self._feeds:
                if target.cache.trust.take_resync():
                    self.resync(target)
