"""Simulated time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()

    def at[T](self, time: float, action: Callable[[T], None], subject: T) -> None:
        """Actions due at the same time run in the order of these calls."""
        heappush(self._due, (max(time, self.now), next(self._order), action, subject))

    def run(self) -> None:
        due = self._due
        while due:
            self.now, _, action, subject = heappop(due)
            action(subject)
