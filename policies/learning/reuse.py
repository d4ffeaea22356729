"""Which requests continue an earlier one, and how soon conversations come back."""

from bisect import bisect
from collections import OrderedDict
from itertools import accumulate

from policies.index.turns import TurnEnds
from policies.keys import Keys

MAX_TURNS = 32_768
HORIZON_SECS = 1800.0
LOOSE_TOKENS = 16, 96
"""So many of a prompt's last tokens may be different in its next turn: often, and at times."""
MEMORY = 1000
AGES = [2 ** (n / 2) for n in range(22)]
SOON_SECS = 120.0


class Reuse:
    def __init__(self) -> None:
        self.conversational = 0.0
        """The share of recent requests that continued one which had ended within `SOON_SECS`."""
        self.length = 0.0
        """Of their prompts, on average."""
        self._ends = TurnEnds()
        self._turns: OrderedDict[int, float] = OrderedDict()
        """When each turn that nothing has continued yet ended, by its tail; oldest first."""
        self._gaps = [0.0] * (len(AGES) + 1)
        self._requests = 0.0
        self._chances = [0.0] * (len(AGES) + 1)

    def earlier_turn(self, keys: Keys) -> int | None:
        """The tail of the turn that a prompt continues."""
        return self._ends.find(keys, self._turns)

    def identify(
        self, keys: Keys, length: int, shared: int, block_size: int
    ) -> tuple[int | None, int | None]:
        """`earlier_turn`, and the prompt's own tail: a key that only its next turn should contain."""
        earlier = self._ends.find(keys, self._turns)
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
        if not self._ends.add(tail, keys):
            return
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
