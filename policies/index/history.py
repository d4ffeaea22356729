"""The approximate layer: the prompts that were sent to a target, forgotten in the engine's LRU order.

A prompt's keys lie in runs, found by their first key. A run is cut only where the prompts that use it
part, and a finished prompt takes its whole chain as one run, so the work is per prompt and not per block.
A prefix is always at least as recent as what follows it. A hybrid model's states age apart from the
attention blocks, so each is an entry of its own in the same order.
"""

from collections import OrderedDict
from collections.abc import Iterator

from msgspec import Struct

from policies.index.keyset import agreeing
from policies.keys import Keys


class Receipt(Struct, gc=False):
    """That a prompt was computed, and what events have said about it."""

    awaited: bool = False
    """Its events should be on their way."""
    epoch: int = 0
    """Of the feed that announced it, if one did."""
    missed: int = 0
    named: int = 0
    """The epoch of a feed that failed to, and how many leading blocks it did name."""


class Run(Struct, gc=False, eq=False):
    first: int
    keys: bytes
    """Packed; empty for a state, whose `first` is the key of the block that it follows."""
    blocks: int
    used: float
    users: int = 0
    """Placements in flight."""
    waiting: int = 0
    """Those of them that have shown no output yet."""
    receipt: Receipt | None = None


class History:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """In blocks, as are `size` and `pinned`."""
        self.size = 0
        self.pinned = 0
        """Attention blocks in use."""
        self.runs: dict[int, Run] = {}
        self.states: dict[int, Run] = {}
        self._idle: OrderedDict[Run, None] = OrderedDict()

    def walk(self, keys: Keys, stop: int) -> list[tuple[Run, int]]:
        """The runs along `keys[:stop]`, each with the index at which the prompt leaves it."""
        path = []
        at = 0
        while at < stop and (run := self.runs.get(keys[at])):
            end = at + run.blocks
            at = agreeing(memoryview(run.keys).cast("Q"), -at, keys, at, stop if stop < end else end)
            path.append((run, at))
        return path

    def pin(self, keys: Keys, now: float) -> None:
        at = 0
        for run, end in self.walk(keys, len(keys)):
            self._use(self._split(run, end - at) if end - at < run.blocks else run, now)
            at = end
        if at < len(keys):
            run = self.runs[keys[at]] = Run(keys[at], keys[at:].tobytes(), len(keys) - at, now, 1, 1)
            self.size += run.blocks
            self.pinned += run.blocks

    def pin_state(self, key: int, blocks: int, now: float) -> Run:
        state = self.states.get(key)
        if state is None:
            state = self.states[key] = Run(key, b"", blocks, now, 1, 1)
            self.size += blocks
        else:
            self._use(state, now)
        return state

    def pinned_runs(self, keys: Keys) -> list[Run]:
        """The runs of a prompt in flight, which cover it exactly."""
        runs = []
        at = 0
        while at < len(keys):
            runs.append(run := self.runs[keys[at]])
            at += run.blocks
        return runs

    def unpin(self, runs: list[Run], states: list[Run], now: float) -> None:
        """What no one else uses becomes the most recent, or goes if it was never computed."""
        freed: list[Run] = []
        for run in (*states, *reversed(runs)):
            run.users -= 1
            if run.users:
                continue
            if run.keys:
                self.pinned -= run.blocks
            if run.receipt is None:
                self._drop(run)
                continue
            run.used = now
            if run.keys and freed and freed[-1].receipt is run.receipt:
                freed.append(run)
                continue
            self._rest(freed)
            freed = [run] if run.keys else []
            if not run.keys:
                self._idle[run] = None
        self._rest(freed)
        self.trim()

    def trim(self, blocks: int = 0) -> None:
        """Forget the oldest: `blocks` of them, or as many as are over capacity. A prompt goes tail first."""
        blocks = max(blocks, self.size - self.capacity)
        while blocks > 0 and self._idle:
            run = next(iter(self._idle))
            if run.blocks > blocks and run.keys:
                run.blocks -= blocks
                run.keys = run.keys[: 8 * run.blocks]
                self.size -= blocks
                return
            del self._idle[run]
            self._drop(run)
            blocks -= run.blocks

    def oldest(self) -> Iterator[Run]:
        return iter(self._idle)

    def forget(self) -> None:
        """Keep only what is in flight, which may yet be computed."""
        self.trim(self.size)
        for run in (*self.runs.values(), *self.states.values()):
            run.receipt = None

    def check_integrity(self) -> None:
        entries = [*self.runs.values(), *self.states.values()]
        assert self.size == sum(run.blocks for run in entries)
        assert self.pinned == sum(run.blocks for run in self.runs.values() if run.users)
        assert set(self._idle) == {run for run in entries if not run.users}
        assert all(0 <= run.waiting <= run.users and (run.users or run.receipt) for run in entries)
        keys = [key for run in self.runs.values() for key in memoryview(run.keys).cast("Q")]
        assert len(set(keys)) == len(keys) == sum(run.blocks for run in self.runs.values())
        assert all(memoryview(run.keys).cast("Q")[0] == first for first, run in self.runs.items())

    def _use(self, run: Run, now: float) -> None:
        if not run.users:
            self._idle.pop(run, None)
            if run.keys:
                self.pinned += run.blocks
        run.users += 1
        run.waiting += 1
        run.used = now

    def _split(self, run: Run, blocks: int) -> Run:
        """Cut off and return the head. The tail keeps its place in the order."""
        head = Run(run.first, run.keys[: 8 * blocks], blocks, run.used, run.users, run.waiting, run.receipt)
        run.keys = run.keys[8 * blocks :]
        run.blocks -= blocks
        run.first = memoryview(run.keys).cast("Q")[0]
        self.runs[head.first] = head
        self.runs[run.first] = run
        return head

    def _rest(self, runs: list[Run]) -> None:
        """Join neighbouring runs, given deepest first, as the most recent."""
        if not runs:
            return
        head = runs[-1]
        if len(runs) > 1:
            head.keys = b"".join([run.keys for run in reversed(runs)])
            head.blocks = len(head.keys) // 8
            for run in runs[:-1]:
                del self.runs[run.first]
        self._idle[head] = None

    def _drop(self, run: Run) -> None:
        del (self.runs if run.keys else self.states)[run.first]
        self.size -= run.blocks
