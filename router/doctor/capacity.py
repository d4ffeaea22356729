"""Checks that only traffic can answer: whether the caches are large enough, and their tiers worth using."""

from collections.abc import Iterator

from policies.index.updates import Tier
from router.doctor.findings import Finding, fault, ok, skipped
from router.fleet.membership import Fleet
from router.insight.misses import Misses

LEAST_REQUESTS = 20
FULL = 0.5


def working_set(fleet: Fleet, misses: Misses | None) -> Iterator[Finding]:
    reports = {model: misses.report(model) for model in fleet.catalog.dispatchers} if misses else {}
    judged = {m: r for m, r in reports.items() if r["requests"] * (r["sampled"] or 0) >= LEAST_REQUESTS}
    if not judged:
        yield skipped(f"It takes {LEAST_REQUESTS} requests through a running router to tell.")
    for model, report in judged.items():
        caches = [engine.cache for engine in fleet.engines if engine.dispatcher.model == model]
        # A restart or a reset loses prompts too, and leaves room to spare.
        is_full = any(
            cache.blocks()[Tier.GPU] * cache.block_size >= FULL * cache.capacity for cache in caches
        )
        evicted = next((cause for cause in report["causes"] if cause["cause"] == "evicted"), None)
        if evicted and evicted["alarm"] and is_full:
            yield fault(
                f"The working set of {model or 'the fleet'} is larger than its caches: "
                f"{evicted['share']:.0%} of prompt tokens in the last {report['window_secs']:.0f} s "
                f"had been evicted, which cost {evicted['gpu_seconds']:.1f} GPU seconds.",
                "Add a host memory tier (vLLM's --kv-offloading-size), try --kv-cache-dtype fp8, "
                "or add replicas.",
            )
        else:
            yield ok("The caches hold the prompts that come back.")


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
