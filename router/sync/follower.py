"""Follows every target's Redis stream on three connections: for leases, for snapshots and for entries.

A target is followed while its publisher holds a lease and we keep up with it. Any break in its
entries is mended by loading the snapshot. Where Redis cannot speak for a target, its own subscriber does.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import NoReturn

from redis import RedisError
from redis.asyncio import Redis

from replica.events.pacing import breathe
from replica.store import format as fmt
from replica.store import reader
from replica.store.connection import Outage
from replica.store.format import LEASE_SECS, FormatError, Lease, UnknownVersionError
from router.sync.feed import Feed
from router.tasks import Tasks

log = logging.getLogger(__name__)

POLL_SECS = 0.25
_KNOWN_SECS = 600.0
_GATHER_SECS = 0.01
_GATHER_SECS_PER_TARGET = 0.0001


class Follower:
    def __init__(self, redis: Redis, feeds: Collection[Feed]) -> None:
        self.outage = Outage()
        self._redis, self._feeds = redis, feeds
        self._poll_now, self._load_now = asyncio.Event(), asyncio.Event()
        self._to_load: dict[Feed, None] = {}
        self._known: dict[str, float] = {}
        """When a target of each lease name last came or went. One that comes again may be a new boot."""
        self._suspects: dict[Feed, bytes | None] = {}
        """Targets whose lease may be an earlier boot's, with that lease once we have seen it."""
        self._reported: set[str] = set()

    def start(self, tasks: Tasks) -> None:
        for step in (self._poll_leases, self._load_snapshots, self._read_entries, self._watch):
            tasks.start(self._repeat(step))

    def attached(self, feed: Feed) -> None:
        if feed.names.lease in self._known:
            self._suspects[feed] = None
        self._known[feed.names.lease] = time.monotonic()
        self.poll_now()

    def detached(self, feed: Feed) -> None:
        self._known[feed.names.lease] = time.monotonic()
        self._suspects.pop(feed, None)

    def poll_now(self) -> None:
        self._poll_now.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            try:
                await step()
            except (RedisError, OSError) as error:
                self.outage.failed(error)
                for feed in self._feeds:
                    if not feed.caught_up.is_set() and feed.kind == "none":
                        feed.subscribe()
                await asyncio.sleep(POLL_SECS)
            except Exception:
                log.exception("failed to follow Redis; trying again")
                await asyncio.sleep(LEASE_SECS)

    async def _poll_leases(self) -> None:
        self._poll_now.clear()
        feeds = list(self._feeds)
        leases = await reader.leases(self._redis, [feed.names for feed in feeds])
        self.outage.worked()
        for feed, data in zip(feeds, leases, strict=True):
            if not feed.closed:
                self._take_lease(feed, data)
            await breathe()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECS):
                await self._poll_now.wait()

    def _take_lease(self, feed: Feed, data: bytes | None) -> None:
        if feed in self._suspects:
            # A publisher renews its lease only while it is connected to the engine.
            if data is not None and self._suspects[feed] in (None, data):
                self._suspects[feed] = data
                return
            del self._suspects[feed]
        try:
            lease = fmt.decode(data, Lease) if data is not None else None
        except FormatError as error:
            self._report(feed, error)
            lease = None
        if lease is None:
            self._do_without(feed)
            return
        if feed.cursor is None or feed.cursor.epoch != lease.epoch:
            feed.cursor = self._to_load[feed] = None
            self._load_now.set()
        elif feed.lease is None or feed.cursor >= (feed.lease.epoch, feed.lease.sequence):
            feed.confirmed = time.monotonic()
        feed.note(lease)

    def _do_without(self, feed: Feed) -> None:
        """A publisher that we have known gets a lease's time to return, since a replay costs the engine."""
        feed.leave_redis()
        if not feed.caught_up.is_set():
            feed.subscribe()

    async def _load_snapshots(self) -> None:
        await self._load_now.wait()
        while self._to_load:
            feed = next(iter(self._to_load))
            try:
                if not feed.closed:
                    await self._load(feed)
            finally:
                del self._to_load[feed]
        self._load_now.clear()

    async def _load(self, feed: Feed) -> None:
        try:
            index = await reader.whole_index(self._redis, feed.names)
        except FormatError as error:
            self._report(feed, error)
            self._do_without(feed)
            return
        if index is not None:
            await feed.load_from_redis(*index)

    async def _read_entries(self) -> None:
        cursors = {feed: feed.cursor for feed in self._feeds if feed.cursor}
        if not cursors:
            await asyncio.sleep(POLL_SECS / 5)
            return
        by_stream = {feed.names.stream: cursor for feed, cursor in cursors.items()}
        streams = await reader.entries_after(self._redis, by_stream, POLL_SECS)
        for feed, cursor in cursors.items():
            for entry in streams.get(feed.names.stream, ()):
                if feed.cursor != cursor or not self._take_entry(feed, entry):
                    break
                cursor = entry.cursor
                await breathe()
        # A read names every stream, so a large fleet is read less often.
        await asyncio.sleep(_GATHER_SECS + _GATHER_SECS_PER_TARGET * len(cursors))

    def _take_entry(self, feed: Feed, entry: reader.Entry) -> bool:
        cursor, feed.cursor = feed.cursor, None
        if cursor is None or entry.cursor != cursor.next:
            feed.counts.gaps += cursor is not None and entry.cursor.epoch == cursor.epoch
            self.poll_now()
            return False
        try:
            updates = fmt.decode_entry(entry.data)
        except FormatError as error:
            feed.counts.broken += 1
            self._report(feed, error)
            return False
        for update in updates:
            feed.apply(update)
        feed.cursor = entry.cursor
        return True

    async def _watch(self) -> None:
        """Never waits for Redis, so an index goes stale for no longer than a lease whatever Redis does."""
        await asyncio.sleep(POLL_SECS)
        oldest = time.monotonic() - LEASE_SECS
        self._known = {name: at for name, at in self._known.items() if at > oldest - _KNOWN_SECS}
        for feed in self._feeds:
            if feed.confirmed < oldest and not (feed in self._to_load and self.outage.up):
                feed.leave_redis()
                feed.subscribe()

    def _report(self, feed: Feed, error: FormatError) -> None:
        kind = str(error) if isinstance(error, UnknownVersionError) else "damaged"
        if kind not in self._reported:
            self._reported.add(kind)
            details = {"target": feed.target.name, "reason": str(error)}
            log.warning("ignoring a publisher's data in Redis", extra=details)
