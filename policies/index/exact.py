"""The exact layer: what a target's events say that it holds, per cache group and tier."""

import sys

from policies.index.keyset import KeySet
from policies.index.updates import Change, Kind, Layout, Tier
from policies.keys import Keys

MIN_EVICTIONS = 4096
"""Evicted keys remembered, beyond as many as the GPU holds."""
_NONE = KeySet()


class Holdings:
    __slots__ = (
        "_evicted",
        "_groups",
        "_layout",
        "blocks",
        "deepest",
        "evictions",
        "full",
        "gpu",
        "sole",
        "sparse",
        "stores",
    )

    def __init__(self) -> None:
        self.deepest = Tier.GPU
        """The lowest tier that events have named."""
        self.blocks = [0] * len(Tier)
        """By tier, over all groups, which share the GPU's pool."""
        self.stores = 0
        self.evictions = 0
        """Keys that have come to the GPU and left it, ever."""
        self.full: list[list[KeySet]] = []
        """For each full-attention group, its keys by tier."""
        self.gpu = [_NONE]
        """The GPU's part of `full`; until there is one, an empty set."""
        self.sole = _NONE
        """The one set in `gpu` while there is no other group or tier; else an empty set."""
        self.sparse: list[tuple[int, list[KeySet]]] = []
        """For each window or state group: the blocks that a hit needs before its end, and its keys."""
        self._groups: dict[int, list[KeySet]] = {}
        self._layout: Layout | None = None
        self._evicted = bytearray()

    def arrange(self, layout: Layout) -> None:
        self._layout = layout
        self.full, self.sparse = [], []
        for index, group in layout.groups.items():
            if group.kind is Kind.FULL:
                self.full.append(self._tiers(index))
            else:
                needed = -(-(group.window - 1) // layout.block_size) if group.kind is Kind.WINDOW else 1
                self.sparse.append((max(needed, 1), self._tiers(index)))
        self.gpu = [tiers[Tier.GPU] for tiers in self.full] or [_NONE]
        self.sole = _NONE if len(layout.groups) > 1 or self.deepest else self.gpu[0]

    def clear(self) -> None:
        self._groups = {}
        self.blocks = [0] * len(Tier)
        self.deepest = Tier.GPU
        if self._layout:
            self.arrange(self._layout)

    def change(self, change: Change) -> None:
        group, tier, present, keys = change
        held = self._tiers(group)[tier]
        before = held.size
        if present:
            held.add(keys)
        else:
            held.discard(keys)
        self.blocks[tier] += held.size - before
        if tier:
            self.deepest, self.sole = max(self.deepest, tier), _NONE
        elif present:
            self.stores += len(keys)
        else:
            self.evictions += len(keys)
            self._evicted += keys
            del self._evicted[: -8 * (MIN_EVICTIONS + self.blocks[tier])]

    def on_gpu(self, key: int) -> bool:
        return self.gpu[0].position(key) > 0

    def leading(self, keys: Keys, stop: int) -> int:
        """How many of a prompt's first `stop` attention blocks are on the GPU."""
        return min([held.reach(keys, 0, stop) for held in self.gpu])

    def evicted(self, key: int, since: int = 0) -> bool:
        """Whether the key left the GPU lately, and after `evictions` was `since`."""
        start = max(len(self._evicted) - 8 * (self.evictions - since), 0)
        return self._evicted.find(key.to_bytes(8, sys.byteorder), start) >= 0

    def offloaded(self, keys: Keys, shared: int, hit: int, stop: int, tier: Tier) -> tuple[int, int]:
        """How far the attention blocks (`shared`) and the hit go on, with the tiers down to `tier`."""
        if shared < stop and self.full:
            shared = min([_reach(tiers[1 : tier + 1], keys, shared, stop) for tiers in self.full])
        return shared, self.resumable(keys, hit, min(shared, stop), tier) if self.sparse else shared

    def resumable(self, keys: Keys, start: int, stop: int, tier: int) -> int:
        """The last boundary in (`start`, `stop`] with every group's state or window, or `start`."""
        settled = 0
        while stop > start:
            needed, tiers = self.sparse[settled]
            usable = tiers[: tier + 1]
            end = max([held.last(keys, start, stop) for held in usable])
            if needed > 1 and end > start:
                end = _reach(usable, keys, max(end - needed, 0), end)
            if end < stop:
                stop, settled = end, 0
            elif (settled := settled + 1) == len(self.sparse):
                return stop
        return start

    def check_integrity(self) -> None:
        assert self.blocks == [sum(tiers[tier].size for tiers in self._groups.values()) for tier in Tier]
        for tiers in self._groups.values():
            for held in tiers:
                held.check_integrity()

    def _tiers(self, group: int) -> list[KeySet]:
        tiers = self._groups.get(group)
        if tiers is None:
            tiers = self._groups[group] = [KeySet() for _ in Tier]
        return tiers


def _reach(tiers: list[KeySet], keys: Keys, start: int, stop: int) -> int:
    """As `KeySet.reach`, where each key may be in any of `tiers`."""
    while True:
        before = start
        for held in tiers:
            start = held.reach(keys, start, stop)
        if start in (before, stop) or len(tiers) == 1:
            return start
