"""The smallest fleet that serves a load well."""

import math
from collections.abc import Callable
from typing import NamedTuple

from loadgen.report.knee import GOOD_SHARE
from loadgen.report.summary import Summary

_IDLE_HELP = 0.005


class Size(NamedTuple):
    replicas: int
    summary: Summary
    enough: bool
    """False if no fleet was; then the rest is about the largest that was tried."""


def smallest_fleet(measure: Callable[[int], Summary], start: int, most: int) -> Size:
    """Doubles or halves from `start`, then bisects. The answer passed, and one replica fewer failed."""
    failed, replicas = 0, min(start, most)
    best: Size | None = None
    previous: Summary | None = None
    while True:
        summary = measure(replicas)
        if summary.good_share >= GOOD_SHARE:
            best = Size(replicas, summary, enough=True)
        else:
            failed = replicas
        if best is not None:
            if best.replicas == failed + 1:
                return best
            replicas = math.ceil((failed + best.replicas) / 2)
        elif replicas == most or (previous is not None and _no_better(summary, previous)):
            return Size(replicas, summary, enough=False)
        else:
            replicas, previous = min(2 * replicas, most), summary


def _no_better(doubled: Summary, before: Summary) -> bool:
    """Twice the fleet changed nothing, so the requests miss their targets even on idle replicas."""
    now, then = doubled.e2e_s.mean, before.e2e_s.mean
    if now is None or then is None:
        return now is then and not doubled.refused
    return now > 0.97 * then and doubled.good_share < before.good_share + _IDLE_HELP and not doubled.refused
