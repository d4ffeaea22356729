"""Shares each pool's load and placements with the other routers, over one Redis channel.

A router's messages are its lease: one that falls silent is no longer counted, and pools let its load
lapse. We hear our own messages too, which tells the others' silence from Redis's.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from policies.pool import Pool
from replica.store import format as fmt
from replica.store.connection import TIMEOUT_SECS
from replica.store.format import FormatError, Report
from router.sync.feeds import Feeds
from router.tasks import Tasks

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

REPORT_SECS = 0.1
LAPSE_SECS = 2.0
HOLD_SECS = 60.0
"""How long the count of routers stands while Redis is away."""
_MAX_ROUTERS = 1024


class Routers:
    def __init__(
        self, feeds: Feeds, pools: Callable[[], Mapping[str, Pool]], changed: Callable[[Pool], None]
    ) -> None:
        self.id = secrets.token_hex(8)
        self._redis, self._pools, self._changed = feeds.redis, pools, changed
        self._others: dict[str, float] = {}
        self._echo_at = self._listening_since = 0.0
        self._warned = False
        self._tasks = Tasks()

    @property
    def count(self) -> int:
        """Live routers, this one included."""
        return 1 + len(self._others) if time.monotonic() - self._echo_at < HOLD_SECS else 1

    @property
    def is_first(self) -> bool:
        """True on one of the live routers, for work that needs doing once."""
        return self.count == 1 or self.id < min(self._others)

    async def start(self) -> None:
        if self._redis:
            self._tasks.start(self._speak(self._redis))
            self._tasks.start(self._listen(self._redis))

    async def close(self) -> None:
        """Call before `Feeds.close`."""
        await self._tasks.close()
        if self._redis and time.monotonic() - self._echo_at < LAPSE_SECS:
            with suppress(Exception):
                async with asyncio.timeout(0.5):
                    await self._send(self._redis, Report(self.id, {}, leaving=True))

    async def _send(self, redis: Redis, report: Report) -> None:
        await redis.publish(_channel(redis), fmt.encode(report))

    async def _speak(self, redis: Redis) -> NoReturn:
        while True:
            try:
                now = time.monotonic()
                reports = {model: pool.report(now) for model, pool in self._pools().items()}
                await self._send(redis, Report(self.id, reports))
            except Exception as error:
                self._failed(error)
            await asyncio.sleep(REPORT_SECS)

    async def _listen(self, redis: Redis) -> NoReturn:
        while True:
            try:
                async with redis.pubsub() as channel:
                    await channel.subscribe(_channel(redis))
                    self._listening_since = time.monotonic()
                    while time.monotonic() - max(self._echo_at, self._listening_since) < TIMEOUT_SECS:
                        message = await channel.get_message(ignore_subscribe_messages=True, timeout=1.0)
                        if message:
                            self._hear(message["data"])
            except Exception as error:
                self._failed(error)
            await asyncio.sleep(REPORT_SECS)

    def _hear(self, data: bytes) -> None:
        now = time.monotonic()
        try:
            report = fmt.decode(data, Report)
        except FormatError as error:
            self._failed(error)
            return
        if report.router == self.id:
            self._echo(now)
        elif report.leaving:
            self._others.pop(report.router, None)
        elif report.router in self._others or len(self._others) < _MAX_ROUTERS:
            self._others[report.router] = now
            pools = self._pools()
            for model in report.pools.keys() & pools.keys():
                try:
                    pools[model].hear(report.router, report.pools[model], now)
                    self._changed(pools[model])
                except Exception as error:
                    self._failed(error)

    def _echo(self, now: float) -> None:
        if now - self._echo_at > LAPSE_SECS / 2:
            self._listening_since = now
        self._echo_at = now
        # After an outage the others get time to come back, too.
        if now - self._listening_since > LAPSE_SECS:
            self._others = {router: at for router, at in self._others.items() if now - at < LAPSE_SECS}

    def _failed(self, error: Exception) -> None:
        from redis import ConnectionError as RedisConnectionError
        from redis import TimeoutError as RedisTimeoutError

        # The follower reports outages.
        if not self._warned and not isinstance(error, RedisConnectionError | RedisTimeoutError):
            self._warned = True
            reason = f"{type(error).__name__}: {error}"
            log.warning("cannot exchange a report with the other routers", extra={"reason": reason})


def _channel(redis: Redis) -> str:
    """Channels ignore the database number, which is what keeps two fleets on one Redis apart."""
    return f"kvroute:routers:{redis.connection_pool.connection_kwargs.get('db') or 0}"
