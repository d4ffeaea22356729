"""One engine's cache as its events tell it: the only place that knows engine hashes and counts copies.

- A hash gets its key from an attention event that lists its tokens and whose parent has a key.
- Other events (window and state groups, offloading stubs) only name hashes. These take the key that the
  hash has, or wait for it: the attention event may come later.
- The GPU can hold a hash several times, and the key goes with the last copy. Other tiers hold it once.
- Entries smaller than a block (`--prefix-match-unit`) do not say where in a prompt they are, and are skipped.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import msgspec

from policies.index.recent import Recent
from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.keys import KEY_VERSION
from replica.events.naming import BadEventError, keys_of, names_every_block, read_tokens
from replica.events.shapes import BrokenBatchError, Hash, Removed, Stored, decode

__all__ = ["BrokenBatchError", "Counters", "Ledger"]

DUMP_VERSION = 1
MAX_BLOCKS = 4_000_000
"""For each group and tier. Past it the oldest go: a disk tier never announces removals."""
MAX_WAITING = 16_384
SNAPSHOT_KEYS = 4096

_TIERS = {
    None: Tier.GPU,
    "GPU": Tier.GPU,
    "CPU": Tier.HOST,
    "CPU_PINNED": Tier.HOST,
    "STORAGE": Tier.DISK,
    "DISK": Tier.DISK,
}
_TIERS |= {medium.lower(): tier for medium, tier in _TIERS.items() if medium}


@dataclass(slots=True)
class Counters:
    batches: int = 0
    broken_batches: int = 0
    broken_events: int = 0
    ignored_events: int = 0
    """Of a type or medium that we do not know, or for part of a block."""
    stored: int = 0
    removed: int = 0
    clears: int = 0
    orphans: int = 0
    """Blocks whose parent was never announced to us."""
    overflow: int = 0
    """Blocks forgotten to stay within bounds."""


class _Shelf(msgspec.Struct, array_like=True):
    """What one group holds in one tier."""

    group: int
    tier: Tier
    held: dict[Hash, int] = {}
    spare: dict[Hash, int] = {}
    """Copies beyond the first."""
    waiting: dict[Hash, int] = {}
    """Copies of hashes that have no key yet."""


class _Dump(msgspec.Struct):
    version: tuple[int, int]
    complete: bool
    block_size: int
    lookahead: int
    pinned_host: bool
    groups: dict[int, Group]
    shelves: list[_Shelf]
    retired: dict[Hash, int]


class Ledger:
    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self.counters = Counters()
        self.complete = False
        """Whether it has seen every event since the cache was last empty."""
        self._max_blocks = max_blocks
        self._block_size = self._lookahead = 0
        self._groups: dict[int, Group] = {}
        self._pinned_host = False
        self._shelves: dict[tuple[int, Tier], _Shelf] = {}
        # An offloading stub can come after the GPU copy, and with it the key, has gone.
        self._retired: Recent[Hash, int] = Recent(4096)
        self._update = Update()
        self._open: dict[tuple[int, Tier], Change] = {}

    @property
    def layout(self) -> Layout | None:
        return Layout(self._block_size, dict(self._groups), self._lookahead) if self._block_size else None

    @property
    def blocks(self) -> int:
        return sum(len(shelf.held) for shelf in self._shelves.values())

    def apply(self, payload: bytes) -> Update:
        """Take one batch. Raises `BrokenBatchError`, with nothing changed, if it is not one."""
        counters = self.counters
        try:
            events, broken, unknown = decode(payload)
        except BrokenBatchError:
            counters.broken_batches += 1
            raise
        counters.batches += 1
        counters.broken_events += broken
        counters.ignored_events += unknown

        # The GPU removes one hash per event, so a run of like removals is taken as one.
        run: Removed | None = None
        for event in events:
            if isinstance(event, Removed):
                if run and run.group_idx == event.group_idx and run.medium == event.medium == "GPU":
                    run.block_hashes += event.block_hashes
                    continue
                if run:
                    self._remove(run)
                run = event
                continue
            if run:
                self._remove(run)
                run = None
            try:
                self._store(event) if isinstance(event, Stored) else self._clear_gpu()
            except BadEventError:
                counters.broken_events += 1
        if run:
            self._remove(run)
        return self._take_update()

    def clear(self, complete: bool) -> Update:
        """Forget everything: `complete` if the engine restarted empty, not if events were missed."""
        self.complete = complete
        self._shelves.clear()
        self._retired = Recent(4096)
        # A restart may bring another model or block size.
        self._block_size = self._lookahead = 0
        self._groups = {}
        return Update(reset=True, complete=complete)

    def snapshot(self) -> Iterator[Update]:
        """Updates that bring any index to the state at this call. It is complete only with the last."""
        changes = self._holdings()
        pieces = [Update([change]) for change in changes] or [Update()]
        pieces[0].reset, pieces[0].layout, pieces[0].complete = True, self.layout, False
        pieces[-1].complete = self.complete
        return iter(pieces)

    def dump(self) -> bytes:
        """Hashes, keys and copy counts: no tokens and no salts."""
        return msgspec.msgpack.encode(
            _Dump(
                (DUMP_VERSION, KEY_VERSION),
                self.complete,
                self._block_size,
                self._lookahead,
                self._pinned_host,
                self._groups,
                list(self._shelves.values()),
                self._retired.to_dict(),
            )
        )

    @classmethod
    def load(cls, data: bytes) -> "Ledger":
        """Resume from `dump`. Raises `ValueError` if the data is damaged or from another version."""
        try:
            dump = msgspec.msgpack.decode(data, type=_Dump)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a ledger of version {DUMP_VERSION}: {error}") from None
        if dump.version != (DUMP_VERSION, KEY_VERSION):
            raise ValueError(f"the ledger has version {dump.version}, not {(DUMP_VERSION, KEY_VERSION)}")
        ledger = cls()
        ledger.complete, ledger._pinned_host = dump.complete, dump.pinned_host
        ledger._block_size, ledger._lookahead, ledger._groups = dump.block_size, dump.lookahead, dump.groups
        ledger._shelves = {(shelf.group, shelf.tier): shelf for shelf in dump.shelves}
        for engine_hash, key in dump.retired.items():
            ledger._retired.put(engine_hash, key)
        return ledger

    def _store(self, event: Stored) -> None:
        tier = _tier(event)
        if tier is None:
            self.counters.ignored_events += 1
            return
        self._pinned_host |= event.medium == "CPU_PINNED"
        index = event.group_idx or 0
        lined_up = names_every_block(event)
        group = _group(event, lined_up) if tier is Tier.GPU else self._groups.get(index, Group(Kind.FULL))
        keys: list[int | None] | None = None
        if lined_up and group.kind is Kind.FULL:
            tokens, lookahead = read_tokens(event)
            if tier is Tier.GPU or not self._block_size:
                self._learn_cut(event.block_size, lookahead)
            if (event.block_size, lookahead) == (self._block_size, self._lookahead):
                keys = self._name(event, tier, tokens)
        if tier is Tier.GPU or keys:
            self._learn_group(index, group, event.block_size)
        if keys is None:
            keys = [self._key(engine_hash) for engine_hash in event.block_hashes]
            if tier is Tier.GPU and group.kind is Kind.FULL and not any(keys):
                if event.block_size < self._block_size:
                    self.counters.ignored_events += 1
                else:
                    self.counters.orphans += len(keys)
                return
        self.counters.stored += len(keys)
        self._hold(self._shelf(index, tier), event.block_hashes, keys)

    def _name(self, event: Stored, tier: Tier, tokens: bytes) -> list[int | None] | None:
        hashes = event.block_hashes
        # Offloading events leave out salts and media, so a key from the GPU's event is the better one.
        if tier is not Tier.GPU and self._key(hashes[0]):
            return None
        parent = None
        if event.parent_block_hash is not None and (parent := self._key(event.parent_block_hash)) is None:
            return None
        keys: list[int | None] = list(keys_of(event, parent, tokens, self._lookahead))
        for shelf in self._shelves.values():
            if shelf.waiting and not shelf.waiting.keys().isdisjoint(hashes):
                for engine_hash, key in zip(hashes, keys, strict=True):
                    copies = shelf.waiting.pop(engine_hash, 0)
                    if copies:
                        self._hold(shelf, [engine_hash] * copies, [key] * copies)
        return keys

    def _key(self, engine_hash: Hash) -> int | None:
        for shelf in self._shelves.values():
            if key := shelf.held.get(engine_hash):
                return key
        return self._retired.get(engine_hash)

    def _hold(self, shelf: _Shelf, hashes: list[Hash], keys: list[int | None]) -> None:
        held, counted = shelf.held, shelf.tier is Tier.GPU
        new = []
        for engine_hash, key in zip(hashes, keys, strict=True):
            if engine_hash in held:
                if counted:
                    shelf.spare[engine_hash] = shelf.spare.get(engine_hash, 0) + 1
            elif key:
                held[engine_hash] = key
                new.append(key)
            else:
                shelf.waiting[engine_hash] = shelf.waiting.get(engine_hash, 0) * counted + 1
        self._tell(shelf, True, new)
        if len(shelf.waiting) > MAX_WAITING:
            shelf.waiting = dict(islice(shelf.waiting.items(), len(shelf.waiting) - MAX_WAITING // 2, None))
        if len(held) > self._max_blocks:
            oldest = list(islice(held, len(held) - self._max_blocks + self._max_blocks // 64))
            self.counters.overflow += len(oldest)
            for engine_hash in oldest:
                shelf.spare.pop(engine_hash, None)
            self._tell(shelf, False, [held.pop(engine_hash) for engine_hash in oldest])

    def _remove(self, event: Removed) -> None:
        tier = _tier(event)
        if tier is None:
            self.counters.ignored_events += 1
            return
        self.counters.removed += len(event.block_hashes)
        shelf = self._shelves.get((event.group_idx or 0, tier))
        if shelf is None:
            return
        held, spare, retire = shelf.held, shelf.spare, self._retired.put
        gone = []
        for engine_hash in event.block_hashes:
            if engine_hash in spare:
                _count_down(spare, engine_hash)
            elif key := held.pop(engine_hash, None):
                gone.append(key)
                retire(engine_hash, key)
            elif engine_hash in shelf.waiting:
                _count_down(shelf.waiting, engine_hash)
        self._tell(shelf, False, gone)

    def _clear_gpu(self) -> None:
        """vLLM's reset leaves offloaded blocks in place. SGLang's also empties its pinned host pool."""
        self.counters.clears += 1
        self.complete = True
        emptied = Tier.HOST if self._pinned_host else Tier.GPU
        self._restate({at: shelf for at, shelf in self._shelves.items() if shelf.tier > emptied})

    def _learn_cut(self, block_size: int, lookahead: int) -> None:
        """The block size is the largest seen: what came before a larger one was parts of blocks."""
        if block_size > self._block_size:
            earlier, self._block_size, self._lookahead = self._block_size, block_size, lookahead
            self._update.layout = self.layout
            if earlier:
                self._restate({at: _Shelf(*at, waiting=s.waiting) for at, s in self._shelves.items()})

    def _learn_group(self, index: int, group: Group, block_size: int) -> None:
        if group.kind is Kind.WINDOW and block_size > self._block_size > 0:
            group = Group(Kind.STATE)  # its blocks span several keys, and only the last of them is told
        if self._groups.get(index) != group:
            self._groups[index] = group
            self._update.layout = self.layout

    def _restate(self, shelves: dict[tuple[int, Tier], _Shelf]) -> None:
        self._shelves = shelves
        self._open.clear()
        self._update = Update(self._holdings(), reset=True, layout=self.layout, complete=self.complete)

    def _holdings(self) -> list[Change]:
        changes = []
        for shelf in self._shelves.values():
            keys = array("Q", shelf.held.values())
            for at in range(0, len(keys), SNAPSHOT_KEYS):
                changes.append(Change(shelf.group, shelf.tier, True, keys[at : at + SNAPSHOT_KEYS]))
        return changes

    def _shelf(self, group: int, tier: Tier) -> _Shelf:
        shelf = self._shelves.get((group, tier))
        if shelf is None:
            shelf = self._shelves[group, tier] = _Shelf(group, tier)
        return shelf

    def _tell(self, shelf: _Shelf, present: bool, keys: list[int]) -> None:
        """Order matters only within a shelf, so each shelf's like changes are joined."""
        if not keys:
            return
        change = self._open.get((shelf.group, shelf.tier))
        if change is None or change.present != present:
            change = Change(shelf.group, shelf.tier, present, array("Q"))
            self._open[shelf.group, shelf.tier] = change
            self._update.changes.append(change)
        change.keys.fromlist(keys)

    def _take_update(self) -> Update:
        update, self._update = self._update, Update()
        self._open.clear()
        return update


def _tier(event: Stored | Removed) -> Tier | None:
    return Tier.DISK if event.locality == "REMOTE" else _TIERS.get(event.medium)


def _group(event: Stored, lined_up: bool) -> Group:
    kind = event.kv_cache_spec_kind or ""
    if "sliding_window" in kind and event.kv_cache_spec_sliding_window:
        return Group(Kind.WINDOW, event.kv_cache_spec_sliding_window)
    if "mamba" in kind or "local" in kind or "window" in kind:
        return Group(Kind.STATE)
    if lined_up:
        return Group(Kind.FULL)
    raise BadEventError("an attention event's tokens do not fill its blocks")


def _count_down(copies: dict[Hash, int], engine_hash: Hash) -> None:
    if copies[engine_hash] > 1:
        copies[engine_hash] -= 1
    else:
        del copies[engine_hash]
