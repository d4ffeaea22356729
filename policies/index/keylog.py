"""A set or map of 64-bit hashes in flat arrays: a quarter of a `dict`'s memory, and no pause to rebuild it.

Keys lie in a log in the order they came. Each links to the last one before it with the same low bits,
and a table holds the newest of each such chain. Removing a key only zeroes it in the log. Room is won
back from the log's old end, a slice at a time: what still lives there is added again, and the rest cut off.

Position 0 ends a chain, and the key 0 is never held. A few keys are handled one by one, and many by numpy.
"""

from array import array
from collections.abc import Sequence
from itertools import compress, islice

import numpy as np
from numpy.typing import NDArray

from policies.keys import Keys

FEW = 12
"""Lookups that cost as much as one round of numpy calls."""
_MANY = 80
"""Keys that are worth adding or removing at once."""
_SLICE = 4096
_SLACK = 256
_QUICK = 16_384
"""Keys that can all be linked afresh in about a millisecond."""


class KeyLog:
    __slots__ = ("_heads", "_keys", "_mask", "_older", "_swept", "size", "values")

    def __init__(self) -> None:
        self._start(0)

    def position(self, key: int) -> int:
        """The key's place in `values`, until the next `add`; 0 if it is not held."""
        at = self._heads[key & self._mask]
        while at and self._keys[at] != key:
            at = self._older[at]
        return at

    def add(self, keys: Keys, values: Keys | None = None) -> list[int]:
        """A map is always given `values`. Returns the indexes of the keys that it left as they were."""
        count, end = len(keys), len(self._keys)
        if 3 * (end + count) > 2 * self._mask or end > self.size * 5 // 4 + _SLACK:
            self._make_room(count)
            end = len(self._keys)
        if count >= _MANY and _are_distinct(keys) and not np.count_nonzero(self._positions(keys)):
            self._append(keys, values)
            return []
        ours, older, heads, mask = self._keys, self._older, self._heads, self._mask
        known: list[int] = []
        start = end
        for key in keys:
            at = newest = heads[key & mask]
            while at and ours[at] != key:
                at = older[at]
            if at or not key:
                known.append(end - start + len(known))
            else:
                ours.append(key)
                older.append(newest)
                heads[key & mask] = end
                end += 1
        self.size += end - start
        if values:
            self.values += without(values, known) if known else values
        return known

    def discard(self, keys: Keys) -> Sequence[int]:
        """Returns the position that each had."""
        if len(keys) >= _MANY and _are_distinct(keys):
            found = self._positions(keys)
            _words(self._keys)[found] = 0
            self.size -= int(np.count_nonzero(found))
            return array("I", found.tobytes())
        ours, older, heads, mask = self._keys, self._older, self._heads, self._mask
        positions = []
        for key in keys:
            at = key and heads[key & mask]
            while at and ours[at] != key:
                at = older[at]
            ours[at] = 0
            positions.append(at)
        self.size -= len(positions) - positions.count(0)
        return positions

    def pop(self, keys: Keys) -> tuple[Keys, Keys]:
        """Remove keys from a map. Returns those that it held, and their values."""
        size, positions, values = self.size, self.discard(keys), self.values
        if size - self.size < len(keys):
            keys, positions = array("Q", compress(keys, positions)), list(filter(None, positions))
        if isinstance(positions, array):
            return keys, array("Q", _words(values).take(_links(positions)).tobytes())
        return keys, array("Q", [values[at] for at in positions])

    def oldest(self, count: int) -> Keys:
        """Those that have been longest where they are, which is since they came if none has been removed."""
        ours = self._keys
        while self._swept < len(ours) and not ours[self._swept]:
            self._swept += 1
        return array("Q", islice(filter(None, memoryview(ours)[self._swept :]), count))

    def items(self, start: int = 1, stop: int | None = None) -> tuple[Keys, Keys]:
        """The keys between two positions, and their values if it is a map."""
        keys = _words(self._keys)[start:stop]
        live = keys != 0
        values = _words(self.values)[start:stop]
        return array("Q", keys[live].tobytes()), array("Q", values[live[: values.size]].tobytes())

    def check_integrity(self) -> None:
        live = [(at, key) for at, key in enumerate(self._keys) if key]
        assert len(live) == self.size
        assert all(self.position(key) == at >= self._swept for at, key in live)
        assert len(self.values) in (1, len(self._keys))

    def _positions(self, keys: Keys) -> NDArray[np.uint32]:
        wanted, ours, older = _words(keys), _words(self._keys), _links(self._older)
        found = _links(self._heads).take(wanted.view(np.int64) & self._mask)
        unsure = ((ours.take(found) != wanted) & (found != 0)).nonzero()[0]
        while unsure.size > FEW:
            found[unsure] = at = older.take(found.take(unsure))
            unsure = unsure[(ours.take(at) != wanted.take(unsure)) & (at != 0)]
        for index in unsure.tolist():
            found[index] = self.position(keys[index])
        return found

    def _append(self, keys: Keys, values: Keys | None) -> None:
        """Add distinct keys that are not held."""
        start, heads = len(self._keys), _links(self._heads)
        order = (_words(keys).view(np.int64) & self._mask) << 32 | np.arange(start, start + len(keys))
        order.sort()
        slots, places = order >> 32, order.astype(np.uint32)
        links = heads.take(slots)
        np.copyto(links[1:], places[:-1], where=slots[1:] == slots[:-1])
        heads[slots] = places  # the last of equal slots stays
        self._keys += keys
        self._older.frombytes(links.tobytes())
        _links(self._older)[places] = links
        self.size += len(keys)
        if values:
            self.values += values

    def _renew(self, keys: Keys, positions: NDArray[np.uint32]) -> None:
        """Move keys of a set to the log's end, in this order, unless that would first take a sweep."""
        if len(self._keys) < 2 * self.size and _are_distinct(keys):
            _words(self._keys)[positions] = 0
            self.size -= len(keys)
            self._append(keys, None)

    def _start(self, room: int) -> None:
        self.size = 0
        self.values = array("Q", [0])
        self._keys, self._older = array("Q", [0]), array("I", [0])
        self._heads = array("I", [0]) * (1 << (2 * room + 16).bit_length())
        self._mask = len(self._heads) - 1
        self._swept = 1
        """No key lies before this position."""

    def _make_room(self, count: int) -> None:
        """May move any key."""
        if len(self._keys) > self.size * 5 // 4 + _SLACK:
            self._sweep(max(_SLICE, 4 * count))
        while 3 * (len(self._keys) + count) > 2 * self._mask:
            if self.size < _QUICK:
                keys, values = self.items()
                self._start(self.size + count)
                self._append(keys, values)
            else:  # both halves start with the whole chain, which is right, and shortens as keys turn over
                self._heads *= 2
                self._mask = len(self._heads) - 1

    def _sweep(self, count: int) -> None:
        start, stop = self._swept, min(self._swept + count, len(self._keys))
        keys, values = self.items(start, stop)
        _words(self._keys)[start:stop] = 0
        self.size -= len(keys)
        self._append(keys, values)
        self._swept = stop
        if 8 * stop > self.size:
            del self._keys[1:stop], self._older[1:stop], self.values[1:stop]
            for links in map(_links, (self._heads, self._older)):
                np.maximum(links, stop - 1, out=links)
                links -= stop - 1
            self._swept = 1


def without(keys: Keys, indexes: Sequence[int]) -> Keys:
    return array("Q", np.delete(_words(keys), indexes).tobytes())


def _are_distinct(keys: Keys) -> bool:
    """And none is 0."""
    ordered = _words(keys).copy()
    ordered.sort()
    return bool(ordered[0]) and not np.count_nonzero(ordered[1:] == ordered[:-1])


def _words(words: Keys) -> NDArray[np.uint64]:
    """The same memory. An array cannot grow while such a view lives."""
    return np.frombuffer(words, np.uint64)


def _links(links: array[int]) -> NDArray[np.uint32]:
    return np.frombuffer(links, np.uint32)
