"""A pool of cache blocks with reference counts and LRU eviction, kept as runs so that work is per run.

The rules are vLLM's. A block in use is never evicted. Empty blocks are taken before cached ones.
Cached ones go in the order of their release, a prompt's last block first, so whatever is cached has
its whole prefix cached too. A block that is computed again becomes a second copy, and the first copy
answers for as long as it lasts.
"""

from array import array
from bisect import bisect_left
from collections import deque
from typing import Any, NamedTuple

from policies.index.updates import Tier
from policies.keys import Keys


class CacheEvent(NamedTuple):
    stored: bool
    tier: Tier
    state: bool
    """Whether this is a recurrent state rather than attention blocks."""
    keys: Keys
    """Every copy that came or went."""
    changed: Keys
    """Those that were the first copy to come, or the last to go."""
    start: int = 0
    end: int = 0
    """Of a store: the blocks of the sequence that it covers. A state stands at the end of them."""
    owner: Any = None
    """Of a store: whose blocks they are."""


class Run:
    """Consecutive blocks with the same holders and the same place in the eviction order, or one state."""

    __slots__ = ("holders", "keys", "newer", "older", "start", "state")

    def __init__(self, keys: Keys, start: int, holders: set[Lease], state: bool = False) -> None:
        self.keys = keys
        self.start = start
        self.holders = holders
        self.state = state
        self.older = self.newer = self

    def link_before(self, newer: Run) -> None:
        self.older, self.newer = newer.older, newer
        self.older.newer = newer.older = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older


class Lease:
    """The cached blocks that one sequence is using, in order."""

    __slots__ = ("runs",)

    def __init__(self) -> None:
        self.runs: list[Run] = []


class _Directory:
    """Which run holds each key. Second copies are rare, so whole runs are handled in bulk."""

    def __init__(self) -> None:
        self.first: dict[int, Run] = {}
        self._others: dict[int, list[Run]] = {}

    def add(self, keys: Keys, run: Run) -> Keys:
        """Returns the keys that are new."""
        known = 0
        while known < len(keys) and keys[known] in self.first:
            self._others.setdefault(keys[known], []).append(run)
            known += 1
        fresh = keys[known:] if known else keys
        self.first.update(dict.fromkeys(fresh, run))
        return fresh

    def answered_by(self, run: Run, keys: Keys, start: int, end: int) -> int:
        """For how many of its keys in a row, from `start`, the run is the first copy."""
        if not self._others or self._others.keys().isdisjoint(keys[start:end]):
            return end - start
        return next((i for i in range(start, end) if self.first[keys[i]] is not run), end) - start

    def move(self, keys: Keys, old: Run, new: Run) -> None:
        if not self._others or self._others.keys().isdisjoint(keys):
            self.first.update(dict.fromkeys(keys, new))
            return
        for key in keys:
            if self.first[key] is old:
                self.first[key] = new
            else:
                others = self._others[key]
                others[others.index(old)] = new

    def remove(self, keys: Keys, run: Run) -> Keys:
        """Returns the keys of which no copy is left."""
        if not self._others or self._others.keys().isdisjoint(keys):
            deque(map(self.first.pop, keys), maxlen=0)
            return keys
        gone = array("Q")
        for key in keys:
            others = self._others.get(key)
            if others is None:
                del self.first[key]
                gone.append(key)
                continue
            if self.first[key] is run:
                self.first[key] = others.pop(0)
            else:
                others.remove(run)
            if not others:
                del self._others[key]
        return gone


class BlockPool:
    """Blocks are `allocate`d, then either named by `store` and later `release`d, or given back `empty`."""

    def __init__(self, tier: Tier, capacity: int, state_blocks: int, log: list[CacheEvent] | None) -> None:
        self.tier = tier
        self.capacity = capacity
        self.empty = capacity
        self.available = capacity
        """Blocks that nobody is using: the empty ones, and the cached ones that can be evicted."""
        self._state_blocks = state_blocks
        self._log = log
        self._blocks, self._states = _Directory(), _Directory()
        self._lru = Run(array("Q"), 0, set())
        """The ring's fixed point: the oldest run follows it, and the newest precedes it."""

    def __contains__(self, key: int) -> bool:
        return key in self._blocks.first

    def has_state(self, key: int) -> bool:
        return key in self._states.first

    def match(self, keys: Keys, limit: int) -> int:
        """How many of the first `limit` keys are cached."""
        cached = self._blocks.first
        return bisect_left(keys, True, 0, limit, key=lambda key: key not in cached)

    def last_state(self, keys: Keys, limit: int, floor: int = 0) -> int:
        """The most blocks, from `floor` to `limit`, after which a state is cached; else `floor`."""
        states = self._states.first
        while limit > floor and keys[limit - 1] not in states:
            limit -= 1
        return max(limit, floor)

    def idle_among(self, keys: Keys, count: int) -> int:
        """How many available blocks a hit on the first `count` keys would take, its state included."""
        idle = at = 0
        while at < count:
            run, end = self._span(keys, at, count)
            idle += 0 if run.holders else end - at
            at = end
        state = self._states.first.get(keys[count - 1]) if count else None
        return idle + (self._state_blocks if state and not state.holders else 0)

    def hold(self, lease: Lease, keys: Keys, count: int) -> None:
        """Start using the first `count` keys, which are cached."""
        at = 0
        while at < count:
            run, end = self._span(keys, at, count)
            if at > run.start:
                run = self._split(run, at)[1]
            if end < run.start + len(run.keys):
                run = self._split(run, end)[0]
            self._take(lease, run, end - at)
            at = end

    def hold_state(self, lease: Lease, key: int) -> None:
        self._take(lease, self._states.first[key], self._state_blocks)

    def allocate(self, count: int) -> None:
        """Take `count` of the available blocks, evicting as needed."""
        while self.empty < count:
            self._evict(self._lru.newer, count - self.empty)
        self.empty -= count
        self.available -= count

    def give_back(self, count: int) -> None:
        self.empty += count
        self.available += count

    def store(self, lease: Lease, keys: Keys, start: int, end: int, owner: Any) -> None:
        """Name allocated blocks, which continue those of the lease."""
        stored = keys[start:end]
        if lease.runs and len(lease.runs[-1].holders) == 1:
            run = lease.runs[-1]
            run.keys += stored
        else:
            run = Run(stored[:], start, {lease})
            lease.runs.append(run)
        fresh = self._blocks.add(stored, run)
        if self._log is not None:
            self._log.append(CacheEvent(True, self.tier, False, stored, fresh, start, end, owner))

    def store_state(self, lease: Lease, keys: Keys, start: int, end: int, owner: Any) -> None:
        """Name an allocated state: the one after `end` blocks."""
        run = Run(keys[end - 1 : end], end - 1, {lease}, state=True)
        lease.runs.append(run)
        fresh = self._states.add(run.keys, run)
        if self._log is not None:
            self._log.append(CacheEvent(True, self.tier, True, run.keys, fresh, start, end, owner))

    def release(self, lease: Lease) -> None:
        after: Run | None = None
        for run in reversed(lease.runs):
            run.holders.remove(lease)
            if run.holders:
                after = None
                continue
            self.available += self._state_blocks if run.state else len(run.keys)
            run.link_before(self._lru)
            after = run if after is None or run.state else self._join(run, after)
        lease.runs.clear()

    def demote_state(self, key: int) -> None:
        """Make an idle state the next thing to be evicted."""
        run = self._states.first.get(key)
        if run and not run.holders:
            run.unlink()
            run.link_before(self._lru.newer)

    def _span(self, keys: Keys, at: int, limit: int) -> tuple[Run, int]:
        """The run that holds key `at`, and how far it agrees with `keys`."""
        run = self._blocks.first[keys[at]]
        own, start = run.keys, run.start
        end = min(limit, start + len(own))
        if own[end - 1 - start] != keys[end - 1]:
            end = bisect_left(range(end), True, at, end, key=lambda i: own[i - start] != keys[i])
        return run, at + self._blocks.answered_by(run, keys, at, end)

    def _take(self, lease: Lease, run: Run, blocks: int) -> None:
        if not run.holders:
            run.unlink()
            self.available -= blocks
        run.holders.add(lease)
        lease.runs.append(run)

    def _split(self, run: Run, at: int) -> tuple[Run, Run]:
        """The shorter part becomes the new run, since its keys have to be filed again."""
        cut = at - run.start
        if cut * 2 < len(run.keys):
            head = part = Run(run.keys[:cut], run.start, set(run.holders))
            tail, run.start = run, at
            del run.keys[:cut]
        else:
            tail = part = Run(run.keys[cut:], at, set(run.holders))
            head = run
            del run.keys[cut:]
        self._blocks.move(part.keys, run, part)
        if not run.holders:
            part.link_before(run if part is tail else run.newer)
        for lease in run.holders:
            lease.runs.insert(lease.runs.index(run) + (part is tail), part)
        return head, tail

    def _join(self, head: Run, tail: Run) -> Run:
        """Without this, a long conversation would be one run for each of its turns."""
        if len(head.keys) >= len(tail.keys):
            kept, dropped = head, tail
            head.keys += tail.keys
        else:
            kept, dropped = tail, head
            tail.keys, tail.start = head.keys + tail.keys, head.start
        self._blocks.move(dropped.keys, dropped, kept)
        dropped.unlink()
        return kept

    def _evict(self, run: Run, wanted: int) -> None:
        if wanted < len(run.keys):
            keys = run.keys[-wanted:]
            del run.keys[-wanted:]
        else:
            keys = run.keys
            run.unlink()
        self.empty += self._state_blocks if run.state else len(keys)
        gone = (self._states if run.state else self._blocks).remove(keys, run)
        if self._log is not None:
            self._log.append(CacheEvent(False, self.tier, run.state, keys, gone))
