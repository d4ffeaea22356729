"""What one cache group holds in one tier, by engine hash."""

from array import array
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from policies.index.updates import Change, Tier
from replica.events.shapes import Hash

MAX_WAITING = 16_384


class Shelf(Struct, array_like=True):
    group: int
    tier: Tier
    held: dict[Hash, int] = {}
    """Each hash's key."""
    spare: dict[Hash, int] = {}
    """Copies beyond the first. Only the GPU has any."""
    waiting: dict[Hash, int] = {}
    """Copies of hashes that have no key yet."""
    came: dict[Hash, int] = {}
    went: dict[Hash, int] = {}
    """Since `take_changes`."""

    def store(self, blocks: Iterable[tuple[Hash, int | None]]) -> None:
        held, came, counted = self.held, self.came, not self.tier
        for engine_hash, key in blocks:
            if engine_hash in held:
                if counted:
                    self.spare[engine_hash] = self.spare.get(engine_hash, 0) + 1
            elif key:
                held[engine_hash] = came[engine_hash] = key
            else:
                self.waiting[engine_hash] = self.waiting.get(engine_hash, 0) * counted + 1

    def name(self, blocks: Iterable[tuple[Hash, int]]) -> None:
        """Give waiting hashes their keys."""
        for block in blocks:
            if copies := self.waiting.pop(block[0], 0):
                self.store([block] * copies)

    def remove(self, hashes: list[Hash]) -> None:
        spare, pop, went = self.spare, self.held.pop, self.went
        for engine_hash in hashes:
            if spare and engine_hash in spare:
                _count_down(spare, engine_hash)
            elif key := pop(engine_hash, None):
                went[engine_hash] = key
            elif engine_hash in self.waiting:
                _count_down(self.waiting, engine_hash)

    def bound(self, most: int) -> int:
        """Forget the oldest, with room to spare so that this is rare. Returns how many held blocks went."""
        if len(self.waiting) > MAX_WAITING:
            self.waiting = dict(islice(self.waiting.items(), len(self.waiting) - MAX_WAITING // 2, None))
        if len(self.held) <= most:
            return 0
        oldest = list(islice(self.held, len(self.held) - most + most // 64))
        for engine_hash in oldest:
            self.spare.pop(engine_hash, None)
        self.remove(oldest)
        return len(oldest)

    def take_changes(self) -> list[Change]:
        """What went, what came, and what of that went again."""
        came, went = self.came, self.went
        self.came, self.went = {}, {}
        again = [
            came[engine_hash] for engine_hash in came.keys() & went.keys() if engine_hash not in self.held
        ]
        steps = ((False, list(went.values())), (True, list(came.values())), (False, again))
        return [Change(self.group, self.tier, present, array("Q", keys)) for present, keys in steps if keys]


def _count_down(copies: dict[Hash, int], engine_hash: Hash) -> None:
    if copies[engine_hash] > 1:
        copies[engine_hash] -= 1
    else:
        del copies[engine_hash]
