"""Finds where a replica's cache events come from: its flags if it has any, else its own word."""

import logging
import ssl

from replica.events.sources import EventSource, discover, from_flags, named_source
from router.settings import Settings

log = logging.getLogger(__name__)


async def event_sources(
    url: str, ranks: int, settings: Settings, tls: ssl.SSLContext | None
) -> list[EventSource | None] | None:
    """One entry for each data-parallel rank, or None if the replica did not answer."""
    endpoints = dict(map(named_source, settings.kv_event_source)).get(url)
    if endpoints is None:
        found = await _ask(url, settings.replica_key, tls)
        return None if found is None else [found.get(rank) for rank in range(max(ranks, len(found)))]
    replays = dict(map(named_source, settings.kv_event_replay_source)).get(url, [])
    try:
        return [from_flags(url, endpoints, replays, rank) for rank in range(max(ranks, len(endpoints)))]
    except ValueError as error:
        log.error("cannot follow a replica's events", extra={"replica": url, "problem": str(error)})
        return [None] * ranks


async def _ask(url: str, key: str | None, tls: ssl.SSLContext | None) -> dict[int, EventSource] | None:
    import httpx

    headers = {"authorization": f"Bearer {key}"} if key else {}
    # A bare context for plain HTTP, since loading the system's certificates takes 20 ms each time.
    verify = tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    async with httpx.AsyncClient(headers=headers, verify=verify, trust_env=False) as client:
        try:
            return await discover(client, url)
        except (httpx.TimeoutException, httpx.ConnectError):
            return None
        except httpx.HTTPError:  # some servers hang up on a path that they do not know
            return {}
