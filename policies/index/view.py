"""One target's cache as the router sees it: exact from events, approximate from its own placements.

This is how it is kept up and checked; `matching` is how it is read.
"""

from collections.abc import Iterator

from msgspec import Struct

from policies.index.history import History, Receipt, Run
from policies.index.matching import NO_KEYS, Match, Matcher, match_all
from policies.index.tails import Tails
from policies.index.trust import Cause
from policies.index.updates import Layout, Tier, Update
from policies.keys import Keys, Prompt, TokenPrompt

__all__ = ["CacheView", "Match", "Placement", "match_all"]

GRACE_SECS = 2.0
"""How long a computed prompt's events may take."""
UNKNOWN_CAPACITY = 1_000_000
"""Tokens remembered for a replica that does not report its capacity."""
MAX_AWAITED = 4096
STATE_BLOCKS = 3
"""Blocks that a hybrid model's state takes, until events tell: Qwen3.5 and 3.6 have three state groups."""


class Placement(Struct, eq=False):
    """A prompt in flight on a target."""

    history: History | None = None
    """Where it is pinned; None once released."""
    keys: Keys = NO_KEYS
    runs: list[Run] = []
    splits: int = 0
    """`History.splits` when `runs` were found."""
    states: list[Run] = []
    receipt: Receipt | None = None
    told_keys: Keys = NO_KEYS
    lookahead: int = 0
    told: int = 0
    """Its keys as events cut them, and how many they should announce."""
    is_news: bool = False
    """Whether their silence would count against them."""
    hit: int = 0
    hit_key: int = 0
    """The GPU hit that events promised, in tokens, and its last key."""
    stores: int = 0
    evictions: int = 0
    window: int = 0
    """The counts of `Holdings` and `Trust` when it was placed."""
    deadline: float = 0.0


class CacheView(Matcher):
    __slots__ = ("_awaited", "_layout", "_listening", "_overdue", "capacity", "pinned")

    def __init__(self) -> None:
        super().__init__()
        self.capacity = 0
        """Tokens that the GPU cache holds; 0 until the replica has said."""
        self.pinned = 0
        """Distinct prompt tokens of the placements in flight."""
        self._layout: Layout | None = None
        self._listening = True
        self._history.capacity = UNKNOWN_CAPACITY // self.block_size
        self._awaited: dict[int, Placement] = {}
        """By last key, in order of deadline."""
        self._overdue: dict[int, Receipt] = {}

    def configure(self, block_size: int, capacity: int, *, hybrid: bool = False, match_unit: int = 0) -> None:
        """Take what the replica reports about itself. A layout from events outranks it."""
        self.capacity = max(capacity, 0)
        if not 0 < match_unit < block_size:
            self._tails = None
        elif not self._tails or (self._tails.block_size, self._tails.unit) != (block_size, match_unit):
            self._tails = Tails(block_size, match_unit)
        if self._layout:
            block_size, hybrid = self.block_size, self.hybrid
        self._shape(block_size if block_size > 0 else self.block_size, hybrid)

    def apply(self, update: Update) -> None:
        """Take news from the target's events."""
        holdings = self._holdings
        if update.reset:
            self._listening = True
            self._drop_events()
            if update.complete:  # the cache was emptied; a snapshot is not complete until its end
                self._history.forget()
        elif not self._listening:
            return
        if update.layout:
            self._layout = update.layout
            if update.layout.lookahead != self._lookahead:
                self._lookahead = update.layout.lookahead
                self._stop_awaiting()
            holdings.arrange(update.layout)
            self._shape(update.layout.block_size, bool(holdings.sparse))
        evictions = holdings.evictions
        for change in update.changes:
            holdings.change(change)
        if self._fork not in holdings.sole.whole:
            self._fork = 0
        if self._awaited or self._overdue:
            self._find_announced(update)
        if update.complete is not None:
            self.complete = update.complete
        # Without a full-attention group, events do not list the tokens that name their blocks.
        self.exact = self._layout is None or bool(holdings.full)
        if holdings.evictions > evictions:
            self._follow_evictions()

    def lose_events(self) -> None:
        """The feed has stopped: answer from placements until it starts again with a reset."""
        self._listening = self.exact = False
        self._layout = None
        self._drop_events()

    def forget(self) -> None:
        """The engine has restarted or was flushed: it holds nothing."""
        complete = self.complete
        self._drop_events()
        self._history.forget()
        self.complete = complete

    def blocks(self) -> dict[Tier, int]:
        """Blocks held in each tier: by events, or else by placements."""
        if self.exact:
            return {tier: self._holdings.blocks[tier] for tier in Tier}
        return dict.fromkeys(Tier, 0) | {Tier.GPU: self._history.size}

    def place(self, prompt: Prompt, now: float, expected: Match | None = None) -> Placement:
        """The prompt is on its way there, and counts as cached from now on.

        `expected` saves working out its match again.
        """
        if self._awaited:
            self.tick(now)
        history, keys = self._history, prompt.keys(self.block_size)
        if self.exact or self.hybrid:
            expected = expected or self.match(prompt)
        self._fork = 0
        placement = Placement(history, keys, history.pin(keys, now), history.splits, [])
        if expected and self.hybrid:
            self._plan_states(placement, prompt, expected, now)
        if expected and self.exact:
            self._expect_events(placement, prompt, expected)
        if history.size > history.capacity:
            history.trim()
        self.pinned = history.pinned * self.block_size
        return placement

    def prefilled(self, placement: Placement, now: float) -> None:
        """Its first output has come, so it is no longer `pending`."""
        history = self._history
        if placement.history is history and placement.receipt is None:
            if placement.splits != history.splits:
                placement.runs, placement.splits = history.pinned_runs(placement.keys), history.splits
            self._settle(placement, placement.runs, now)

    def release(self, placement: Placement, now: float, *, computed: bool) -> None:
        """It has ended. What was never `computed` (refused, unreachable) is not remembered."""
        history = self._history
        if placement.history is not history:
            return
        placement.history, self._fork = None, 0
        runs = placement.runs if placement.splits == history.splits else history.pinned_runs(placement.keys)
        if placement.receipt:
            if runs and runs[-1].receipt is placement.receipt:
                for run in runs:  # others have since signed for the prefix; one receipt lets the runs join
                    run.receipt = placement.receipt
        elif computed:
            self._settle(placement, runs, now)
        else:
            for run in runs + placement.states:
                run.waiting -= 1
        if placement.told and computed:
            self._weigh(placement, now)
        history.unpin(runs, placement.states, now)
        self.pinned = history.pinned * self.block_size

    def next_evicted(self, tokens: int) -> Iterator[tuple[int, float]]:
        """(tokens, last used) of what `tokens` new ones would push off the GPU, oldest first."""
        history, size = self._history, self.block_size
        used = max(history.size, self._holdings.blocks[Tier.GPU]) if self.exact else history.size
        tokens -= max(history.capacity - used, 0) * size
        for run in history.oldest():
            if tokens <= 0:
                return
            if run.keys:
                yield min(run.blocks * size, tokens), run.used
            tokens -= run.blocks * size

    def check(self, expected: Match, prompt: Prompt, cached_tokens: int, now: float) -> None:
        """Compare an expected hit with the one that the replica reported."""
        self.tick(now)
        if not (self.exact and self.complete):
            return
        size = self.block_size
        keys, told = self._told(prompt, prompt.keys(size), expected.gpu // size)
        if not told:
            return
        # Some engines recompute one block more, such as older vLLM under speculation.
        if cached_tokens >= (told - 1) * size and (cached_tokens or told == 1):
            if cached_tokens:
                self.trust.hit()
            return
        needed = [min(blocks, told) for blocks, _ in self._holdings.sparse]
        suspects = {told - 1, max(cached_tokens, 0) // size, *(told - blocks for blocks in needed)}
        if not self._holdings.on_gpu(keys[told - 1]):  # evicted while it queued, or never the events' word
            return
        if any(self._holdings.evicted(keys[index]) for index in suspects):
            return
        if self.trust.missed(cached_tokens < told * size // 4, now):
            self._drop_stale()

    def check_counters(self, hit_tokens: float, now: float) -> None:
        """Compare with the replica's running total of GPU hits, for traffic that reports no usage."""
        self.tick(now)
        if self.trust.counted(hit_tokens, now):
            self._drop_stale()

    def tick(self, now: float) -> None:
        """Stop waiting for events that are overdue. `place` and the checks do this too."""
        awaited = self._awaited
        while awaited:
            key, placement = next(iter(awaited.items()))
            if placement.deadline > now and len(awaited) < MAX_AWAITED:
                return
            del awaited[key]
            receipt = placement.receipt
            assert receipt
            receipt.awaited, receipt.missed = False, self._epoch
            receipt.named = self._holdings.leading(placement.told_keys, placement.told)
            self._overdue[key] = receipt
            if len(self._overdue) > MAX_AWAITED:
                del self._overdue[next(iter(self._overdue))]
            if placement.is_news and placement.deadline <= now and placement.history is None:
                self.trust.unannounced(self._holdings.stores > placement.stores, now)

    def check_integrity(self) -> None:
        """For tests: raises `AssertionError` if the tables contradict each other."""
        self._holdings.check_integrity()
        self._history.check_integrity()
        assert self.pinned == self._history.pinned * self.block_size
        assert all(placement.receipt and placement.receipt.awaited for placement in self._awaited.values())

    def _plan_states(self, placement: Placement, prompt: Prompt, expected: Match, now: float) -> None:
        """vLLM keeps a state at a prompt's end and where it leaves a known prefix; a hit renews one."""
        size = self.block_size
        blocks = sum(needed for needed, _ in self._holdings.sparse) or STATE_BLOCKS
        end = min((prompt.length - max(self._lookahead, 1)) // size, len(placement.keys))
        for boundary in sorted({expected.cached // size, expected.shared // size, end}):
            if 0 < boundary <= end:
                placement.states.append(self._history.pin_state(placement.keys[boundary - 1], blocks, now))
        if self._tails and self._tails.block_size == size and isinstance(prompt, TokenPrompt):
            key = self._tails.add(prompt, placement.keys, prompt.length - max(self._lookahead, 1))
            if key:
                placement.states.append(self._history.pin_state(key, blocks + 1, now))

    def _expect_events(self, placement: Placement, prompt: Prompt, expected: Match) -> None:
        keys, told = self._told(prompt, placement.keys, len(placement.keys))
        placement.told_keys, placement.told, placement.lookahead = keys, told, self._lookahead
        placement.stores, placement.evictions = self._holdings.stores, self._holdings.evictions
        # Another router's placement comes with no word of when it really ran.
        if told and self.complete and isinstance(prompt, TokenPrompt):
            size, hit = self.block_size, expected.gpu
            placement.is_news = expected.shared < (told - 1) * size or told == 1
            if size <= hit <= told * size:
                placement.hit, placement.hit_key = hit, keys[hit // size - 1]
                placement.window = self.trust.window

    def _settle(self, placement: Placement, runs: list[Run], now: float) -> None:
        """The prompt has been computed."""
        key = placement.told and placement.told_keys[placement.told - 1]
        earlier = self._awaited.get(key)
        receipt = placement.receipt = (earlier and earlier.receipt) or Receipt()
        for run in runs + placement.states:
            run.waiting -= 1
            run.receipt = receipt
        if not (key and self.exact) or earlier or placement.lookahead != self._lookahead:
            return
        holdings = self._holdings
        if holdings.on_gpu(key) or holdings.evicted(key, placement.evictions):
            self._announce(placement)
        else:
            receipt.awaited = True
            placement.deadline = now + GRACE_SECS
            self._awaited[key] = placement

    def _weigh(self, placement: Placement, now: float) -> None:
        """Take a served prompt as evidence. Not sooner: with no stream, `prefilled` is a guess."""
        holdings, hit_key = self._holdings, placement.hit_key
        if hit_key and holdings.on_gpu(hit_key) and not holdings.evicted(hit_key, placement.evictions):
            self.trust.expect(placement.hit, placement.window)
        if placement.is_news and placement.receipt and placement.receipt.missed == self._epoch:
            self.trust.unannounced(holdings.stores > placement.stores, now)

    def _find_announced(self, update: Update) -> None:
        for change in update.changes:
            if not change.present:
                continue
            for key in self._awaited.keys() & change.keys:
                self._announce(self._awaited.pop(key))
            if self._overdue:
                for key in self._overdue.keys() & change.keys:
                    receipt = self._overdue.pop(key)
                    receipt.missed, receipt.epoch = 0, self._epoch if self.complete else 0

    def _announce(self, placement: Placement) -> None:
        assert placement.receipt
        placement.receipt.awaited = False
        # Incomplete events can name a prompt's end and not its start.
        if self.complete or self._holdings.leading(placement.told_keys, placement.told) == placement.told:
            placement.receipt.epoch = self._epoch
        if placement.is_news or (self.trust.cause and not self.complete):
            self.trust.announced()

    def _follow_evictions(self) -> None:
        """Generated tokens and other clients fill the cache too, so the engine evicts sooner than we do."""
        history = self._history
        while not self._lookahead and (run := next(history.oldest(), None)):
            if not (run.receipt and run.receipt.epoch == self._epoch) or self._holdings.on_gpu(run.first):
                return
            history.trim(run.blocks)

    def _shape(self, block_size: int, hybrid: bool) -> None:
        if block_size != self.block_size:
            self.block_size = block_size
            self._history = History(0)  # its keys were cut to another size
            self._stop_awaiting()
            self.pinned = 0
        self.hybrid, self._fork = hybrid, 0
        self._history.capacity = (self.capacity or UNKNOWN_CAPACITY) // block_size
        self._history.trim()

    def _drop_events(self) -> None:
        self._holdings.clear()
        self._stop_awaiting()
        self._epoch += 1
        self.complete, self._fork = False, 0
        self.trust.restart()

    def _drop_stale(self) -> None:
        """What events said so far is wrong. Those to come are taken as after a late attach."""
        self._drop_events()
        if self.trust.cause is Cause.SILENT_RESET:
            stale = [run for run in self._history.oldest() if run.used < self.trust.stale_since]
            self._history.trim(sum(run.blocks for run in stale))

    def _stop_awaiting(self) -> None:
        for placement in self._awaited.values():
            assert placement.receipt
            placement.receipt.awaited = False
        self._awaited.clear()
        self._overdue.clear()
