"""What the page is sent: rates and shares that are ready to draw. None is a figure with nothing behind it."""

from typing import Any

from router.dashboard.history import Stretch, quantile
from router.dashboard.sampler import Work
from router.fleet.engine import Engine
from router.fleet.replica import Replica
from router.metrics.stats import LATENCY_BOUNDS


def of_stretch(stretch: Stretch) -> dict[str, float | None]:
    totals, seconds = stretch.totals, stretch.seconds
    hit = _ratio(totals.cached_tokens, totals.prompt_tokens)
    possible = _ratio(totals.possible_tokens, totals.judged_tokens)
    return {
        "hit": hit,
        # What happened was possible, whatever a sample of prompts says.
        "possible": None if hit is None or possible is None else max(hit, possible),
        "ttft_p50": _rounded(quantile(0.5, LATENCY_BOUNDS, stretch.ttft_counts)),
        "ttft_p95": _rounded(quantile(0.95, LATENCY_BOUNDS, stretch.ttft_counts)),
        "held": _ratio(totals.held_secs, seconds),
        "in_flight": _ratio(totals.in_flight_secs, seconds),
        "request_rate": _ratio(totals.requests, seconds),
        "cached_rate": _ratio(totals.cached_tokens, seconds),
        "new_rate": _ratio(totals.prompt_tokens - totals.cached_tokens, seconds),
        "decode_rate": _ratio(totals.output_tokens, seconds),
    }


def of_engine(engine: Engine, lately: Work, now: float) -> dict[str, Any]:
    cache = engine.cache
    return {
        "name": engine.name,
        "model": engine.dispatcher.model,
        "available": engine.available,
        "trouble": engine.trouble(now),
        "load": engine.load,
        "backlog_tokens": engine.prefill_tokens,
        "request_rate": _ratio(lately.requests, lately.at),
        "hit": _ratio(lately.cached_tokens, lately.prompt_tokens),
        "capacity_tokens": cache.capacity,
        "in_use": engine.gauges.cache_usage,
        "tiers": {tier.name.lower(): blocks * cache.block_size for tier, blocks in cache.blocks().items()},
        "exact": cache.exact,
        "doubt": cache.trust.cause and cache.trust.cause.explanation,
    }


def of_absent(replica: Replica) -> dict[str, Any]:
    """One that has not told us of its engines."""
    return {"name": replica.url, "available": False, "trouble": replica.health.reason or "starting"}


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole > 0 else None


def _rounded(number: float | None) -> float | None:
    return number and round(number, 4)
