"""A routing target: one engine (a server's data-parallel rank) for one boot."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from policies.index.view import CacheView
from policies.jobs import Booking, Outcome
from policies.keys import Prompt


class Gauges(NamedTuple):
    """A scrape of the engine's own metrics, which also count load that did not come through us."""

    running: int
    waiting: int
    cache_usage: float


@dataclass(slots=True, eq=False)
class Target:
    url: str
    rank: int | None = None
    """Set on a data-parallel server."""
    available: bool = True
    """Healthy and not draining. After a change, the driver polls the pool."""
    max_length: int | None = None
    adapters: frozenset[str] = frozenset()
    """LoRA adapters that it can serve."""
    active_adapters: frozenset[str] = frozenset()
    """Those in its GPU's slots now."""
    cache: CacheView = field(default_factory=CacheView)
    bookings: dict[Booking, None] = field(default_factory=dict)
    """This router's requests in flight, oldest first."""
    prefill_tokens: int = 0
    """Their uncached prompt tokens that have shown no output yet."""
    gauges: Gauges = Gauges(0, 0, 0.0)
    """The latest scrape."""

    @property
    def name(self) -> str:
        return self.url if self.rank is None else f"{self.url}@{self.rank}"

    @property
    def load(self) -> int:
        """Requests in flight."""
        return len(self.bookings)

    def in_flight(self, prompt: Prompt) -> int:
        """Leading tokens that the prompt shares with a request in flight, and so needs no memory for."""
        block_size = self.cache.block_size
        keys = prompt.keys(block_size)
        best = 0
        for booking in self.bookings:
            other = booking.job.prompt.keys(block_size)
            end = min(len(keys), len(other))
            if best < end and keys[best] == other[best]:
                best = bisect_left(range(end), True, best, key=lambda i: keys[i] != other[i])
        return best * block_size

    def start(self, booking: Booking) -> None:
        self.bookings[booking] = None
        self.prefill_tokens += booking.new_tokens

    def prefilled(self, booking: Booking, now: float) -> None:
        booking.first_output = now
        self.prefill_tokens -= booking.new_tokens
        self.cache.prefilled(booking.placement, now)

    def finish(self, booking: Booking, outcome: Outcome, now: float) -> None:
        del self.bookings[booking]
        if booking.first_output is None:
            self.prefill_tokens -= booking.new_tokens
        computed = booking.first_output is not None or outcome is Outcome.SERVED
        self.cache.release(booking.placement, now, computed=computed)
