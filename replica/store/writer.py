"""Keeps one rank's keys in Redis in step with its subscriber.

Entries are appended to an epoch for as long as each write is known to have landed. After anything
else (a failure, a missing key, a rebuilt ledger) a new epoch begins with a fresh snapshot. So nothing
queues up while Redis is away, and there is one way back from every fault.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import Any, NoReturn

from redis import ReadOnlyError, RedisError
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline

from policies.index.updates import Update
from replica.events.ledger import Ledger
from replica.events.sequence import Counts, Position
from replica.events.subscriber import Progress
from replica.store import format as fmt
from replica.store.connection import Outage
from replica.store.format import Checkpoint, Cursor, FormatError, Lease

log = logging.getLogger(__name__)

BEAT_SECS = 0.5
_GATHER_SECS = 0.01
# A checkpoint is of use while the engine's replay buffer, 10,000 batches by default, reaches back to it.
_CHECKPOINT_BATCHES = 2500
_CHECKPOINT_BYTES_PER_SEC = 100_000
_CHECKPOINT_SECS = 1.0


class _OutOfStepError(Exception):
    """Redis does not hold what we wrote."""


class Writer:
    """A subscriber's sink."""

    def __init__(self, redis: Redis, url: str, rank: int, counts: Counts) -> None:
        self._redis, self._names, self._counts = redis, fmt.names(url, rank), counts
        self._details = {"replica": url, "rank": rank}
        self._outage = Outage(**self._details)
        self._wake = asyncio.Event()
        self._live = self._standing_by = False
        self._pending: list[Update] | None = None
        """What the epoch has yet to be told. None when a new epoch is due."""
        self._cursor = self._saved = Cursor(0, 0)
        self._lease: bytes | None = None
        self._beats = self._saved_batches = 0
        self._beat_at = self._save_at = 0.0

    async def load(self, ledger: Ledger) -> None:
        self._live, self._pending = True, None
        self._wake.set()

    def apply(self, update: Update) -> None:
        if self._pending is not None:
            self._pending.append(update)
            self._wake.set()

    def lose(self) -> None:
        self._live, self._pending = False, None
        self._wake.set()

    async def restore(self, *, can_replay: bool) -> Progress | None:
        """Where the last publisher got to. With no replay, that only helps if it wrote nothing later."""
        try:
            async with self._redis.pipeline() as pipe:
                pipe.get(self._names.checkpoint)
                pipe.xrevrange(self._names.stream, count=1)
                data, tail = await pipe.execute()
            if data is None:
                return None
            saved = fmt.decode(data, Checkpoint)
            if not can_replay and not (tail and Cursor.of(tail[0][0]) == (saved.epoch, saved.sequence)):
                return None
            return Progress(
                Ledger.load(saved.ledger), saved.position and Position(*saved.position), saved.boot
            )
        except RedisError as error:
            self._outage.failed(error)
        except ValueError as error:
            log.warning("cannot resume from the checkpoint", extra={"reason": str(error), **self._details})
        return None

    async def run(self, progress: Callable[[], Progress]) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            try:
                await self._write(progress)
            except _OutOfStepError:
                log.info("Redis has lost this replica's keys; writing them again", extra=self._details)
                self._pending = None
                self._wake.set()
            except (RedisError, OSError) as error:
                self._outage.failed(error)
                self._pending = None
                if isinstance(error, ReadOnlyError):  # after a failover, the name leads to another server
                    with suppress(RedisError, OSError):
                        await self._redis.connection_pool.disconnect(inuse_connections=False)
                await asyncio.sleep(BEAT_SECS)
                continue
            await asyncio.sleep(_GATHER_SECS)
            if not self._wake.is_set():
                timer = loop.call_later(max(self._beat_at - time.monotonic(), 0) or BEAT_SECS, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    async def close(self, progress: Callable[[], Progress]) -> None:
        """Leave a current checkpoint for the next publisher. The lease lapses by itself."""
        if self._live and self._outage.up:
            with suppress(RedisError, OSError):
                await self._begin(progress)

    async def _write(self, progress: Callable[[], Progress]) -> None:
        if not self._live:
            await self._withdraw()
        elif self._pending is None:
            await self._begin(progress)
        elif self._checkpoint_is_due():
            await self._checkpoint(progress())
        elif self._pending:
            await self._append(self._next_entry())
        if self._pending is not None and time.monotonic() >= self._beat_at:
            await self._beat()

    async def _begin(self, progress: Callable[[], Progress]) -> None:
        holder = await self._leased_epoch()
        # The later of two publishers takes over, and the earlier waits until that one is gone.
        superseded = 0 < self._cursor.epoch < holder
        if superseded and not self._standing_by:
            log.warning("another publisher has taken this URL; check --advertise-url", extra=self._details)
        self._standing_by = superseded
        if superseded or not self._live:
            return
        # Ids must rise for readers that are waiting, whatever the clock does.
        self._cursor = Cursor(max(time.time_ns() // 1_000_000, holder + 1, self._cursor.epoch + 1), 0)
        self._pending = []
        async with self._redis.pipeline() as pipe:
            pipe.delete(self._names.stream)
            pipe.xadd(self._names.stream, {fmt.FIELD: fmt.encode_entry([])}, self._cursor.id)
            pipe.expire(self._names.stream, fmt.DATA_SECS)
            self._save(pipe, progress())
            pipe.set(self._names.lease, self._next_lease(), px=int(fmt.LEASE_SECS * 1000))
            await pipe.execute()
        self._outage.worked()

    def _checkpoint_is_due(self) -> bool:
        batches = self._counts.batches - self._saved_batches
        return batches >= _CHECKPOINT_BATCHES or (batches > 0 and time.monotonic() >= self._save_at)

    def _next_entry(self) -> bytes:
        entry, self._pending = fmt.encode_entry(self._pending or []), []
        self._cursor = self._cursor.next
        return entry

    async def _append(self, entry: bytes) -> None:
        """Redis refuses an id below the stream's last, which shuts out a publisher that was replaced."""
        if not await self._redis.xadd(
            self._names.stream, {fmt.FIELD: entry}, self._cursor.id, nomkstream=True
        ):
            raise _OutOfStepError

    async def _checkpoint(self, progress: Progress) -> None:
        entry, pipe = self._next_entry(), self._redis.pipeline()
        # The entries since the checkpoint before stay, for readers that are a little behind.
        pipe.xtrim(self._names.stream, minid=self._saved.id, approximate=False)
        self._save(pipe, progress)
        await self._append(entry)
        await pipe.execute()

    def _save(self, pipe: Pipeline, progress: Progress) -> None:
        """Does not wait, so the ledger is exactly as of the cursor."""
        snapshot = fmt.encode_snapshot(self._cursor, progress.ledger.snapshot())
        saved = fmt.encode(
            Checkpoint(*self._cursor, progress.position, progress.boot, progress.ledger.dump())
        )
        pipe.set(self._names.snapshot, snapshot, ex=fmt.DATA_SECS)
        pipe.set(self._names.checkpoint, saved, ex=fmt.DATA_SECS)
        self._saved, self._saved_batches = self._cursor, self._counts.batches
        pause = max(_CHECKPOINT_SECS, (len(snapshot) + len(saved)) / _CHECKPOINT_BYTES_PER_SEC)
        self._save_at = time.monotonic() + pause

    async def _beat(self) -> None:
        """Check that Redis still holds all that we wrote, and only then renew the lease."""
        async with self._redis.pipeline(transaction=False) as pipe:
            pipe.get(self._names.lease)
            pipe.xrevrange(self._names.stream, count=1)
            for name in self._names[1:]:
                pipe.expire(name, fmt.DATA_SECS)
            lease, tail, *found = await pipe.execute()
        if lease != self._lease or not all(found) or not tail or Cursor.of(tail[0][0]) != self._cursor:
            raise _OutOfStepError
        await self._redis.set(self._names.lease, self._next_lease(), px=int(fmt.LEASE_SECS * 1000))

    def _next_lease(self) -> bytes:
        self._beats += 1
        self._beat_at = time.monotonic() + BEAT_SECS
        self._lease = fmt.encode(Lease(*self._cursor, self._beats, astuple(self._counts)))
        return self._lease

    async def _withdraw(self) -> None:
        """The engine is gone or in doubt. Routers stop trusting its keys at once; the keys then expire."""
        if self._lease is not None:
            if await self._leased_epoch() == self._cursor.epoch:
                await self._redis.delete(self._names.lease)
            self._lease = None

    async def _leased_epoch(self) -> int:
        lease: Any = await self._redis.get(self._names.lease)
        try:
            return fmt.decode(lease, Lease).epoch if lease else 0
        except FormatError:
            return 0
