"""Keeps the study of prompts within a share of the CPU, by looking at fewer conversations."""

BURST_SECS = 10.0
"""The budget of this long can be saved up."""
LEAST_RATE = 1e-4
MOST_CHARGE_SECS = 0.005
"""Anything longer was the process waiting for a CPU."""
SPACE = 1 << 64


class Sampler:
    def __init__(self, share: float) -> None:
        """`share` is of one core."""
        self.rate = 1.0
        """Of conversations."""
        self.threshold = SPACE
        """Those whose 64-bit digest is below this are looked at, so a lower rate keeps a subset."""
        self.credit = share * BURST_SECS
        """Nothing is looked at without it."""
        self.passed = 0
        """Requests passed over for want of credit since the last tick."""
        self._share = share
        self._spent = 0.0
        self._charges = 0

    def charge(self, secs: float) -> None:
        secs = min(secs, MOST_CHARGE_SECS)
        self.credit -= secs
        self._spent += secs
        self._charges += 1

    def tick(self, elapsed: float) -> None:
        """Called about once a second."""
        most, income = self._share * BURST_SECS, self._share * elapsed
        self.credit = min(self.credit + income, most)
        if self._spent:
            wanted = self._spent * (1 + self.passed * self.rate / self._charges)
            allowed = max(self.credit - most / 4, income / 4)
            # Rising slowly keeps the same conversations in the sample.
            change = min(allowed / wanted, 2 if allowed > 8 * wanted else 1.1)
        else:
            change = 1 if self.passed else 4
        self.rate = min(max(self.rate * change, LEAST_RATE), 1.0)
        self.threshold = int(self.rate * SPACE)
        self._spent, self._charges, self.passed = 0.0, 0, 0
