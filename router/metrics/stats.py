"""Plain counters, kept as requests finish. Prometheus's own would cost ten microseconds a request."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING

from policies.jobs import Booking

if TYPE_CHECKING:
    from router.proxy.exchange import Exchange

LATENCY_BOUNDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1, 1.5, 2, 2.5, 3.5, 5, 7.5),
    *(10, 15, 20, 30, 45, 90, 300, 900),
)
OVERHEAD_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...] = LATENCY_BOUNDS) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class Tally:
    """What one replica has served for us."""

    requests: int = 0
    prompt_tokens: int = 0
    expected_cached_tokens: int = 0
    output_tokens: int = 0
    checked_prompt_tokens: int = 0
    """Those of requests whose reply said how many were cached."""
    cached_tokens: int = 0
    unchecked_cached_tokens: int = 0
    """The hits that we expected of the other requests."""
    sliced_tokens: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    def add(self, booking: Booking, reported_prompt_tokens: int | None) -> None:
        prompt_tokens = reported_prompt_tokens or booking.job.prompt.length + booking.job.extra_tokens
        self.requests += 1
        self.prompt_tokens += prompt_tokens
        if (expected := booking.match.cached) > prompt_tokens:
            expected = prompt_tokens
        self.expected_cached_tokens += expected
        self.output_tokens += booking.output_tokens
        if booking.cached_tokens is not None:
            self.checked_prompt_tokens += prompt_tokens
            self.cached_tokens += booking.cached_tokens
        else:
            self.unchecked_cached_tokens += expected


@dataclass(slots=True)
class ModelStats:
    requests: Counter[tuple[str, str, int]] = field(default_factory=Counter)
    """By API, tenant and status."""
    retries: int = 0
    cut: int = 0
    ttft: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    hold: Histogram = field(default_factory=Histogram)
    overhead: Histogram = field(default_factory=lambda: Histogram(OVERHEAD_BOUNDS))


class Stats:
    def __init__(self) -> None:
        self.models: defaultdict[str, ModelStats] = defaultdict(ModelStats)
        self.turned_away: Counter[int] = Counter()
        """Requests refused before their body was read, by status."""

    def count(self, exchange: Exchange) -> None:
        job, booking, began = exchange.job, exchange.booking, exchange.request.began
        stats = self.models[exchange.dispatcher.model if job else ""]
        stats.requests[exchange.api.name, exchange.tenant.name, exchange.status] += 1
        if booking is None:
            return
        stats.duration.add(monotonic() - began)
        stats.hold.add(exchange.held)
        stats.overhead.add(exchange.overhead)
        if booking.first_output is not None:
            stats.ttft.add(booking.first_output - began)
        if exchange.failures:
            stats.retries += sum(failure.booking is not booking for failure in exchange.failures)
            stats.cut += exchange.fault is not None and exchange.status == 200
