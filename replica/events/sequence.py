"""Which of an engine's numbered batches to apply, and when to forget the earlier ones. No I/O.

An engine numbers its batches from 0 at each boot and gives no boot id. A batch holds its own time,
so a digest of it tells one boot's batch 50 from another's. The rules:

1. The next number is applied. A number seen before, with the same digest, is a duplicate.
2. A number seen before with another digest, or a live stream that goes back, is a restart.
3. A replay starts at the last batch that we applied, which proves the boot. If the engine has
   nothing from there on, it has restarted too.
4. A number that skips ahead is a gap. What replay cannot fill may have removed anything, so we forget.
5. What starts at 0, or at an empty replay buffer, is complete. Anything else is not.
6. If we forgot while replay was silent, a replay from 0 is owed for when it answers.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

_DIGESTS = 1024


class Step(Enum):
    SKIP = auto()
    APPLY = auto()
    BEGIN = auto()
    """Forget all; what follows is the whole cache."""
    JOIN = auto()
    """Forget all; what follows is only a part of it."""
    REPLAY = auto()
    """Ask for a replay from `replay_from()` first."""


class Position(NamedTuple):
    """The last batch applied."""

    number: int
    digest: int


@dataclass(slots=True)
class Counts:
    batches: int = 0
    broken: int = 0
    gaps: int = 0
    restarts: int = 0


class Sequence:
    def __init__(self, counts: Counts, position: Position | None = None) -> None:
        self.owed = False
        self._counts = counts
        self._next = position.number + 1 if position else None
        self._digests = deque([position.digest] if position else [], _DIGESTS)
        self._first = self._lost_at = 0
        self._last_live = -1
        self._replayed_to = 0
        self._replay_is_new = False

    @property
    def position(self) -> Position | None:
        return Position(self._next - 1, self._digests[-1]) if self._next else None

    def live(self, number: int, payload: bytes, *, can_replay: bool) -> Step:
        """Judge a published batch. After `REPLAY` and the replay, pass it to `live_again`."""
        digest = xxh3_64_intdigest(payload)
        went_back, self._last_live = number <= self._last_live, number
        if number == self._next:
            return self._take(number, digest, Step.APPLY)
        if self._next is not None and number < self._next:
            known = self._digest_of(number)
            if known == digest or (known is None and not went_back and number < self._replayed_to):
                return Step.SKIP
            self.restarted()
        elif self._next is not None:
            self._counts.gaps += 1
        return Step.REPLAY if can_replay and number else self._start_at(number, digest)

    def live_again(self, number: int, payload: bytes, *, answered: bool) -> Step:
        """Judge the batch that called for a replay, which has ended or was not `answered`."""
        if self._next is not None and number < self._next:
            return Step.SKIP
        digest = xxh3_64_intdigest(payload)
        if number == self._next:
            return self._take(number, digest, Step.APPLY)
        self.owed = not answered
        return self._start_at(number, digest)

    def replay_from(self) -> int:
        """Opens a replay."""
        self._replay_is_new = True
        return self._next - 1 if self._next and not self.owed else 0

    def replayed(self, number: int, payload: bytes) -> Step:
        """Judge a batch of a replay. On `REPLAY`, drop this replay and open another."""
        digest = xxh3_64_intdigest(payload)
        is_first, self._replay_is_new = self._replay_is_new, False
        self._replayed_to = number + 1
        owed, self.owed = self.owed, False
        if self._next is None or (owed and number < self._first):
            self._lost_at = 0  # a replay from 0 says nothing of a restart
            return self._start_at(number, digest)
        if number < self._next:
            if self._digest_of(number) in (digest, None):
                return Step.SKIP
            self.restarted()
            return Step.REPLAY
        if number == self._next and not (is_first and number):
            return self._take(number, digest, Step.APPLY)
        # The buffer has rolled past our last batch, so not even the boot is certain.
        self._counts.gaps += self._last_live < self._next  # or else `live` has counted it
        return self._start_at(number, digest)

    def replay_ended(self) -> Step:
        if not self._replay_is_new or self._next == 0:
            return Step.SKIP
        if self._next is not None:
            self.restarted()
            return Step.REPLAY
        self._next, self._lost_at, self.owed = 0, 0, False
        return Step.BEGIN

    def restarted(self) -> None:
        self._counts.restarts += 1
        self.lose()
        self._lost_at = 0

    def lose(self) -> None:
        """Nothing that we applied can be vouched for: the next batch starts anew."""
        self._lost_at, self._next = self._next or self._lost_at, None
        self._digests.clear()
        self._replayed_to = 0

    def reconnected(self) -> None:
        """The live stream may start at any number."""
        self._last_live = -1
        self._replayed_to = 0

    def _digest_of(self, number: int) -> int | None:
        age = (self._next or 0) - number
        return self._digests[-age] if age <= len(self._digests) else None

    def _start_at(self, number: int, digest: int) -> Step:
        self._digests.clear()
        self._counts.restarts += number < self._lost_at
        self._first, self._lost_at = number, 0
        self.owed = self.owed and number > 0
        return self._take(number, digest, Step.JOIN if number else Step.BEGIN)

    def _take(self, number: int, digest: int, step: Step) -> Step:
        self._next = number + 1
        self._digests.append(digest)
        return step
