"""Keeps the study of prompts within a share of the router's CPU time, by taking fewer conversations."""

from math import exp

MOST_BUSY = 0.1
"""Of a core. A busier router earns no more, since its sample is large enough."""
BURST_SECS = 30.0
"""What the busiest router earns in this long can be saved up."""
MEMORY_SECS = 10.0
LEAST_RATE = 1e-4
MOST_CHARGE_SECS = 0.005
"""Anything longer was the process waiting for a CPU."""
SPACE = 1 << 64


class Sampler:
    def __init__(self, share: float) -> None:
        self.rate = 1.0
        """Of conversations."""
        self.threshold = SPACE
        """Those whose 64-bit digest is below this are looked at, so a lower rate keeps a subset."""
        self.credit = self._most = share * MOST_BUSY * BURST_SECS
        """Nothing is looked at without it."""
        self.passed = 0
        """Requests passed over for want of credit since the last tick."""
        self._share = share
        self._look_secs = 0.0
        self._earned = self._wanted = 0.0
        """Lately. The second is what looking at every request would have cost."""

    def charge(self, secs: float) -> None:
        secs = min(secs, MOST_CHARGE_SECS)
        self.credit -= secs
        self._wanted += secs / self.rate
        self._look_secs += (secs - self._look_secs) / 16

    def tick(self, elapsed: float, cpu_secs: float) -> None:
        """Called about once a second, with the CPU time that the router used meanwhile."""
        income = self._share * min(cpu_secs, MOST_BUSY * elapsed)
        self.credit = min(self.credit + income, self._most)
        earned, wanted = self._earned + income, self._wanted + self.passed * self._look_secs
        # A reserve keeps the same conversations in the sample through a burst.
        allowed = max(earned + self.credit - self._most / 4, earned / 4)
        self.rate = max(allowed / wanted, LEAST_RATE) if wanted > allowed else 1.0
        self.threshold = int(self.rate * SPACE)
        fade = exp(-elapsed / MEMORY_SECS)
        self._earned, self._wanted, self.passed = earned * fade, wanted * fade, 0
