"""A set of keys that finds a prompt's longest held prefix without looking each block up.

Keys lie in an array in the order they came, so a stored prompt is a stretch of it that one comparison
checks. A hash table of positions finds where a stretch starts. Removing a key zeroes it in the array,
which both breaks the stretch and leaves the table's tombstone. It takes about a third of the memory of
a `set`, and holds no objects for the garbage collector to walk.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from policies.keys import Keys

_SPILL = 512
"""Slots past the table's end, so that probing need not wrap."""
_FEW = 12
"""Lookups worth making one by one before numpy makes the rest at once."""


def agreeing(ours: Sequence[int], at: int, theirs: Keys, start: int, most: int) -> int:
    """For how many keys, at most `most`, two chains agree. `ours[at]` equals `theirs[start]`."""
    if ours[at + most - 1] == theirs[start + most - 1]:
        return most
    low, high = 0, most - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if ours[at + middle] == theirs[start + middle]:
            low = middle
        else:
            high = middle
    return high


class KeySet:
    __slots__ = ("_keys", "_mask", "_table", "size")

    def __init__(self) -> None:
        self.size = 0
        self._keys = array("Q", [0])  # position 0 stands for an empty slot
        self._rebuild(0)

    def __contains__(self, key: int) -> bool:
        return self._position(key) > 0

    def add(self, keys: Keys) -> None:
        if 2 * (len(self._keys) + len(keys)) > self._mask:
            self._rebuild(len(keys))
        ours, table, mask = self._keys, self._table, self._mask
        before = end = len(ours)
        for key in keys:
            slot = key & mask
            while (at := table[slot]) and ours[at] != key:
                slot += 1
            if not at and key and slot < mask + _SPILL:
                table[slot] = end
                ours.append(key)
                end += 1
        self.size += end - before

    def discard(self, keys: Keys) -> None:
        ours, table, mask = self._keys, self._table, self._mask
        gone = 0
        for key in keys:
            slot = key & mask
            while (at := table[slot]) and ours[at] != key:
                slot += 1
            if at and key:
                ours[at] = 0
                gone += 1
        self.size -= gone
        if mask > 64 * (self.size + 16):
            self._rebuild(0)

    def reach(self, keys: Keys, start: int, stop: int) -> int:
        """The index of the first of `keys[start:stop]` that is missing, or `stop`."""
        ours = self._keys
        hops = _FEW
        while start < stop:
            at = self._position(keys[start])
            if not at:
                break
            count = agreeing(ours, at, keys, start, min(stop - start, len(ours) - at))
            hops -= 1
            if not hops or ours[at : at + count] != keys[start : start + count]:  # scattered, or a hole
                held = self._holds(keys, start, stop)
                return stop if held.all() else start + int(held.argmin())
            start += count
        return start

    def last(self, keys: Keys, start: int, stop: int) -> int:
        """The index after the last of `keys[start:stop]` that is held, or `start`."""
        near = start if stop - start < 8 * _FEW else stop - _FEW
        for end in range(stop, near, -1):
            if self._position(keys[end - 1]):
                return end
        if near > start and (found := np.flatnonzero(self._holds(keys, start, near))).size:
            return start + int(found[-1]) + 1
        return start

    def check_integrity(self) -> None:
        live = [(at, key) for at, key in enumerate(self._keys) if key]
        assert len(live) == self.size
        assert all(self._position(key) == at for at, key in live)

    def _position(self, key: int) -> int:
        table, ours = self._table, self._keys
        slot = key & self._mask
        while (at := table[slot]) and ours[at] != key:
            slot += 1
        return at

    def _holds(self, keys: Keys, start: int, stop: int) -> NDArray[np.bool_]:
        wanted = np.frombuffer(keys, np.uint64)[start:stop]
        ours, table = np.frombuffer(self._keys, np.uint64), np.frombuffer(self._table, np.uint32)
        slots = wanted.view(np.int64) & self._mask
        at = table.take(slots)
        held: NDArray[np.bool_] = ours.take(at) == wanted
        unsure = np.flatnonzero(~held & (at > 0))
        while unsure.size > _FEW:
            slots[unsure] += 1
            at = table.take(slots.take(unsure))
            held[unsure] = found = ours.take(at) == wanted.take(unsure)
            unsure = unsure[~found & (at > 0)]
        for index in unsure.tolist():
            held[index] = self._position(keys[start + index]) > 0
        return held

    def _rebuild(self, room: int) -> None:
        """Close the gaps, keeping the order, and size the table to be at most a third full."""
        live = np.frombuffer(self._keys, np.uint64)
        live = live[live != 0]
        self._mask = (1 << (3 * (live.size + room + 16)).bit_length()) - 1
        rank = np.arange(live.size)
        by_home = np.sort((live.view(np.int64) & self._mask) << 32 | (rank + 1))
        # In order of their home slots, each key lands at home or just after the one before it.
        slots = np.maximum.accumulate((by_home >> 32) - rank) + rank
        table = np.zeros(max(self._mask + _SPILL, int(slots.max(initial=0)) + 1) + 1, np.uint32)
        table[slots] = by_home & 0xFFFFFFFF
        self._table = array("I", table.tobytes())
        self._keys = array("Q", bytes(8) + live.tobytes())
