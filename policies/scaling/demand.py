"""How many replicas the load needs.

An engine's step has a fixed part, and a part that grows with what it runs: prompts, sequences and their
context. `work` is the second part, in seconds a second, and is the same however it is spread. With a
share `u` of its time taken by work, an engine makes a token every `step / (1 - u)`.

All that is read here includes other routers' requests, so every router comes to about the same figure.
"""

from bisect import bisect
from itertools import accumulate
from math import ceil, exp, inf
from typing import NamedTuple

from policies.index.updates import Tier
from policies.index.view import STATE_BLOCKS
from policies.pool import Pool
from policies.scaling.prefixes import Prefixes
from policies.scheduler.goals import STEPS_PER_TOKEN, TOKENS_PER_TTFT
from policies.target import Target

AVERAGE_SECS = 60.0
BUSY = 0.7
"""Of the work at which the time per token would reach its target."""
USABLE = 0.8
"""Of a cache."""
LEAST_WORK = 0.3
"""No more cache is trusted to cut the work below this share."""
PATIENT = 0.2
MOST_GROWTH = 0.5
"""Once requests wait this share of the TTFT target the fleet must grow, by half at a whole target."""
DOWN_SECS = 120.0
DOWN_MARGIN = 0.9
"""The figure falls once a smaller fleet would have had room to spare for so long."""
SETTLE_SECS = 60.0
SETTLING_GROWTH = 1.1
"""Warm-ups and misses follow a change of the fleet. They must not ask for the next one."""


class Needs(NamedTuple):
    """Replicas, by what each thing alone would ask for."""

    compute: float = 0.0
    """The work, with the recomputing that a fleet of that size could not avoid."""
    memory: float = 0.0
    """The requests that are running."""
    queue: float = 0.0


class Demand:
    def __init__(self, pool: Pool, prefixes: Prefixes) -> None:
        self._pool, self._prefixes = pool, prefixes
        self.desired: int | None = None
        """None until a replica has been available."""
        self.needs = Needs()
        self._work = self._work_before = self._running = self._wait = 0.0
        self._worked: dict[Target, float] = {}
        self._sampled_at: float | None = None
        self._watched = 0.0
        self._changed_at = -inf
        self._spare_since = inf
        self._spare_peak = 1

    def sample(self, now: float) -> None:
        """About once a second."""
        speeds, before, earlier = self._pool.speeds, self._worked, self._sampled_at
        self._worked = {target: target.worked for target in self._pool.targets if target.available}
        self._sampled_at = now
        if earlier is None or now <= earlier or not self._worked:
            return
        elapsed = now - earlier
        if before.keys() != self._worked.keys() and self._watched > DOWN_SECS:
            self._changed_at, self._work_before = now, self._work
        work = running = wait = 0.0
        for target, worked in self._worked.items():
            work += (worked - before.get(target, worked)) / elapsed
            if target.sequences and target.busy_until <= now:
                work += 1 - speeds.step * target.decode_pace.factor / speeds.step_secs(target)
            if target.sequences:
                running += max(0.0, target.cache.pinned + target.overhead)
            wait += (_held_secs(target) + max(0.0, target.busy_until - now)) / len(self._worked)
        self._watched += elapsed
        weight = (1 - exp(-elapsed / AVERAGE_SECS)) / (1 - exp(-self._watched / AVERAGE_SECS))
        self._work += (work - self._work) * weight
        if now < self._changed_at + SETTLE_SECS:
            self._work = min(self._work, self._work_before * SETTLING_GROWTH)
        self._running += (running - self._running) * weight
        self._wait += (wait - self._wait) * weight

    def decide(self, now: float) -> None:
        """Every few seconds. With no replica available there is nothing to go by, and the figure stands."""
        targets = [target for target in self._pool.targets if target.available]
        if not targets:
            return
        replicas = len({target.url for target in targets})
        if self._pool.speeds.known:
            self.needs = Needs(*(need * replicas / len(targets) for need in self._needs(targets, now)))
        need = max(self.needs)
        if self.desired is None or self._watched < AVERAGE_SECS / 2:
            self.desired = replicas
        elif not self._pool.speeds.known and any(target.sequences for target in targets):
            self._spare_since = inf
        elif need > self.desired:
            self.desired, self._spare_since = ceil(need), inf
        elif (enough := max(1, ceil(need / DOWN_MARGIN))) >= self.desired:
            self._spare_since = inf
        elif self._spare_since == inf:
            self._spare_since, self._spare_peak = now, enough
        else:
            self._spare_peak = max(self._spare_peak, enough)
            if now - self._spare_since >= DOWN_SECS:
                self.desired, self._spare_since = self._spare_peak, inf

    def _needs(self, targets: list[Target], now: float) -> Needs:
        """In targets."""
        step, tuning = self._pool.speeds.step, self._pool.tuning
        status = self._pool.status(now)
        tpot = status.get("tpot_target_secs") or tuning.tpot_target_secs or STEPS_PER_TOKEN * step
        ttft = status.get("ttft_target_secs") or tuning.ttft_target_secs or TOKENS_PER_TTFT * tpot
        busy = BUSY * max(1 - step / tpot, 0.2)
        capacity = USABLE * sum(target.cache.capacity for target in targets) / len(targets)
        late = (self._wait / ttft - PATIENT) / (1 - PATIENT)
        return Needs(
            self._compute(targets, busy, now),
            self._running / capacity if capacity else 0.0,
            len(targets) * (1 + MOST_GROWTH * min(late, 1)) if late > 0 else 0.0,
        )

    def _compute(self, targets: list[Target], busy: float, now: float) -> float:
        """A smaller fleet has more to recompute, and a larger one less."""
        room = USABLE * sum(map(_room, targets)) / len(targets)
        if not room:
            return self._work / busy
        sizes, costs = self._working_set(targets[0], now)

        def recomputing(size: float) -> float:
            return costs[-1] - costs[bisect(sizes, size * room) - 1]

        rest = max(self._work - recomputing(len(targets)), LEAST_WORK * self._work)
        # Rates fade more slowly than the work does, so they alone must not keep an idle fleet up.
        most = self._work / LEAST_WORK**2
        low, high = 0.0, most / busy
        for _ in range(20):
            size = (low + high) / 2
            low, high = (low, size) if rest + recomputing(max(size, 1)) <= size * busy else (size, high)
        return high

    def _working_set(self, target: Target, now: float) -> tuple[list[int], list[float]]:
        """Running sums, from the hottest prefix down: tokens, and the work a second that they save."""
        prefixes, work, cache = self._prefixes, self._pool.speeds.work, target.cache
        state = STATE_BLOCKS * cache.block_size if cache.hybrid else 0
        rates = sorted(
            (-prefixes.rate(p, now), p.tokens - p.common, p.common) for p in prefixes if p.tokens > p.common
        )
        return (
            list(accumulate((tokens + state for _, tokens, _ in rates), initial=0)),
            list(accumulate((-rate * work(target, *part) for rate, *part in rates), initial=0.0)),
        )


def _room(target: Target) -> int:
    """A host tier holds a copy of what the GPU has, so the larger of the two counts."""
    cache = target.cache
    return max(cache.capacity, cache.blocks()[Tier.HOST] * cache.block_size)


def _held_secs(target: Target) -> float:
    """How long its latest requests were held. Routers do not share their queues, but they do share this."""
    latest = [next(reversed(bookings)) for bookings in (target.bookings, target.mirrors) if bookings]
    return sum(booking.sent - booking.job.arrived for booking in latest) / (len(latest) or 1)
