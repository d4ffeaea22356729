"""Fair shares between tenants.

When tenants together ask for more than the fleet has, those above an equal share are flooding. Their
jobs stand behind everyone else's, the least served first. Order alone would still leave the others behind
a flood's prefills and evictions, so some targets are kept for them, up to what equal shares allow.
"""

from math import ceil, exp, inf

from policies.fleet import Fleet
from policies.target import Target

MEMORY_SECS = 20.0
ONSET_SECS, MOST_IN_ONSET = 4.0, 1.0
"""A shorter memory sees a flood begin. It caps each request's seconds: a few long prompts are no flood."""
REVIEW_SECS = 0.5
FULL = 0.8
"""Engine seconds asked for, per target and second, from which shares matter."""
COMFORTABLE = 0.2
"""The same, on the targets that are kept for the tenants within their share."""
FORGOTTEN = 1e-4
MAX_TENANTS = 10_000


class Fairness:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._asked: dict[str, float] = {}
        self._onset: dict[str, float] = {}
        self._served: dict[str, float] = {}
        self._reviewed_at = -inf
        self.flooding: set[str] = set()
        self.kept: set[Target] = set()
        """Targets that flooding tenants stay off."""

    def asked(self, tenant: str, seconds: float, now: float) -> None:
        if now > self._reviewed_at + REVIEW_SECS:  # first, or this request would fade with the older ones
            self._review(now)
        asked = self._asked
        if tenant in asked or len(asked) < MAX_TENANTS:
            asked[tenant] = asked.get(tenant, 0.0) + seconds
            self._onset[tenant] = self._onset.get(tenant, 0.0) + min(seconds, MOST_IN_ONSET)

    def sent(self, tenant: str, seconds: float) -> None:
        if tenant in self._served:
            self._served[tenant] += seconds

    def served(self, tenant: str) -> float:
        return self._served.get(tenant, 0.0)

    def is_overrun(self, target: Target, tenant: str) -> bool:
        """Whether the target is left to another's flood, which will soon evict what the tenant has there."""
        return bool(self.kept) and target not in self.kept and tenant not in self.flooding

    def _review(self, now: float) -> None:
        fade = exp((self._reviewed_at - now) / MEMORY_SECS) if self._reviewed_at > -inf else 1.0
        self._reviewed_at = now
        asked = self._asked = {t: s * fade for t, s in self._asked.items() if s * fade > FORGOTTEN}
        quick_fade = fade ** (MEMORY_SECS / ONSET_SECS)
        onset = self._onset = {tenant: self._onset[tenant] * quick_fade for tenant in asked}
        targets = [target for target in self._fleet.targets if target.available]
        self.flooding = _above_share(asked, FULL * len(targets) * MEMORY_SECS)
        self.flooding |= _above_share(onset, len(targets) * ONSET_SECS)
        if len(self.flooding) == len(asked) == 1:
            self.flooding = set()
        self._served = {tenant: self.served(tenant) * fade for tenant in self.flooding}
        count = 0
        if self.flooding and (modest := len(asked) - len(self.flooding)):
            demand = sum(s for tenant, s in asked.items() if tenant not in self.flooding) / MEMORY_SECS
            count = min(ceil(demand / COMFORTABLE), len(targets) * modest // len(asked))
            count = min(count, max(len(targets) // 2, ceil(demand / FULL)), len(targets) - 1)
        self.kept = set(sorted(targets, key=lambda target: target.name)[:count])


def _above_share(asked: dict[str, float], capacity: float) -> set[str]:
    """Those who would not get all that they ask, if what the modest leave is divided equally."""
    ordered = sorted(asked, key=asked.__getitem__)
    for place, tenant in enumerate(ordered):
        if asked[tenant] > capacity / (len(ordered) - place):
            return set(ordered[place:])
        capacity -= asked[tenant]
    return set()
