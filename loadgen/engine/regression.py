"""Finds the step-time coefficients that best explain some measurements."""

from array import array
from collections.abc import Sequence as Row
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from loadgen.engine.cache import Cache
from loadgen.engine.profile import Profile, Timing
from loadgen.engine.sequence import Sequence

_Floats = NDArray[np.float64]
_PREFILL_TERMS = ("token", "pair", "intake", "intake_token", "floor")
_FLOORS_TRIED = (0, 0.5, 1, 1.5)
"""Where searches start, as multiples of the quickest prompt's time."""
_NUDGE = 1e-10
# Relative errors above this count by their size, not its square, so one stalled request does not decide.
_NOISE = 0.05
_LEAST_STEP = 1e-6


class Prefill(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    ttft_s: float


class Decode(NamedTuple):
    batch: int
    context_tokens: int
    step_s: float


class Fit(NamedTuple):
    timing: Timing
    prefill_error: float
    decode_error: float
    """Mean relative errors."""


def fit_timing(shape: Profile, prefills: Row[Prefill], decodes: Row[Decode]) -> Fit:
    """`shape` says how prompts are cut into steps. Of its timing, only the fetch times are kept."""
    terms = np.array([(1, d.batch, d.batch * d.context_tokens) for d in decodes], dtype=float)
    measured = np.array([d.step_s for d in decodes])
    step, sequence, context = coefficients = _solve(terms, np.zeros(len(measured)), measured)
    decode_error = float(np.abs(terms @ coefficients / measured - 1).mean())
    timing = shape.timing.model_copy(
        update={"step": max(float(step), _LEAST_STEP), "sequence": float(sequence), "context": float(context)}
    )
    cuts = [_cuts(shape, prefill) for prefill in prefills]
    ttfts = np.array([prefill.ttft_s for prefill in prefills])
    token = min(p.ttft_s / (p.prompt_tokens - p.cached_tokens) for p in prefills)
    fits = [
        _fit_prefill(timing, np.array([token, 0, 0, 0, share * ttfts.min()]), cuts, ttfts)
        for share in _FLOORS_TRIED
    ]
    return Fit(*min(fits, key=lambda fit: fit[1]), decode_error)


def _cuts(shape: Profile, prefill: Prefill) -> list[int]:
    """The tokens done before each step, and after the last."""
    cache, sequence = Cache(shape, None), Sequence(array("Q"), prefill.prompt_tokens, 1)
    cuts = [prefill.cached_tokens]
    while cuts[-1] < prefill.prompt_tokens:
        cuts.append(cache.chunk_end(sequence, cuts[-1], 0, shape.token_budget))
    return cuts


def _idle_ttft(timing: Timing, cuts: list[int]) -> float:
    """What `Engine` gives for one prompt alone, without the cost of its cache."""
    planned = now = launched = 0.0
    for done, end in pairwise(cuts):
        launched = max(planned, launched) + timing.floor
        planned, now = now, max(now + timing.step + timing.chunk(done, end - done), launched)
    return timing.intake + timing.intake_token * cuts[-1] + now


def _fit_prefill(
    known: Timing, values: _Floats, cuts: list[list[int]], measured: _Floats
) -> tuple[Timing, float]:
    """TTFT is linear in the terms while the same steps stay at the floor, so solve it a few times over."""

    def timing(values: _Floats) -> Timing:
        return known.model_copy(update=dict(zip(_PREFILL_TERMS, values.tolist(), strict=True)))

    def predict(values: _Floats) -> _Floats:
        trial = timing(values)
        return np.array([_idle_ttft(trial, prompt) for prompt in cuts])

    tried = []
    for _ in range(6):
        now = predict(values)
        terms = np.column_stack(
            [(predict(values + nudge) - now) / _NUDGE for nudge in np.eye(len(values)) * _NUDGE]
        )
        values = _solve(terms, now - terms @ values, measured)
        tried.append((timing(values), float(np.abs(predict(values) / measured - 1).mean())))
    return min(tried, key=lambda fit: fit[1])


def _solve(terms: _Floats, fixed: _Floats, measured: _Floats) -> _Floats:
    """Coefficients, none negative, that bring `terms @ coefficients + fixed` relatively near `measured`."""
    scale = np.maximum(terms.max(axis=0), 1)
    terms, wanted = terms / scale / measured[:, None], 1 - fixed / measured
    weights = np.ones(len(measured))
    for _ in range(5):
        best = _non_negative(terms * weights[:, None], wanted * weights)
        weights = np.maximum(np.abs(terms @ best - wanted), _NOISE) ** -0.5
    return np.asarray(best / scale)


def _non_negative(terms: _Floats, wanted: _Floats) -> _Floats:
    """Least squares. There are so few terms that every subset of them can be tried."""
    count = terms.shape[1]
    candidates = [np.zeros(count)]
    for size in range(count, 0, -1):
        for used in map(list, combinations(range(count), size)):
            solution = np.zeros(count)
            solution[used] = np.linalg.lstsq(terms[:, used], wanted, rcond=None)[0]
            if solution.min() >= 0:
                if size == count:
                    return solution
                candidates.append(solution)
    return min(candidates, key=lambda solution: float(np.square(terms @ solution - wanted).sum()))
