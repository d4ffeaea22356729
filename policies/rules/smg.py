"""smg 1.13.0's `cache_aware` rule with KV events, reimplemented as a baseline.

It reads load as it is now, not as of a poll every 10 s, and no target is ever new to it.
"""

from math import ceil, sqrt

from policies.jobs import Job
from policies.rules.base import LowestCost
from policies.target import Target

MAX_WAITING = 8
MAX_CACHE_USAGE = 0.8
TOKENS_PER_REQUEST = 1024
THROUGHPUT = 2000


class Smg(LowestCost):
    """The least expected wait among the deepest matches that are not much busier than the mean."""

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        targets = [target for target in targets if not _overloaded(target)] or targets
        matches = [target.cache.match(job.prompt).cached for target in targets]
        deepest = max(matches)
        if deepest:
            mean = sum(target.load for target in targets) / len(targets)
            hot = max(1.5 * mean, mean + min(64, max(4, ceil(2 * sqrt(mean)))))
            cool = [(t, match) for t, match in zip(targets, matches, strict=True) if t.load <= hot]
            targets = [t for t, match in cool if match == deepest] or [t for t, _ in cool]
        return super().choose(job, targets, now)

    def cost(self, job: Job, target: Target) -> float:
        usage = min(target.gauges.cache_usage, 0.999)
        tokens = target.prefill_tokens + TOKENS_PER_REQUEST * target.load
        return tokens / THROUGHPUT + 0.15 * usage / (1 - usage)


def _overloaded(target: Target) -> bool:
    return target.gauges.waiting > MAX_WAITING or target.gauges.cache_usage > MAX_CACHE_USAGE
