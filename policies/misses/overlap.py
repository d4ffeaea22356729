"""Where two prompts part, and how much of one comes back in the other after that.

Prompts are packed tokens, or text that passes for them. All places and lengths here are in bytes.
"""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from policies.keys import TOKEN_BYTES

LEAST_RUN = 20 * TOKEN_BYTES
"""Shorter matches are boilerplate: a template's markers, the syntax of JSON."""
LEAST_LOSS, SURE_LOSS = 48 * TOKEN_BYTES, 256 * TOKEN_BYTES
"""After a long shared start it takes the second: a closing instruction does not make two questions alike."""
CLOSING = 24 * TOKEN_BYTES
"""The most that a template adds to open the reply."""

_PROBE = 12 * TOKEN_BYTES
_NEAR = 4096
_MOST_WORK = 1 << 20  # bytes searched: about a millisecond
_MOST_SCANNED = 1 << 18
_LANDMARKS = 64
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Run(NamedTuple):
    ours: int
    theirs: int
    length: int


class Overlap(NamedTuple):
    parted: int
    runs: list[Run]
    """What both have after that, in our order."""
    nearly_same: bool

    def beyond(self, start: int) -> int:
        return sum(
            min(length, ours + length - start) for ours, _, length in self.runs if ours + length > start
        )


def common(ours: bytes, theirs: bytes, at: int = 0, their_at: int = 0, *, back: int | None = None) -> int:
    """How far they agree from those places on, or else up to `back` bytes before them."""
    most = min(len(ours) - at, len(theirs) - their_at) if back is None else back
    done, step, growth = 0, 256, 4
    while done < most:
        step = min(step, most - done)
        shift = done if back is None else -done - step
        one, other = ours[at + shift : at + shift + step], theirs[their_at + shift : their_at + shift + step]
        if one == other:
            done, step = done + step, min(step * growth, 1 << 16)
        elif step > 256:
            step, growth = step // 4, 1
        else:
            if back is not None:
                one, other = one[::-1], other[::-1]
            return done + step - ((int.from_bytes(one) ^ int.from_bytes(other)).bit_length() + 7) // 8
    return most


def compare(ours: bytes, theirs: bytes, work: int = _MOST_WORK) -> Overlap:
    """`theirs` came first. Once `work` bytes have been searched, the rest is taken to be as alike."""
    at = floor = hint = parted = common(ours, theirs)
    runs: list[Run] = []
    failures, unused = 0, len(theirs) - parted
    while at + _PROBE <= len(ours) and unused >= LEAST_RUN and work > 0:
        probe = ours[at : at + _PROBE]
        # Most edits are small, and whatever the near tries pass over is won back from a later match.
        found = theirs.find(probe, hint, hint + _NEAR if failures < 2 else None)
        if found < 0 and failures >= 2:
            found = theirs.find(probe, parted, hint + _PROBE)
        work -= 2 * _NEAR + (0 if failures < 2 else found - hint if found >= hint else len(theirs) - parted)
        if found >= 0:
            before = common(ours, theirs, at, found, back=min(at - floor, found - parted))
            length = min(before + common(ours, theirs, at, found), unused)
            if length >= LEAST_RUN:
                runs.append(Run(at - before, found - before, length))
                at = floor = at - before + length
                hint, failures, unused = found - before + length, 0, unused - length
                continue
        at += max(_PROBE, (at - floor) // 2 // TOKEN_BYTES * TOKEN_BYTES)
        failures += 1
    examined = len(ours) if work > 0 else min(at, len(ours))
    nearly_same = bool(runs) and _nearly_same(parted, runs, examined, len(theirs))
    if nearly_same and examined < len(ours):
        share = (len(theirs) - parted - unused) / (examined - parted)
        runs.append(Run(examined, hint, min(int(share * (len(ours) - examined)), unused)))
    return Overlap(parted, runs, nearly_same)


def _nearly_same(parted: int, runs: list[Run], our_end: int, their_end: int) -> bool:
    same, first, last = sum(run.length for run in runs), runs[0], runs[-1]
    if same < LEAST_LOSS:
        return False
    if last.theirs + last.length > their_end - CLOSING and our_end > last.ours + last.length + CLOSING:
        return True  # ours carries on where theirs ended
    if same < min(parted // 4, SURE_LOSS):
        return False
    edit = max(first.ours, first.theirs) - parted
    return 2 * same >= min(our_end, their_end) - parted or first.length >= max(4 * edit, LEAST_LOSS)


def landmarks(prompt: bytes, start: int, step: int, seed: int) -> list[int]:
    """Digests of a few places after `start`, picked by their content so that an edit elsewhere leaves them.

    `step` is the bytes by which content can shift. A longer stretch picks a subset of what its parts would.
    """
    start = max(start, len(prompt) - _MOST_SCANNED * step) // step * step
    size = len(prompt) - start
    if size < LEAST_LOSS:
        return []
    words = np.ndarray(((size - LEAST_RUN + 8) // step,), "<u8", prompt, start, (step,))
    mixed = (words[: -8 // step] * _MIX + words[8 // step :]) * _MIX
    spacing = max(_PROBE, size // _LANDMARKS) // step
    places = np.flatnonzero(mixed < (1 << 64) // spacing)[: 4 * _LANDMARKS] * step + start
    return [xxh3_64_intdigest(prompt[at : at + LEAST_RUN], seed) for at in places.tolist()]
