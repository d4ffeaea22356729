"""A routing target: one engine (a server's data-parallel rank) for one boot."""

from dataclasses import dataclass, field
from typing import NamedTuple

from policies.index.view import CacheView
from policies.jobs import Booking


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

    @property
    def name(self) -> str:
        return self.url if self.rank is None else f"{self.url}@{self.rank}"
