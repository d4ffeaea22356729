"""Checks Redis, and that each replica has a publisher in it."""

from typing import TYPE_CHECKING, cast

from replica.store.format import names
from router.doctor.findings import Finding, fault, ok, skipped
from router.fleet.engine import Engine
from router.fleet.membership import Fleet

if TYPE_CHECKING:
    from redis.asyncio import Redis

MOST_SCANS = 20
MOST_NAMED = 4


async def redis(fleet: Fleet, engines: list[Engine]) -> list[Finding]:
    if (client := fleet.feeds.redis) is None:
        return [skipped("Not used.")]
    from redis import AuthenticationError, RedisError

    try:
        await client.ping()
        leases = {engine: names(engine.url, engine.rank).lease for engine in engines}
        held = await client.mget(list(leases.values())) if leases else []
        strangers = [] if all(held) else await _strangers(client, fleet)
    except AuthenticationError:
        return [fault("Redis refuses the password.", "Set KVROUTE_REDIS_PASSWORD, or put it in the URL.")]
    except (RedisError, OSError) as error:
        return [
            fault(f"Cannot use Redis: {error}", "Check --redis-url, and that Redis runs and is reachable.")
        ]
    findings = [
        _publisher(engine, fleet, lease is not None, strangers)
        for engine, lease in zip(engines, held, strict=True)
    ]
    return findings or [ok("Redis answers.")]


def _publisher(engine: Engine, fleet: Fleet, has_lease: bool, strangers: list[str]) -> Finding:
    if fleet.feeds.status(engine).kind == "redis":
        return ok("Redis answers, and a publisher keeps the index there.", engine.name)
    if has_lease:
        return fault(
            "It has a publisher whose index the router cannot read.",
            "Run the same release of kvroute in publishers and routers.",
            engine.name,
        )
    if strangers:
        return fault(
            f"No publisher has this URL in Redis. Some have URLs of no replica: {', '.join(strangers)}.",
            "Set each publisher's --advertise-url to the URL by which the router knows its replica.",
            engine.name,
        )
    return fault(
        "It has no publisher in Redis.",
        "Run `kvroute-replica publish` beside it, with the router's --redis-url and database number.",
        engine.name,
    )


async def _strangers(client: Redis, fleet: Fleet) -> list[str]:
    """URLs that publishers advertise and the router does not know."""
    start, _, end = names("*", 0).lease.partition("*@0")
    cursor, urls = 0, set()
    for _ in range(MOST_SCANS):
        cursor, keys = await client.scan(cursor, match=f"{start}*{end}", count=1000)
        for key in cast(list[bytes], keys):
            urls.add(key.decode(errors="replace").removeprefix(start).rpartition("@")[0])
        if not cursor:
            break
    return sorted(urls - fleet.replicas.keys())[:MOST_NAMED]
