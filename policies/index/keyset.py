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
_HOPS = range(_FEW)
_NOTHING = (0, 0, 0)
_SCATTERED = 1024
"""Keys looked up one by one, in one chain, that make it worth gathering."""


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


class KeySet:
    __slots__ = ("_bytes", "_end", "_keys", "_mask", "_table", "_whole", "size")

    def __init__(self) -> None:
        self.size = 0
        self._mask = self._end = 0
        self._table = array("I")
        self._whole = _NOTHING
        """(position, length, last key) of the prefix last found whole, such as a system prompt."""
        self._bytes = bytearray()
        self._keys = memoryview(self._bytes).cast("Q")
        self._rebuild(0)

    def __contains__(self, key: int) -> bool:
        return self._position(key) > 0

    def add(self, keys: Keys) -> None:
        if self._end + len(keys) > len(self._keys):
            self._rebuild(len(keys))
        ours, table, mask = self._keys, self._table, self._mask
        end = self._end
        for key in keys:
            slot = key & mask
            while (at := table[slot]) and ours[at] != key:
                slot += 1
            if not at and key and slot < mask + _SPILL:
                table[slot] = end
                ours[end] = key
                end += 1
        self.size += end - self._end
        self._end = end

    def discard(self, keys: Keys) -> None:
        ours, table, mask = self._keys, self._table, self._mask
        gone = 0
        low, length, _ = self._whole
        high = low + length
        for key in keys:
            slot = key & mask
            while (at := table[slot]) and ours[at] != key:
                slot += 1
            if at and key:
                ours[at] = 0
                gone += 1
                if low <= at < high:
                    self._whole = _NOTHING
        self.size -= gone
        if mask > 64 * (self.size + 16):
            self._rebuild(0)

    def reach(self, keys: Keys, start: int, stop: int) -> int:
        """The index of the first of `keys[start:stop]` that is missing, or `stop`."""
        ours, table, mask = self._keys, self._table, self._mask
        first = start
        low, known, last_key = self._whole
        if start < known <= stop and keys[known - 1] == last_key:
            start = known
        else:
            known = 0
        for _ in _HOPS:
            if start >= stop:
                return start
            key = keys[start]
            slot = key & mask
            while (at := table[slot]) and ours[at] != key:
                slot += 1
            if not at:
                return start
            room = start + self._end - at
            end = agreeing(ours, at - start, keys, start, stop if stop < room else room)
            if not self._bytes.startswith(memoryview(keys)[start:end], 8 * at):
                break
            if start == known and (not known or at == low + known):
                self._whole = (at - start, end, keys[end - 1])
            start = end
        # The chain is scattered, or has a hole.
        held, _ = self._find(keys, start, stop)
        end = stop if held.all() else start + int(held.argmin())
        if end - start > _SCATTERED:
            self._gather(keys, first, end)
        return end

    def last(self, keys: Keys, start: int, stop: int) -> int:
        """The index after the last of `keys[start:stop]` that is held, or `start`."""
        near = start if stop - start < 8 * _FEW else stop - _FEW
        for end in range(stop, near, -1):
            if self._position(keys[end - 1]):
                return end
        if near > start and (found := np.flatnonzero(self._find(keys, start, near)[0])).size:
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

    def _find(self, keys: Keys, start: int, stop: int) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which of `keys[start:stop]` are held, and the slots of those that are."""
        wanted = np.frombuffer(keys, np.uint64)[start:stop]
        ours, table = np.frombuffer(self._bytes, np.uint64), np.frombuffer(self._table, np.uint32)
        slots = wanted.view(np.int64) & self._mask
        at = table.take(slots)
        held: NDArray[np.bool_] = ours.take(at) == wanted
        unsure = np.flatnonzero(~held & (at > 0))
        while unsure.size > _FEW:
            slots[unsure] += 1
            at = table.take(slots.take(unsure))
            held[unsure] = found = ours.take(at) == wanted.take(unsure)
            unsure = unsure[~found & (at > 0)]
        for index, slot in zip(unsure.tolist(), slots[unsure].tolist(), strict=True):
            while (position := self._table[slot]) and self._keys[position] != keys[start + index]:
                slot += 1
            held[index], slots[index] = position > 0, slot
        return held, slots

    def _gather(self, keys: Keys, start: int, stop: int) -> None:
        """Move a held chain into one stretch. A chat's replies arrive a block at a time, among others'."""
        end = self._end + stop - start
        if end > len(self._keys):
            return
        slots = self._find(keys, start, stop)[1]
        ours, table = np.frombuffer(self._bytes, np.uint64), np.frombuffer(self._table, np.uint32)
        ours[table[slots]] = 0
        ours[self._end : end] = keys[start:stop]
        table[slots] = np.arange(self._end, end)
        self._end, self._whole = end, _NOTHING

    def _rebuild(self, room: int) -> None:
        """Close the gaps, keeping the order, and size the table to be at most a third full."""
        live = np.frombuffer(self._bytes, np.uint64)
        live = live[live != 0]
        self._mask = (1 << (3 * (live.size + room + 16)).bit_length()) - 1
        rank = np.arange(live.size)
        by_home = np.sort((live.view(np.int64) & self._mask) << 32 | (rank + 1))
        # In order of their home slots, each key lands at home or just after the one before it.
        slots = np.maximum.accumulate((by_home >> 32) - rank) + rank
        table = np.zeros(max(self._mask + _SPILL, int(slots.max(initial=0)) + 1) + 1, np.uint32)
        table[slots] = by_home & 0xFFFFFFFF
        self._table = array("I", table.tobytes())
        # Position 0 stands for an empty slot. The array ends where the table would be half full.
        self._end, self._whole = 1 + live.size, _NOTHING
        self._bytes = bytearray(8 * (self._mask // 2))
        self._bytes[8 : 8 * self._end] = live.tobytes()
        self._keys = memoryview(self._bytes).cast("Q")
