"""A set of keys that finds a prompt's longest held prefix without looking each block up.

Keys lie in the order they came, so a stored prompt is a stretch of the log that one comparison checks.
One lookup finds where a stretch starts, and a removal breaks it. A prefix that was found whole, such as a
system prompt, is not checked again until a key near one of its own goes or moves.
"""

from collections.abc import Sequence

from policies.index.keylog import FEW, KeyLog
from policies.keys import Keys

_LONG = 256
"""A stretch that is always worth its lookup."""
_SINGLES = 64
"""Lone keys that are looked up one by one, unless many more keys are likely to follow."""
_SCATTERED = 1024
"""Keys in short stretches, in one chain, that make it worth gathering."""
_MOST_WHOLE = 128
_PAGE_BITS = 6

_parting = 0
"""Where a prompt last left a chain. Only a guess at the next: targets tend to share the same prefixes."""


def agreeing(ours: Sequence[int], shift: int, theirs: Keys, start: int, stop: int) -> int:
    """The index, up to `stop`, at which `theirs[i]` stops being `ours[i + shift]`. It is so at `start`."""
    global _parting
    guess = _parting
    if start < guess < stop and ours[shift + guess] != theirs[guess]:
        if ours[shift + guess - 1] == theirs[guess - 1]:
            return guess
        stop = guess
    low, high = start, stop - 1
    if ours[shift + high] == theirs[high]:
        return stop
    while high - low > 1:
        middle = (low + high) >> 1
        if ours[shift + middle] == theirs[middle]:
            low = middle
        else:
            high = middle
    _parting = high
    return high


class KeySet(KeyLog):
    __slots__ = ("_pages", "whole")

    def __init__(self) -> None:
        super().__init__()
        self.whole: set[int] = set()
        """The last keys of prefixes that were found whole."""
        self._pages: set[int] = set()
        """The parts of the log in which those lie."""

    def discard(self, keys: Keys) -> Sequence[int]:
        positions = KeyLog.discard(self, keys)
        if self.whole and not self._pages.isdisjoint([at >> _PAGE_BITS for at in positions]):
            self._doubt()
        return positions

    def reach(self, keys: Keys, start: int, stop: int, guess: int = 0) -> int:
        """The index of the first of `keys[start:stop]` missing, or `stop`. A right `guess` saves time."""
        guess, from_first = guess or _parting, not start
        if start < guess <= stop and keys[guess - 1] in self.whole:
            start, from_first = guess, True
        if start < stop and (at := self.position(keys[start])):
            return self._follow(keys, start, stop, guess, at, from_first)
        return start

    def _follow(self, keys: Keys, start: int, stop: int, guess: int, at: int, from_first: bool) -> int:
        """`reach`, from a key that is held `at` that position. `from_first` if all before it are held."""
        if len(self.whole) >= _MOST_WHOLE:
            self._doubt()
            from_first = not start
        ours, loose, hops, singles = self._keys, start, 0, 0
        while at:
            shift, end = at - start, len(ours) - at + start
            if end > stop:
                end = stop
            if start + 1 == end or ours[at + 1] != keys[start + 1]:  # as the blocks of a reply lie
                end, singles = start + 1, singles + 1
                is_whole = singles <= (_SINGLES if guess < end + _LONG else FEW)
            else:
                if start < guess <= end and ours[shift + guess - 1] == keys[guess - 1]:
                    end = guess
                else:
                    end = agreeing(ours, shift, keys, start, end)
                if end - start < _LONG:
                    hops += 1
                    is_whole = hops <= FEW and ours[at : shift + end] == keys[start:end]
                else:
                    loose = loose if hops or singles else end
                    theirs = bytes(memoryview(keys)[start:end])
                    is_whole = theirs.startswith(memoryview(ours)[at : shift + end])
            if not is_whole:
                return self._reach_scattered(keys, min(loose, start), stop)
            if from_first and singles <= FEW:
                self._pages.update(range(at >> _PAGE_BITS, ((shift + end - 1) >> _PAGE_BITS) + 1))
                self.whole.add(keys[end - 1])
            start = end
            at = self.position(keys[start]) if start < stop else 0
        return start

    def last(self, keys: Keys, start: int, stop: int) -> int:
        """The index after the last of `keys[start:stop]` that is held, or `start`."""
        near = start if stop - start < 8 * FEW else stop - FEW
        for end in range(stop, near, -1):
            if self.position(keys[end - 1]):
                return end
        if near > start and (found := self._positions(keys[start:near]).nonzero()[0]).size:
            return start + int(found[-1]) + 1
        return start

    def _reach_scattered(self, keys: Keys, start: int, stop: int) -> int:
        """Replies arrive a block at a time, among other blocks. Enough are moved into one stretch."""
        positions = self._positions(keys[start:stop])
        count = len(positions) if positions.all() else int(positions.argmin())
        if count > _SCATTERED and positions[count - 1] != positions[0] + count - 1:
            self._renew(keys[start : start + count], positions[:count])
            self._doubt()
        return start + count

    def _make_room(self, count: int) -> None:
        super()._make_room(count)
        self._doubt()

    def _doubt(self) -> None:
        self.whole.clear()
        self._pages.clear()
