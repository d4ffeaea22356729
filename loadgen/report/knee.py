"""The knee: the highest load at which 90% of requests are good."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from loadgen.report.summary import Summary

GOOD_SHARE = 0.9


class Knee(NamedTuple):
    load: float
    """Interpolated between the nearest loads that passed and failed; 0 if none passed."""
    goodput: float
    points: dict[float, Summary]
    """Every load that was measured, lowest first."""
    found: bool
    """False if all loads passed or all failed, so that `load` is only a bound."""


def find_knee(
    measure: Callable[[float], Summary],
    start: float,
    *,
    whole: bool = False,
    precision: float = 0.04,
    step: float = 1.5,
    most_runs: int = 16,
) -> Knee:
    points: dict[float, Summary] = {}
    for load in search(points, start, whole=whole, precision=precision, step=step, most_runs=most_runs):
        points[load] = measure(load)
    return knee_of(points)


def search(
    points: Mapping[float, Summary],
    start: float,
    *,
    whole: bool = False,
    precision: float = 0.04,
    step: float = 1.5,
    most_runs: int = 16,
    highest: float = math.inf,
) -> Iterator[float]:
    """The loads to try; the caller adds each to `points` before it asks for the next.

    It steps from `start` until the knee lies between two loads, then bisects. `whole` loads are users.
    """
    load: float = max(1, round(start)) if whole else start
    while load not in points and len(points) < most_runs:
        yield load
        low, high = _bracket(points)
        if low is not None and high is not None:
            if high <= low * (1 + precision):
                return
            load = round(math.sqrt(low * high)) if whole else math.sqrt(low * high)
        elif low is not None:
            if low >= highest:
                return
            load = math.ceil(low * step) if whole else low * step
        else:
            load = max(1, math.floor(load / step)) if whole else load / step


def knee_of(points: Mapping[float, Summary]) -> Knee:
    ordered = dict(sorted(points.items()))
    low, high = _bracket(points)
    if low is None:
        return Knee(0.0, 0.0, ordered, found=False)
    if high is None:
        return Knee(low, points[low].goodput, ordered, found=False)
    passed, failed = points[low], points[high]
    share = (passed.good_share - GOOD_SHARE) / (passed.good_share - failed.good_share)
    goodput = passed.goodput + share * (failed.goodput - passed.goodput)
    return Knee(low + share * (high - low), goodput, ordered, found=True)


def _bracket(points: Mapping[float, Summary]) -> tuple[float | None, float | None]:
    """The highest load that passed, and the next one above it."""
    low = max((load for load, summary in points.items() if summary.good_share >= GOOD_SHARE), default=None)
    return low, min((load for load in points if low is None or load > low), default=None)
