"""One target's feed: whether Redis or its own subscriber speaks for it, and the only way to its cache."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple
from typing import TYPE_CHECKING, Literal, NamedTuple

from policies.index.updates import Update
from policies.target import Target
from replica.events.pacing import breathe
from replica.events.sequence import Counts
from replica.events.sources import EventSource
from replica.store.format import Cursor, Lease, names
from router.tasks import Tasks

if TYPE_CHECKING:
    from replica.events.ledger import Ledger
    from replica.events.subscriber import Subscriber

log = logging.getLogger(__name__)

FeedKind = Literal["redis", "direct", "none"]


class FeedStatus(NamedTuple):
    """The counters only rise. Through Redis they include the publisher's."""

    kind: FeedKind = "none"
    batches: int = 0
    broken: int = 0
    gaps: int = 0
    restarts: int = 0


class Feed:
    def __init__(
        self, target: Target, source: EventSource | None, tasks: Tasks, gather_secs: Callable[[], float]
    ) -> None:
        self.target, self.source = target, source
        self._tasks, self._gather_secs = tasks, gather_secs
        self.names = names(target.url, target.rank)
        self.kind: FeedKind = "none"
        self.counts = Counts()
        self.caught_up = asyncio.Event()
        self.closed = False
        self.cursor: Cursor | None = None
        """The last Redis entry applied. None while a snapshot is due."""
        self.lease: Lease | None = None
        self.confirmed = time.monotonic()
        """When we last knew that the cache was keeping up with Redis."""
        self._subscriber: Subscriber | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> FeedStatus:
        return FeedStatus(self.kind, *astuple(self.counts))

    def note(self, lease: Lease) -> None:
        """Add what the publisher has counted since its last lease."""
        is_same_publisher = self.lease is not None and lease.beat >= self.lease.beat
        before = self.lease.counts if self.lease and is_same_publisher else (0, 0, 0, 0)
        for name, now, then in zip(Counts.__slots__, lease.counts, before, strict=True):
            setattr(self.counts, name, getattr(self.counts, name) + max(now - then, 0))
        self.lease = lease

    async def load_from_redis(self, cursor: Cursor, updates: Iterable[Update]) -> None:
        self._unsubscribe()
        self.confirmed = time.monotonic()
        if await self._load("redis", updates):
            self.cursor = cursor
            self.caught_up.set()

    def leave_redis(self) -> None:
        self.cursor = None
        if self.kind == "redis":
            self.lose()

    def subscribe(self) -> None:
        """Follow the engine ourselves, if we can and do not yet."""
        if self.source is None or self.closed:
            self.caught_up.set()
        elif self._task is None:
            self._task = self._tasks.start(self._follow(self.source))

    def resync(self) -> None:
        self.cursor = None
        if self._subscriber:
            self._subscriber.resync()

    def close(self) -> None:
        self.closed, self.kind, self.cursor = True, "none", None
        self._unsubscribe()
        self.caught_up.set()

    async def load(self, ledger: Ledger) -> None:
        await self._load("direct", ledger.snapshot())

    def apply(self, update: Update) -> None:
        if self.kind != "none":
            self.target.cache.apply(update)

    def lose(self) -> None:
        if self.kind != "none":
            self.kind = "none"
            self.target.cache.lose_events()

    async def _load(self, kind: FeedKind, updates: Iterable[Update]) -> bool:
        if self.closed:
            return False
        self.kind = kind
        for update in updates:
            self.target.cache.apply(update)
            await breathe()
            if self.kind != kind:
                return False
        return True

    def _unsubscribe(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._subscriber = None

    async def _is_up(self) -> bool:
        return self.target.available

    async def _follow(self, source: EventSource) -> None:
        from replica.events.subscriber import Subscriber

        while True:
            self._subscriber = Subscriber(
                source,
                self,
                self.counts,
                is_up=self._is_up,
                caught_up=self.caught_up,
                gather_secs=self._gather_secs,
            )
            try:
                await self._subscriber.run()
            except Exception:
                log.exception(
                    "the event subscriber failed; starting it again", extra={"target": self.target.name}
                )
            self.lose()
            self.caught_up.set()
            await asyncio.sleep(5)
