"""A set of keys that finds a prompt's longest held prefix without looking each block up.

Keys lie in the order they came, so a stored prompt is a stretch of the log that one comparison checks.
One lookup finds where a stretch starts, and a removal breaks it.
"""

from collections.abc import Sequence

from policies.index.keylog import FEW, KeyLog
from policies.keys import Keys

_LONG = 256
"""A stretch that is always worth its lookup."""
_SCATTERED = 1024
"""Keys in short stretches, in one chain, that make it worth gathering."""
_NOTHING = (0, 0, 0)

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
    __slots__ = ("_whole",)

    def __init__(self) -> None:
        super().__init__()
        self._whole = _NOTHING
        """(position, length, last key) of the prefix last found whole, such as a system prompt."""

    def discard(self, keys: Keys) -> list[int]:
        positions = KeyLog.discard(self, keys)
        low, length, _ = self._whole
        if length:
            high = low + length
            for at in positions:
                if low <= at < high:
                    self._whole = _NOTHING
        return positions

    def reach(self, keys: Keys, start: int, stop: int, guess: int = 0) -> int:
        """The index of the first of `keys[start:stop]` missing, or `stop`. A right `guess` saves time."""
        low, known, last_key = self._whole
        if start < known <= stop and keys[known - 1] == last_key:
            start = known
        else:
            known = 0
        ours, loose, hops = self._keys, start, 0
        while start < stop:
            key = keys[start]
            at = self._heads[key & self._mask]
            while at and ours[at] != key:
                at = self._older[at]
            if not at:
                break
            shift = at - start
            end = len(ours) - shift
            if end > stop:
                end = stop
            if start < guess <= end and ours[shift + guess - 1] == keys[guess - 1]:
                end = guess
            elif start + 1 < end and ours[at + 1] != keys[start + 1]:
                end = start + 1
            else:
                end = agreeing(ours, shift, keys, start, end)
            if end - start < _LONG:
                hops += 1
                is_whole = hops <= FEW and ours[at : shift + end] == keys[start:end]
            else:
                loose = loose if hops else end
                is_whole = bytes(memoryview(keys)[start:end]).startswith(memoryview(ours)[at : shift + end])
            if not is_whole:
                return self._reach_scattered(keys, min(loose, start), stop)
            if start == known and (not known or shift == low):
                self._whole = (shift, end, keys[end - 1])
            start = end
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
            if positions[:count].min() < sum(self._whole[:2]):
                self._whole = _NOTHING
        return start + count

    def _make_room(self, count: int) -> None:
        super()._make_room(count)
        self._whole = _NOTHING
