"""Finds the turn that a prompt continues. A turn is known by its *tail*, a key near its end."""

from collections.abc import Container

from policies.index.recent import Recent
from policies.keys import Keys

SPAN = 128
"""Blocks. Looking up every key of a long prompt would cost more than the rest of a decision."""
MAX_SPANS = 32_768


class TurnEnds:
    def __init__(self) -> None:
        self._ends: Recent[int, tuple[int, ...]] = Recent(MAX_SPANS)
        """By a span's first key, the places in it where turns have had their tails, deepest first."""

    def add(self, tail: int, keys: Keys) -> bool:
        """False if the tail is not among the keys, as when another router has cut them short."""
        index = len(keys) - 1
        while index >= 0 and keys[index] != tail:
            index -= 1
        if index < 0:
            return False
        first = keys[index // SPAN * SPAN]
        ends = self._ends.get(first) or ()
        self._ends.put(first, ends if index in ends else tuple(sorted((*ends, index), reverse=True)))
        return True

    def find(self, keys: Keys, tails: Container[int]) -> int | None:
        """The deepest of `keys` that was added and is among `tails`."""
        count = len(keys)
        start = (count - 1) // SPAN * SPAN
        while start >= 0:
            for index in self._ends.get(keys[start]) or ():
                if index < count and keys[index] in tails:
                    return keys[index]
            start -= SPAN
        return None
