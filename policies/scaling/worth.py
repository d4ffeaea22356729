"""What each target's cache is worth: the seconds of recomputing that its loss would soon cause."""

from collections.abc import Iterator
from heapq import nlargest

from policies.pool import Pool
from policies.scaling.prefixes import Prefix, Prefixes
from policies.target import Target

APPRAISE_SECS = 30.0
LEAST_CHANCE = 0.02
WITNESSES = 3
"""A conversation lives on one target. So many others are asked how much of its opening they hold."""


def held(target: Target, prefix: Prefix) -> int:
    """How many of the prefix's tokens a request would find there."""
    return min(target.cache.match(prefix.prompt).cached, prefix.tokens)


def losses(pool: Pool, prefixes: Prefixes, now: float) -> Iterator[tuple[Target, float]]:
    """For each prefix, its best holder and what that adds over the next best. The caller may pause."""
    targets = [target for target in pool.targets if target.available]
    for prefix in list(prefixes) if targets else ():
        chance = prefixes.chance(prefix, now)
        if chance < LEAST_CHANCE:
            continue
        asked = targets
        if not prefix.heat and prefix.home in targets and len(targets) > WITNESSES + 1:
            asked = list(dict.fromkeys((prefix.home, *targets[:WITNESSES])))
        holdings = {target: held(target, prefix) for target in asked}
        best, *others = nlargest(2, holdings, key=holdings.__getitem__)
        # With no other target, a conversation's opening is still lost only once, as a shared prefix.
        left = holdings[others[0]] if others else min(prefix.common, holdings[best])
        yield best, chance * pool.speeds.work(best, holdings[best] - left, left)
