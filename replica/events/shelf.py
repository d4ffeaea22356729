"""What one cache group holds in one tier, by engine hash.

Stores and removals are collected, and reach the table together: many at once cost far less.
"""

from array import array
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from policies.index.keylog import KeyLog, without
from policies.index.recent import Recent
from policies.index.updates import Change, Tier
from policies.keys import Keys
from replica.events.shapes import Hash

MAX_WAITING = 16_384
MAX_TIPS = 2048
RETIRED = 4096
_WORD = (1 << 64) - 1


def fold(engine_hash: Hash) -> int:
    """As a word that a `KeyLog` can hold."""
    return (
        xxh3_64_intdigest(engine_hash) if isinstance(engine_hash, bytes) else engine_hash & _WORD
    ) or _WORD


def _fold_all(hashes: list[Hash]) -> Keys:
    try:
        if all(hashes):
            return array("Q", hashes)  # type: ignore[arg-type]
    except TypeError, OverflowError:
        pass
    return array("Q", map(fold, hashes))


class Retired:
    """The keys of the hashes that went last. An offloading stub can come after the GPU copy has gone."""

    def __init__(self) -> None:
        self._filed: Recent[int, int] = Recent(RETIRED)
        self._words, self._keys = array("Q"), array("Q")
        """Filed only when one is asked for, which with most engines is never."""

    def add(self, words: Keys, keys: Keys) -> None:
        if len(self._keys) > 2 * RETIRED:
            del self._words[:-RETIRED], self._keys[:-RETIRED]
        self._words += words
        self._keys += keys

    def key(self, word: int) -> int:
        if self._keys:
            self._filed.update(dict(zip(self._words, self._keys, strict=True)))
            del self._words[:], self._keys[:]
        return self._filed.get(word) or 0

    def dump(self) -> tuple[bytes, bytes]:
        filed = self._filed.to_dict()
        return bytes(array("Q", filed) + self._words), bytes(array("Q", filed.values()) + self._keys)


class SavedShelf(Struct, array_like=True):
    group: int
    tier: Tier
    words: bytes
    keys: bytes
    spare: dict[int, int]
    waiting: dict[Hash, int]


class Shelf:
    __slots__ = ("_changes", "_retired", "_spare", "came", "gone", "group", "held", "tier", "tips", "waiting")

    def __init__(self, group: int, tier: Tier, retired: Retired) -> None:
        self.group, self.tier, self._retired = group, tier, retired
        self.held = KeyLog()
        """Each folded hash's key."""
        self._spare: dict[int, int] = {}
        """Copies beyond the first. Only the GPU has any."""
        self.waiting: dict[Hash, int] = {}
        """Copies of hashes that have no key yet."""
        self.gone: list[Hash] = []
        self.came: dict[Hash, int] = {}
        """Not yet in `held`. They are taken to have come after all that are `gone`."""
        self.tips: dict[Hash | None, int] = {}
        """The keys of the last blocks of replies, which the next blocks will name as their parents."""
        self._changes: list[Change] = []

    def key(self, engine_hash: Hash) -> int:
        """0 if it has none."""
        return self.came.get(engine_hash) or self.held.values[self.held.position(fold(engine_hash))]

    def store(self, hashes: list[Hash], keys: Iterable[int]) -> None:
        """A hash whose key is 0 waits for one."""
        came = self.came
        for engine_hash, key in zip(hashes, keys, strict=True):
            if not key:
                self.waiting[engine_hash] = 1 if self.tier else self.waiting.get(engine_hash, 0) + 1
                continue
            if engine_hash in came:
                self.settle()
            came[engine_hash] = key

    def name(self, hashes: list[Hash], keys: Iterable[int]) -> None:
        """Give waiting hashes their keys."""
        for engine_hash, key in zip(hashes, keys, strict=True):
            if copies := self.waiting.pop(engine_hash, 0):
                self.store([engine_hash] * copies, [key] * copies)

    def remove(self, hashes: list[Hash]) -> None:
        for engine_hash in hashes:
            if engine_hash in self.came:
                self.settle()
            if not (self.waiting and _count_down(self.waiting, engine_hash)):
                self.gone.append(engine_hash)

    def settle(self) -> None:
        """Bring `held` up to date."""
        if self.gone:
            words = _fold_all(self.gone)
            self.gone.clear()
            if self._spare and not self._spare.keys().isdisjoint(words):
                words = array("Q", [word for word in words if not _count_down(self._spare, word)])
            self._drop(words)
        if self.came:
            words, keys = _fold_all(list(self.came)), array("Q", list(self.came.values()))
            self.came.clear()
            if known := self.held.add(words, keys):
                keys = without(keys, known)
                for index in () if self.tier else known:
                    self._spare[words[index]] = self._spare.get(words[index], 0) + 1
            if keys:
                self._changes.append(Change(self.group, self.tier, True, keys))

    def bound(self, most: int) -> int:
        """Forget the oldest, with room to spare so that this is rare. Returns how many held blocks went."""
        if len(self.waiting) > MAX_WAITING:
            self.waiting = dict(islice(self.waiting.items(), len(self.waiting) - MAX_WAITING // 2, None))
        if len(self.tips) > MAX_TIPS:
            self.tips.clear()
        if self.held.size <= most:
            return 0
        oldest = self.held.oldest(self.held.size - most + most // 1024)
        for word in self._spare.keys() & oldest:
            del self._spare[word]
        self._drop(oldest)
        return len(oldest)

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def save(self) -> SavedShelf:
        words, keys = self.held.items()
        return SavedShelf(self.group, self.tier, bytes(words), bytes(keys), self._spare, self.waiting)

    @classmethod
    def restore(cls, saved: SavedShelf, retired: Retired) -> Shelf:
        shelf = cls(saved.group, saved.tier, retired)
        shelf.held.add(*unpack(saved.words, saved.keys))
        shelf._spare, shelf.waiting = saved.spare, saved.waiting
        return shelf

    def _drop(self, words: Keys) -> None:
        words, keys = self.held.pop(words)
        if keys:
            self._retired.add(words, keys)
            self._changes.append(Change(self.group, self.tier, False, keys))


def unpack(words: bytes, keys: bytes) -> tuple[Keys, Keys]:
    """Saved hashes and their keys. Raises `ValueError` unless they pair up."""
    if len(words) != len(keys):
        raise ValueError("the ledger's hashes and keys differ in number")
    return array("Q", words), array("Q", keys)


def _count_down[H](copies: dict[H, int], engine_hash: H) -> bool:
    """Whether there was a copy to take."""
    count = copies.pop(engine_hash, 0)
    if count > 1:
        copies[engine_hash] = count - 1
    return count > 0
