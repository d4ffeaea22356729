"""Keeps live conversations in the cache when there are more of them than it holds.

Served as they come, each cold prompt evicts a conversation that then comes back cold, and soon all are.
So a job that would evict live ones waits, up to its deadline: most stay warm, and the rest take turns.
It works only where waiting slows the demand, which is when most requests continue a recent one.
"""

from policies.fleet import Fleet
from policies.index.updates import Tier
from policies.learning.reuse import Reuse
from policies.scheduler.goals import Goals
from policies.target import Target

CONVERSATIONAL = 0.6
WORTH_PRICING = 0.4
"""Shares of requests that continue a recent one: to hold jobs, and to count evictions at all."""
HEADROOM = 0.35
"""Of the cache, kept for live conversations to grow into."""
LIVE = 1.5
"""A token counts in full as live while its chance of reuse is over two thirds of a fresh one's."""
HARMLESS = 0.6
"""Of the TTFT target."""
PATIENCE = 25.0
"""Seconds of waiting for each second of harm beyond that."""


class Protection:
    def __init__(self, fleet: Fleet, goals: Goals, reuse: Reuse) -> None:
        self._speeds, self._goals, self._reuse = fleet.speeds, goals, reuse

    @property
    def closed_loop(self) -> bool:
        """Whether clients wait for each reply before they ask again."""
        return self._reuse.conversational > CONVERSATIONAL

    @property
    def is_on(self) -> bool:
        return self._goals.pressure > 0 and self._reuse.conversational > CONVERSATIONAL

    @property
    def counts_harm(self) -> bool:
        return self._reuse.conversational >= WORTH_PRICING

    def harm(self, target: Target, tokens: int, now: float) -> float:
        """Seconds to get back the live tokens that `tokens` new ones would push off the GPU."""
        reuse, cache, speeds = self._reuse, target.cache, self._speeds
        if not cache.capacity:
            return 0.0
        needed = tokens + int(HEADROOM * cache.capacity)
        live = sum(count * reuse.chance(now - used) for count, used in cache.next_evicted(needed))
        # Where running requests fill the cache, it is they that would be evicted, as soon as they end.
        live = (live and LIVE * live / reuse.chance(0)) + max(0, cache.pinned + needed - cache.capacity)
        if not live:
            return 0.0
        live = min(live, tokens)
        if has_host_tier(target):
            return speeds.fetch(target, int(live), 0)
        return live * speeds.work(target, 1, int(reuse.length) // 2)

    def hold_secs(self, harm: float) -> float:
        """How long after its arrival a job may do this harm."""
        goals = self._goals
        return PATIENCE * goals.pressure * (harm - HARMLESS * goals.ttft)


def has_host_tier(target: Target) -> bool:
    return target.cache.blocks()[Tier.HOST] > 0
