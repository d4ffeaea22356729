"""Learns the weights of `seconds = sum(weight * amount)` one noisy sample at a time.

It is a Kalman filter over the weights' logarithms. So weights stay positive, errors count as ratios, and
one sample finds an engine that is a hundred times faster or slower than the first guess. What the
samples cannot tell apart keeps the proportions of that guess.
"""

from collections.abc import Sequence
from math import exp, log, sqrt
from operator import mul

UNKNOWN_SCALE = 3.0
"""The first guess's doubt about all the `together` weights at once, as a natural logarithm."""
DRIFT = 0.01
OUTLIER_DEVIATIONS = 1.5
FARTHEST = 1e4
"""No weight moves further than this factor from its first guess."""


class Fit:
    def __init__(self, guess: Sequence[float], doubt: Sequence[float], together: int) -> None:
        """The first `together` weights are expected to scale as one."""
        self.weights = list(guess)
        self.samples = 0
        self._guess = guess
        self._doubt = doubt
        self._together = together
        size = range(len(guess))
        self._covariance = [[doubt[i] ** 2 if i == j else 0.0 for j in size] for i in size]
        self._loosen(UNKNOWN_SCALE**2)

    def predict(self, amounts: Sequence[float]) -> float:
        seconds: float = sum(map(mul, self.weights, amounts, strict=True))
        return seconds

    def learn(self, amounts: Sequence[float], seconds: float, noise: float) -> None:
        """`noise` is how far off this sample may be, as a share of it."""
        expected = self.predict(amounts)
        shares = [weight * amount / expected for weight, amount in zip(self.weights, amounts, strict=True)]
        pulls = [sum(map(mul, row, shares, strict=True)) for row in self._covariance]
        variance = sum(map(mul, pulls, shares, strict=True)) + noise * noise
        error = log(seconds / expected)
        variance *= max(1.0, abs(error) / (OUTLIER_DEVIATIONS * sqrt(variance)))
        for i, pull in enumerate(pulls):
            gain, guess = pull / variance, self._guess[i]
            self.weights[i] = min(
                max(self.weights[i] * exp(gain * error), guess / FARTHEST), guess * FARTHEST
            )
            row = self._covariance[i] = [
                c - gain * p for c, p in zip(self._covariance[i], pulls, strict=True)
            ]
            if row[i] < self._doubt[i] ** 2:
                row[i] += DRIFT**2
        self.samples += 1
        # An engine's first replies are slow while it warms up, so early samples must not settle the scale.
        self._loosen(DRIFT**2 + 1 / self.samples**3)

    def _loosen(self, variance: float) -> None:
        for row in self._covariance[: self._together]:
            for j in range(self._together):
                row[j] += variance
