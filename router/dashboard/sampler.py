"""Reads the counters that the router keeps anyway, so the dashboard adds nothing to a request."""

from collections import defaultdict, deque
from operator import sub
from typing import NamedTuple

from policies.misses.ledger import UNAVOIDABLE
from router.dashboard.history import Row, Totals, Vector
from router.fleet.engine import Engine
from router.insight.misses import Misses
from router.metrics.stats import ModelStats
from router.proxy.gateway import Gateway

RECENT_SAMPLES = 31
"""A replica's own figures cover a minute."""


class Work(NamedTuple):
    """What an engine has served."""

    at: float = 0
    requests: int = 0
    prompt_tokens: int = 0
    reported_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Sampler:
    def __init__(self, gateway: Gateway, misses: Misses) -> None:
        self._gateway, self._misses = gateway, misses
        self._sums: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        """By model. They outlive the engines, whose own counts end with each boot."""
        self._recent: dict[Engine, deque[Work]] = {}
        self._last = 0.0

    def sample(self, now: float) -> Row:
        gateway, before = self._gateway, self._recent
        elapsed = now - self._last if self._last else 0.0
        self._recent = {
            engine: before.get(engine) or deque([Work(self._last or now)], RECENT_SAMPLES)
            for engine in gateway.fleet.engines
        }
        for engine, works in (before | self._recent).items():  # one that has gone is read a last time
            works.append(_work(engine, now))
            sums, new = self._sums[engine.dispatcher.model], _since(works[-2], works[-1])
            sums["in_flight_secs"] += len(engine.bookings) * elapsed
            for name in ("prompt_tokens", "reported_tokens", "cached_tokens", "output_tokens"):
                sums[name] += getattr(new, name)
        for model, dispatcher in gateway.fleet.catalog.dispatchers.items():
            self._sums[model]["held_secs"] += dispatcher.pool.held * elapsed
        for model, ledger in self._misses.ledgers().items():
            judged = self._sums[model]["judged_tokens"] = ledger.tokens.total()
            self._sums[model]["possible_tokens"] = judged - ledger.tokens[UNAVOIDABLE]
        self._last = now
        models = self._sums.keys() | gateway.stats.models.keys()
        vectors: dict[str | None, Vector] = {model: self._vector(model) for model in models}
        vectors[None] = tuple(map(sum, zip(*vectors.values(), strict=True)))
        return Row(now, vectors)

    def lately(self, engine: Engine) -> Work:
        """`at` is the seconds that it covers."""
        works = self._recent.get(engine)
        return _since(works[0], works[-1]) if works else Work()

    def _vector(self, model: str) -> Vector:
        stats = self._gateway.stats.models.get(model) or ModelStats()
        statuses = [(status, count) for (_, _, status), count in stats.requests.items()]
        totals = Totals(
            requests=stats.requests.total(),
            refused=sum(count for status, count in statuses if status == 429),
            failed=stats.cut + sum(count for status, count in statuses if status >= 500),
            **self._sums[model],
        )
        return (*totals, *stats.ttft.counts)


def _work(engine: Engine, now: float) -> Work:
    tally = engine.tally
    cached = tally.cached_tokens + tally.unchecked_cached_tokens
    return Work(
        now, tally.requests, tally.prompt_tokens, tally.checked_prompt_tokens, cached, tally.output_tokens
    )


def _since(before: Work, after: Work) -> Work:
    return Work._make(map(sub, after, before, strict=True))
