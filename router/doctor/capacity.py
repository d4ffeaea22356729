"""Checks that only traffic can answer: whether the caches are large enough, and their tiers worth using."""

from collections.abc import Iterator

from router.doctor.findings import Finding, fault, ok, skipped
from router.fleet.membership import Fleet


def working_set(fleet: Fleet, insight: object) -> Iterator[Finding]:
    yield skipped("It takes traffic through a running router to tell.")


def tiers(fleet: Fleet) -> Iterator[Finding]:
    offloading = [e for e in fleet.engines if any(n for tier, n in e.cache.blocks().items() if tier)]
    if not offloading:
        yield skipped("No replica holds blocks in host memory or on disk.")
    for engine in offloading:
        speeds = engine.dispatcher.pool.describe(engine)
        if speeds["fetch_is_slower"]:
            yield fault(
                "Fetching from an offload tier has been slower than computing the same tokens again.",
                "Turn that tier off, or move it to faster storage.",
                engine.name,
            )
        elif engine.tally.requests:
            yield ok("No fetch from host memory or disk has been slower than recomputing.", engine.name)
        else:
            yield skipped("It takes traffic through a running router to tell.", engine.name)
