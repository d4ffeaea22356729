"""The approximate layer: the prompts that were sent to a target, forgotten in the engine's LRU order.

A prompt's keys lie in runs, found by their first key. A run is cut only where the prompts that use it
part, and a finished prompt joins its runs again into a few, so the work is per prompt and not per block.
A prefix is always at least as recent as what follows it. A hybrid model's states age apart from the
attention blocks, so each is an entry of its own in the same order.
"""

from collections import OrderedDict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from policies.index.keyset import agreeing
from policies.keys import Keys

FEW_RUNS = 6
"""A prompt with more also joins its runs where others part from it."""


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
    last: int
    keys: bytes
    """Packed; empty for a state, whose `first` is the key of the block that it follows."""
    blocks: int
    used: float
    users: int = 0
    """Placements in flight."""
    waiting: int = 0
    """Those of them that have shown no output yet."""
    receipt: Receipt | None = None
    forks: bool = False
    """Prompts have parted at its end, and are likely to again."""

    def parting(self, keys: Keys, start: int, stop: int) -> int:
        """Where `keys[start:stop]`, which begin as it does, leave it."""
        return agreeing(memoryview(self.keys).cast("Q"), -start, keys, start, min(stop, start + self.blocks))


class History:
    __slots__ = ("_idle", "capacity", "pinned", "runs", "size", "splits", "states")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """In blocks, as are `size` and `pinned`."""
        self.size = 0
        self.pinned = 0
        """Attention blocks in use."""
        self.splits = 0
        """While this stands, the runs that `pin` gave still cover their prompt."""
        self.runs: dict[int, Run] = {}
        self.states: dict[int, Run] = {}
        self._idle: OrderedDict[Run, None] = OrderedDict()

    def walk(self, keys: Keys, stop: int) -> list[tuple[Run, int]]:
        """The runs along `keys[:stop]`, each with the index at which the prompt leaves it."""
        path = []
        at = 0
        while at < stop and (run := self.runs.get(keys[at])):
            at = run.parting(keys, at, stop)
            path.append((run, at))
        return path

    def ends_by(self, keys: Keys, blocks: int) -> bool:
        """Whether it is plain that no run holds both the last of a prompt's first `blocks` and more."""
        at = 0
        while at < blocks and (run := self.runs.get(keys[at])):
            at += run.blocks
            if at > blocks or keys[at - 1] != run.last:
                return False
        return True

    def pin(self, keys: Keys, now: float) -> list[Run]:
        """Returns the runs that cover the prompt."""
        runs, at, stop = [], 0, len(keys)
        while at < stop:
            run = self.runs.get(first := keys[at])
            if run is None:
                run = self.runs[first] = Run(first, keys[-1], keys[at:].tobytes(), stop - at, now, 1, 1)
                self.size += stop - at
                self.pinned += stop - at
                runs.append(run)
                break
            if (end := at + run.blocks) > stop or keys[end - 1] != run.last:
                run = self._split(run, run.parting(keys, at, stop) - at)
            elif not run.users:
                del self._idle[run]
            if not run.users:
                self.pinned += run.blocks
            run.users += 1
            run.waiting += 1
            run.used = now
            runs.append(run)
            at += run.blocks
        return runs

    def pin_state(self, key: int, blocks: int, now: float) -> Run:
        state = self.states.get(key)
        if state is None:
            state = self.states[key] = Run(key, key, b"", blocks, now)
            self.size += blocks
        self._idle.pop(state, None)
        state.users += 1
        state.waiting += 1
        state.used = now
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
        below = None
        for run in states + runs[::-1]:
            run.users -= 1
            if run.users:
                continue
            if run.keys:
                self.pinned -= run.blocks
            if run.receipt is None:
                self._drop(run)
                continue
            run.used = now
            self._idle[run] = None
            if below and (not run.forks or len(runs) > FEW_RUNS) and below.receipt is run.receipt:
                self._join(run, below)
            below = run if run.keys else None
        if self.size > self.capacity:
            self.trim()

    def trim(self, blocks: int = 0) -> None:
        """Forget the oldest: `blocks` of them, or as many as are over capacity. A prompt goes tail first."""
        blocks = max(blocks, self.size - self.capacity)
        while blocks > 0 and self._idle:
            run = next(iter(self._idle))
            if run.blocks > blocks and run.keys:
                run.blocks -= blocks
                run.keys = run.keys[: 8 * run.blocks]
                run.last = memoryview(run.keys).cast("Q")[-1]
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
        for first, run in self.runs.items():
            own = memoryview(run.keys).cast("Q")
            assert (own[0], own[0], own[-1]) == (first, run.first, run.last)

    def _split(self, run: Run, blocks: int) -> Run:
        """Cut off and return the head. The tail keeps its place in the order."""
        keys = memoryview(run.keys).cast("Q")
        head = replace(run, last=keys[blocks - 1], keys=run.keys[: 8 * blocks], blocks=blocks, forks=True)
        run.first, run.keys = keys[blocks], run.keys[8 * blocks :]
        run.blocks -= blocks
        self.runs[head.first] = head
        self.runs[run.first] = run
        self.splits += 1
        return head

    def _join(self, head: Run, tail: Run) -> None:
        del self.runs[tail.first], self._idle[tail]
        head.keys += tail.keys
        head.blocks += tail.blocks
        head.last, head.forks = tail.last, tail.forks

    def _drop(self, run: Run) -> None:
        del (self.runs if run.keys else self.states)[run.first]
        self.size -= run.blocks
