"""Finds where a replica's cache events come from: its flags if it has any, else its own word."""

import logging

from replica.events.sources import TIMEOUT_SECS, EventSource, discover_with, from_flags, named_source
from router.http.messages import bearer_line
from router.http.upstream import CutShortError, Upstream
from router.settings import Settings

log = logging.getLogger(__name__)


async def event_sources(
    url: str, ranks: int, settings: Settings, upstream: Upstream
) -> list[EventSource | None] | None:
    """One entry for each data-parallel rank, or None if the replica did not answer."""
    endpoints = dict(map(named_source, settings.kv_event_source)).get(url)
    if endpoints is None:
        found = await _ask(url, settings.replica_key, upstream)
        return None if found is None else [found.get(rank) for rank in range(max(ranks, len(found)))]
    replays = dict(map(named_source, settings.kv_event_replay_source)).get(url, [])
    try:
        return [from_flags(url, endpoints, replays, rank) for rank in range(max(ranks, len(endpoints)))]
    except ValueError as error:
        log.error("cannot follow a replica's events", extra={"replica": url, "problem": str(error)})
        return [None] * ranks


async def _ask(url: str, key: str | None, upstream: Upstream) -> dict[int, EventSource] | None:
    async def get(path: str) -> bytes:
        status, _, body = await upstream.fetch(b"GET", path.encode(), bearer_line(key), TIMEOUT_SECS)
        return body if status < 300 else b""

    try:
        return await discover_with(get, url)
    except CutShortError:  # some servers hang up on a path that they do not know
        return {}
    except OSError:
        return None
