"""One engine's cache as its events tell it: the only place that knows engine hashes and counts copies.

- A hash gets its key from an attention event that lists its tokens and whose parent has a key.
- Other events (window and state groups, offloading stubs) only name hashes. These take the key that the
  hash has, or wait for it: the attention event may come later.
- The GPU can hold a hash several times, and the key goes with the last copy. Other tiers hold it once.
- Entries smaller than a block (`--prefix-match-unit`) do not say where in a prompt they are, and are skipped.
"""

from collections.abc import Iterator
from functools import lru_cache

import msgspec

from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.keys import KEY_VERSION, Keys
from replica.events.counters import Counters
from replica.events.naming import BadEventError, keys_of, read_tokens
from replica.events.shapes import REMOVALS, STORES, BrokenBatchError, Hash, Removed, Stored, decode
from replica.events.shelf import RETIRED, Retired, SavedShelf, Shelf, fold, unpack
from replica.events.usual import Usual

__all__ = ["BrokenBatchError", "Counters", "Ledger"]

DUMP_VERSION = 1
MAX_BLOCKS = 4_000_000
"""For each group and tier. Past it the oldest go: a disk tier never announces removals."""
SNAPSHOT_KEYS = 4096

_GPU, _FULL = Tier.GPU, Group(Kind.FULL)
_TIERS = {
    None: Tier.GPU,
    "GPU": Tier.GPU,
    "CPU": Tier.HOST,
    "CPU_PINNED": Tier.HOST,
    "STORAGE": Tier.DISK,
    "DISK": Tier.DISK,
}
_TIERS |= {medium.lower(): tier for medium, tier in _TIERS.items() if medium}


class _Dump(msgspec.Struct):
    version: tuple[int, int]
    complete: bool
    block_size: int
    lookahead: int
    pinned_host: bool
    groups: dict[int, Group]
    shelves: list[SavedShelf]
    retired: tuple[bytes, bytes]


class Ledger:
    def __init__(self, max_blocks: int = MAX_BLOCKS) -> None:
        self.counters = Counters()
        self.complete = False
        """Whether it has seen every event since the cache was last empty."""
        self._max_blocks = max_blocks
        self._block_size = self._lookahead = 0
        self._groups: dict[int, Group] = {}
        self._pinned_host = False
        self._shelves: dict[tuple[int, Tier], Shelf] = {}
        self._retired = Retired()
        self._update = Update()
        self._usual: Usual | None = None

    @property
    def layout(self) -> Layout | None:
        return Layout(self._block_size, dict(self._groups), self._lookahead) if self._block_size else None

    @property
    def blocks(self) -> int:
        return sum(shelf.held.size for shelf in self._shelves.values())

    def apply(self, payload: bytes) -> Update:
        """`read` and `settle`."""
        self.read(payload)
        return self.settle()

    def read(self, payload: bytes) -> None:
        """Take one batch. Raises `BrokenBatchError`, with nothing changed, if it is not one.

        Only `read`, `settle` and `clear` may follow it. Several batches cost less with one `settle`.
        """
        counters = self.counters
        try:
            events, broken, unknown = decode(payload, likely_plain=len(self._shelves) == 1)
        except BrokenBatchError:
            counters.broken_batches += 1
            raise
        counters.batches += 1
        if broken or unknown:
            counters.broken_events += broken
            counters.ignored_events += unknown

        rest = iter(events)
        while (event := self._usual.take(rest, counters) if self._usual else next(rest, None)) is not None:
            if type(event) in REMOVALS:
                self._remove(event)
            elif type(event) in STORES:
                try:
                    self._store(event)
                except BadEventError:
                    counters.broken_events += 1
            else:
                self._clear_gpu()

    def settle(self) -> Update:
        """What the batches read since the last call have changed."""
        update, self._update = self._update, Update()
        for shelf in self._shelves.values():
            shelf.settle()
            self.counters.overflow += shelf.bound(self._max_blocks)
            update.changes += shelf.take_changes()
        if update.reset:
            return Update(self._holdings(), reset=True, layout=self.layout, complete=self.complete)
        return update

    def clear(self, complete: bool) -> Update:
        """Forget everything: `complete` if the engine restarted empty, not if events were missed."""
        self.complete = complete
        self._shelves.clear()
        self._retired, self._update = Retired(), Update()
        self._usual = None
        # A restart may bring another model or block size.
        self._block_size = self._lookahead = 0
        self._groups = {}
        return Update(reset=True, complete=complete)

    def snapshot(self) -> Iterator[Update]:
        """Updates that bring any index to the state at this call. It is complete only with the last."""
        changes = self._holdings()
        if not changes:
            return iter([Update(reset=True, layout=self.layout, complete=self.complete)])
        pieces = [Update(reset=True, layout=self.layout, complete=False), *(Update([one]) for one in changes)]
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
                [shelf.save() for shelf in self._shelves.values()],
                self._retired.dump(),
            )
        )

    @classmethod
    def load(cls, data: bytes) -> Ledger:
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
        ledger._shelves = {(one.group, one.tier): Shelf.restore(one, ledger._retired) for one in dump.shelves}
        ledger._retired.add(*unpack(*dump.retired))
        return ledger

    def _store(self, event: Stored) -> None:
        self._usual = None
        tier = _TIERS.get(event.medium)
        if tier is None:
            self.counters.ignored_events += 1
            return
        index, hashes = event.group_idx or 0, event.block_hashes
        if tier is _GPU:
            group = _group(event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window)
        else:
            group = self._groups.get(index, _FULL)
            self._pinned_host |= event.medium == "CPU_PINNED"
        attention = group == _FULL

        # Window and state groups skip blocks, and stubs have no tokens.
        keys = None
        if attention and 0 < len(event.token_ids) == len(hashes) * event.block_size:
            keys = self._name(event, tier)
        elif attention and tier is _GPU:
            raise BadEventError("an attention event's tokens do not fill its blocks")
        if (tier is _GPU or keys) and self._groups.get(index) != group:
            self._learn_group(index, group, event.block_size)

        named = keys or [self._key(engine_hash) for engine_hash in hashes]
        if not keys and attention and tier is _GPU and not any(named):
            if event.block_size < self._block_size:
                self.counters.ignored_events += 1
            else:
                self.counters.orphans += len(hashes)
            return
        self.counters.stored += len(hashes)
        shelf = self._shelves.get((index, tier))
        if shelf is None:
            shelf = self._shelves[index, tier] = Shelf(index, tier, self._retired)
        shelf.store(hashes, named)
        waiting = any(one.waiting for one in self._shelves.values())
        if keys and tier is _GPU and not (self._lookahead or waiting):
            self._usual = Usual(event, shelf)

    def _name(self, event: Stored, tier: Tier) -> Keys | None:
        """The keys of an event that lists all its tokens, if it says enough to make them."""
        hashes = event.block_hashes
        tokens, lookahead = read_tokens(event)
        # Only the GPU's: LMCache and others announce chunks of many blocks.
        if tier is _GPU and event.block_size > self._block_size:
            self._learn_cut(event.block_size, lookahead)
        if event.block_size != self._block_size or lookahead != self._lookahead:
            return None
        # Offloading events leave out salts and media, so a key from the GPU's event is the better one.
        if tier is not _GPU and self._key(hashes[0]):
            return None
        parent = None
        if event.parent_block_hash is not None and not (parent := self._key(event.parent_block_hash)):
            return None
        keys = keys_of(event, parent, tokens, lookahead)
        for shelf in self._shelves.values():
            if shelf.waiting and not shelf.waiting.keys().isdisjoint(hashes):
                shelf.name(hashes, keys)
        return keys

    def _key(self, engine_hash: Hash) -> int:
        """0 if it has none."""
        for shelf in self._shelves.values():
            if key := shelf.key(engine_hash):
                return key
        return self._retired.key(fold(engine_hash))

    def _remove(self, event: Removed) -> None:
        tier = _TIERS.get(event.medium)
        if tier is None:
            self.counters.ignored_events += 1
            return
        self.counters.removed += len(event.block_hashes)
        if shelf := self._shelves.get((event.group_idx or 0, tier)):
            shelf.remove(event.block_hashes)

    def _clear_gpu(self) -> None:
        """vLLM's reset leaves offloaded blocks in place. SGLang's also empties its pinned host pool."""
        self.counters.clears += 1
        self.complete, self._usual = True, None
        emptied = Tier.HOST if self._pinned_host else Tier.GPU
        for at in [at for at, shelf in self._shelves.items() if shelf.tier <= emptied]:
            shelf = self._shelves.pop(at)
            shelf.settle()
            self._retired.add(*shelf.held.items(-RETIRED))
        self._update.reset = True

    def _learn_cut(self, block_size: int, lookahead: int) -> None:
        """The block size is the largest seen: what came before a larger one was parts of blocks."""
        if self._block_size:
            self._retired = Retired()
            for at, shelf in self._shelves.items():
                self._shelves[at] = Shelf(*at, self._retired)
                self._shelves[at].waiting = shelf.waiting
            self._update.reset = True
        self._block_size, self._lookahead = block_size, lookahead
        self._update.layout = self.layout

    def _learn_group(self, index: int, group: Group, block_size: int) -> None:
        if group.kind is Kind.WINDOW and block_size > self._block_size > 0:
            group = Group(Kind.STATE)  # its blocks span several keys, and only the last of them is told
        if self._groups.get(index) != group:
            self._groups[index] = group
            self._update.layout = self.layout

    def _holdings(self) -> list[Change]:
        changes = []
        for shelf in self._shelves.values():
            _, keys = shelf.held.items()
            for at in range(0, len(keys), SNAPSHOT_KEYS):
                changes.append(Change(shelf.group, shelf.tier, True, keys[at : at + SNAPSHOT_KEYS]))
        return changes


@lru_cache(64)
def _group(kind: str | None, window: int | None) -> Group:
    if kind and "sliding_window" in kind and window:
        return Group(Kind.WINDOW, window)
    if kind and any(word in kind for word in ("mamba", "local", "window")):
        return Group(Kind.STATE)
    return _FULL
