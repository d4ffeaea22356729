"""Reaches Redis or Valkey. The client library is imported only once a URL is given."""

import logging
import time
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

if TYPE_CHECKING:
    from redis.asyncio import Redis

log = logging.getLogger(__name__)

TIMEOUT_SECS = 2.0
_MAX_CONNECTIONS = 1024
"""A publisher may use one for each rank. redis-py fails a command past its own limit, which is 100."""


def connect(url: str, password: str | None = None) -> Redis:
    """Opens nothing yet. It never retries, since each user has its own way back after a failure."""
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    client: Redis = Redis.from_url(
        url,
        # A Kubernetes secret made from a file often ends in a newline.
        password=password.rstrip("\r\n") if password else None,
        protocol=2,
        max_connections=_MAX_CONNECTIONS,
        socket_timeout=TIMEOUT_SECS,
        socket_connect_timeout=TIMEOUT_SECS,
        retry=Retry(NoBackoff(), 0),
    )
    return client


def redis_url(text: str) -> str:
    """No error repeats the URL, which may hold a password."""
    text = text.strip()
    if not text.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("write it like redis://host:6379/0, or rediss://host:6379/0 for TLS")
    try:
        parts = urlsplit(text)
        if parts.scheme != "unix" and (
            not parts.hostname or "@" in parts.path + parts.query + parts.fragment
        ):
            raise ValueError
        client = connect(text)
    except ValueError:
        raise ValueError(
            "this is not a valid Redis URL; percent-encode any /, ? or # in a password"
        ) from None
    options = client.connection_pool.connection_kwargs  # those in a URL outrank ours
    if str(options["protocol"]) != "2" or options.get("decode_responses"):
        raise ValueError("leave out protocol and decode_responses, which change the shape of Redis's replies")
    try:
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except Exception:
        raise ValueError("an option after the ? is wrong; those for TLS need rediss://") from None
    return text


RedisUrl = Annotated[str, AfterValidator(redis_url)]


class Outage:
    """Logs the start and end of an outage once each, and at most every 10 s."""

    def __init__(self, **details: object) -> None:
        self.up = False
        self._details = details
        self._reported = False
        self._quiet_until = 0.0

    def failed(self, error: Exception) -> None:
        if not self._reported and time.monotonic() >= self._quiet_until:
            self._reported, self._quiet_until = True, time.monotonic() + 10
            reason = f"{type(error).__name__}: {error}"
            log.warning("cannot use Redis; trying again", extra={"reason": reason, **self._details})
        self.up = False

    def worked(self) -> None:
        if self._reported:
            log.info("Redis is back", extra=self._details)
        self.up, self._reported = True, False
