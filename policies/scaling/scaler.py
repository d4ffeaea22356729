"""All that a driver (router or simulator) keeps beside a pool to scale it."""

from math import inf

from policies.jobs import Booking
from policies.pool import Pool
from policies.scaling.demand import Demand
from policies.scaling.prefixes import Prefixes
from policies.scaling.warming import Cut, Warming

TICK_SECS = 0.25
SAMPLE_SECS = 1.0
DECIDE_SECS = 15.0


class Scaler:
    def __init__(self, pool: Pool, cut: Cut | None) -> None:
        """With no `cut`, nothing is warmed, and no tokens are kept."""
        self.prefixes = Prefixes(keeps_tokens=cut is not None)
        self.demand = Demand(pool, self.prefixes)
        self.warming = Warming(pool, self.prefixes, cut) if cut else None
        self._pool = pool
        self._sample_at = self._decide_at = -inf

    def tick(self, now: float) -> list[Booking]:
        """Call every `TICK_SECS`. Returns warm-ups to send, as `Warming.poll` does."""
        self.prefixes.look(self._pool.targets, now)
        if now >= self._sample_at:
            self._sample_at = now + SAMPLE_SECS
            self.demand.sample(now)
        if now >= self._decide_at or self.demand.desired is None:
            self._decide_at = now + DECIDE_SECS
            self.demand.decide(now)
        if self.warming is None:
            return []
        self.warming.watch(now)
        return self.warming.poll(now)
