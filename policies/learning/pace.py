"""How much slower or faster one target is than its pool."""

from math import exp, log

RATE = 0.15
CLEARLY_OFF = log(1.4)
BACK_IN_LINE = log(1.2)
FARTHEST_STEP = log(2)
"""A hit that turned out a miss takes many times longer than expected, and must count for little."""
FORGET_SECS = 120.0


class Pace:
    __slots__ = ("_log", "factor")

    def __init__(self) -> None:
        self.factor = 1.0
        """Multiplies the pool's times: exactly 1 unless the target is clearly off."""
        self._log = 0.0

    def learn(self, ratio: float) -> None:
        """Take a measured time divided by what the pool's model gives."""
        self._set(self._log + RATE * max(-FARTHEST_STEP, min(FARTHEST_STEP, log(ratio) - self._log)))

    def fade(self, seconds: float) -> None:
        """A target that is shunned shows no speed, so in time it gets another chance."""
        self._set(self._log * exp(-seconds / FORGET_SECS))

    def _set(self, value: float) -> None:
        self._log = value
        self.factor = exp(value) if abs(value) > (CLEARLY_OFF if self.factor == 1 else BACK_IN_LINE) else 1.0
