"""The last hour, as rows of running totals. Any stretch is the difference of two rows. No clock is read."""

from collections import deque
from collections.abc import Mapping, Sequence
from operator import sub
from typing import NamedTuple

STEP_SECS = 2.0
WINDOWS = {300: 1, 3600: 15}
"""The seconds that a chart can span, and the steps between its points."""
SMOOTHING = {300: 7, 3600: 2}
"""Each point is taken over so many of them, or a few requests would make it jump."""


class Totals(NamedTuple):
    """Each only rises."""

    held_secs: float = 0
    in_flight_secs: float = 0
    """Requests in each state, times the seconds that they spent in it."""
    requests: float = 0
    refused: float = 0
    failed: float = 0
    prompt_tokens: float = 0
    reported_tokens: float = 0
    """Those whose reply said how many were cached. For the rest, the expected hit counts."""
    cached_tokens: float = 0
    output_tokens: float = 0
    judged_tokens: float = 0
    possible_tokens: float = 0
    """Prompt tokens that were held against one unlimited cache, and those that it would have had."""


type Vector = tuple[float, ...]
"""`Totals`, and then the counts of the TTFT histogram."""


class Row(NamedTuple):
    at: float
    by_model: Mapping[str | None, Vector]
    """The whole fleet is under None."""


class Stretch(NamedTuple):
    end: float
    seconds: float
    totals: Totals
    ttft_counts: Sequence[float]


class History:
    def __init__(self) -> None:
        self._steps = 0
        self._rows = {
            window: deque[Row](maxlen=round(window / STEP_SECS / stride) + SMOOTHING[window] + 1)
            for window, stride in WINDOWS.items()
        }

    def add(self, row: Row) -> None:
        for window, stride in WINDOWS.items():
            rows = self._rows[window]
            # The newest row is always there. It stays only if it falls on the stride.
            if (self._steps - 1) % stride and rows:
                rows.pop()
            rows.append(row)
        self._steps += 1

    def whole(self, window: int, model: str | None) -> Stretch | None:
        rows = self._rows[window]
        first = next((row for row in rows if rows[-1].at - row.at <= window), None)
        return None if first is None or first is rows[-1] else _between(first, rows[-1], model)

    def points(self, window: int, model: str | None) -> list[Stretch]:
        rows, span = list(self._rows[window]), SMOOTHING[window]
        return [
            _between(rows[max(0, n - span)], row, model)
            for n, row in enumerate(rows)
            if n and rows[-1].at - row.at <= window
        ]


def _between(first: Row, last: Row, model: str | None) -> Stretch:
    after, before = last.by_model.get(model, ()), first.by_model.get(model)
    change = tuple(map(sub, after, before, strict=True)) if before else after
    width = len(Totals._fields)
    return Stretch(last.at, last.at - first.at, Totals(*change[:width]), change[width:])


def quantile(share: float, bounds: Sequence[float], counts: Sequence[float]) -> float | None:
    """Interpolated within its bucket, as Prometheus does."""
    rank = share * sum(counts)
    if not rank:
        return None
    for lower, upper, count in zip((0.0, *bounds), bounds, counts, strict=False):
        if count >= rank:
            return lower + (upper - lower) * rank / count
        rank -= count
    return bounds[-1]
