"""Which requests continue an earlier one, and how soon conversations come back."""

from bisect import bisect
from collections import OrderedDict
from itertools import accumulate

from policies.index.recent import Recent
from policies.keys import Keys

MAX_TURNS = 32_768
HORIZON_SECS = 1800.0
LOOSE_TOKENS = 16, 96
"""So many of a prompt's last tokens may be different in its next turn: often, and at times."""
SPAN = 128
"""Blocks. Looking up every key of a long prompt would cost more than the rest of a decision."""
MEMORY = 1000
AGES = [2 ** (n / 2) for n in range(22)]
SOON_SECS = 120.0


class Reuse:
    def __init__(self) -> None:
        self.conversational = 0.0
        """The share of recent requests that continued one which had ended within `SOON_SECS`."""
        self.length = 0.0
        """Of their prompts, on average."""
        self._ends: Recent[int, tuple[int, ...]] = Recent(MAX_TURNS)
        """By a span's first key, the places in it where turns have had their tails, deepest first."""
        self._turns: OrderedDict[int, float] = OrderedDict()
        """When each turn that nothing has continued yet ended, by its tail; oldest first."""
        self._gaps = [0.0] * (len(AGES) + 1)
        self._requests = 0.0
        self._chances = [0.0] * (len(AGES) + 1)

    def earlier_turn(self, keys: Keys) -> int | None:
        """The tail of the turn that a prompt continues."""
        for start in range((len(keys) - 1) // SPAN * SPAN, -1, -SPAN):
            for index in self._ends.get(keys[start]) or ():
                if index < len(keys) and keys[index] in self._turns:
                    return keys[index]
        return None

    def identify(
        self, keys: Keys, length: int, shared: int, block_size: int
    ) -> tuple[int | None, int | None]:
        """`earlier_turn`, and the prompt's own tail: a key that only its next turn should contain."""
        earlier = self.earlier_turn(keys)
        # A chat that opens with a single block has no other to be known by.
        last = min(max((length - LOOSE_TOKENS[0]) // block_size, 1), len(keys))
        blocks = min(max((length - LOOSE_TOKENS[1]) // block_size, shared // block_size + 1), last)
        return earlier, keys[blocks - 1] if blocks * block_size > shared else earlier

    def arrived(self, earlier: int | None, length: int, now: float) -> None:
        ended = None if earlier is None else self._turns.pop(earlier, None)
        if ended is not None:
            self._gaps[bisect(AGES, now - ended)] += 1
            self.length += (length - self.length) / 50 if self.length else length
        self._requests += 1
        soon = ended is not None and now - ended < SOON_SECS
        self.conversational += (soon - self.conversational) / 50
        if not int(self._requests) % 16:
            self._summarize(now)

    def ended(self, tail: int, keys: Keys, now: float) -> None:
        index = len(keys) - 1
        while index >= 0 and keys[index] != tail:
            index -= 1
        if index < 0:  # another router's, whose keys were cut short
            return
        first = keys[index // SPAN * SPAN]
        ends = self._ends.get(first) or ()
        self._ends.put(first, ends if index in ends else tuple(sorted((*ends, index), reverse=True)))
        turns = self._turns
        turns[tail] = now
        turns.move_to_end(tail)
        if len(turns) > MAX_TURNS:
            turns.popitem(last=False)

    def chance(self, age: float) -> float:
        """That a conversation which has been idle for so long will come back."""
        return self._chances[bisect(AGES, age)]

    def _summarize(self, now: float) -> None:
        turns = self._turns
        while turns and now - next(iter(turns.values())) > HORIZON_SECS:
            turns.popitem(last=False)
        later = list(accumulate(reversed(self._gaps)))[::-1]
        never = self._requests - later[0] + 1
        self._chances = [count / (count + never) for count in later]
        if self._requests > MEMORY:
            self._requests /= 2
            self._gaps = [count / 2 for count in self._gaps]
