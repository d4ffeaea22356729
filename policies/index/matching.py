"""A prompt's expected hit on one target, from both layers of its index.

Events answer for every prompt that they can. A placement answers for its prompt:
- while it is in flight, and after that while its events are on their way;
- past the point where events stopped naming it, as long as they still hold all before that point.
  That is `exact_length`, or where it turned out that our tokens are not the engine's;
- while events are absent or incomplete, unless they announced that very prompt.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

from policies.index.exact import Holdings
from policies.index.history import History, Receipt
from policies.index.tails import Tails
from policies.index.trust import Trust
from policies.index.updates import Tier
from policies.keys import Keys, Prompt, TokenPrompt


class _Parts(NamedTuple):
    gpu: int
    host: int
    disk: int
    pending: int
    """Not cached yet, but a request in flight there is about to compute it."""
    shared: int
    """The whole prefix held as attention blocks. On a hybrid model this can exceed `cached`."""
    cached: int
    """The first four together: what the engine should report as `cached_tokens`."""


class Match(_Parts):
    """A prompt's expected hit on one target, in tokens. Each part continues where the one before ends."""

    __slots__ = ()

    def __new__(cls, gpu: int = 0, host: int = 0, disk: int = 0, pending: int = 0, shared: int = 0) -> Self:
        return super().__new__(cls, gpu, host, disk, pending, shared, gpu + host + disk + pending)

    def __getnewargs__(self) -> tuple[int, ...]:
        return self[:5]


_MISS = Match()
NO_KEYS: Keys = array("Q")
_make = tuple.__new__  # a third of the cost of calling `Match`


class Holder(Protocol):
    @property
    def cache(self) -> Matcher: ...


def match_all(targets: Iterable[Holder], prompt: Prompt) -> list[Match]:
    """As `match` on each cache. Most hold the same as one before, which is quicker to confirm.

    That `usual` hit ends with the key `last`, and the prompt goes on with `following`.
    """
    matches: list[Match] = []
    size = lookahead = exact = last = following = 0
    usual = _MISS
    for target in targets:
        view = target.cache
        if (
            last
            and (view._fork == last or view._find_fork(prompt, usual.gpu, last))
            and following not in view._history.runs
            and not view._holdings.sole.position(following)
        ):
            matches.append(usual)
            continue
        if view.block_size != size or view.exact is not exact or (exact and view._lookahead != lookahead):
            size, lookahead, exact = view.block_size, view._lookahead, view.exact
            keys, stop, told_keys, told = view._cut(prompt)
            first = keys[0] if stop else 0
        if not (told or first in view._history.runs or view._tails):
            matches.append(_MISS)
            continue
        matches.append(match := view._match(prompt, keys, stop, told_keys, told))
        if told and not (lookahead or view._tails) and 0 < match.gpu == match.shared < told * size:
            usual, last, following = match, keys[match.gpu // size - 1], keys[match.gpu // size]
    return matches


class Matcher:
    """The half of `CacheView` that reads. Lengths are in blocks until they enter a `Match`.

    A match on a large fleet mostly waits for memory, so what it touches is kept in slots.
    """

    __slots__ = (
        "_epoch",
        "_fork",
        "_history",
        "_holdings",
        "_lookahead",
        "_tails",
        "block_size",
        "complete",
        "exact",
        "hybrid",
        "trust",
    )

    def __init__(self) -> None:
        self.block_size = 16
        self.exact = False
        """Whether events are answering."""
        self.complete = False
        """Whether they tell the whole cache."""
        self.hybrid = False
        """Whether a hit needs a state or window as well as the attention blocks."""
        self.trust = Trust()
        self._lookahead = 0
        self._epoch = 1
        """Counts the times that events started afresh."""
        self._holdings = Holdings()
        self._history = History(0)
        self._tails: Tails | None = None
        self._fork = 0
        """Ends a prefix that is a plain hit: events hold it whole, and no run of placements straddles it."""

    def match(self, prompt: Prompt) -> Match:
        keys, stop, told_keys, told = self._cut(prompt)
        return self._match(prompt, keys, stop, told_keys, told)

    def _cut(self, prompt: Prompt) -> tuple[Keys, int, Keys, int]:
        """The prompt's keys and how many can hit, and then the same as `_told`."""
        keys = prompt.keys(self.block_size)
        stop = len(keys)
        # The engine always computes the last token, to have something to sample from.
        if stop * self.block_size >= prompt.length:
            stop = max(prompt.length - 1, 0) // self.block_size
        told_keys, told = self._told(prompt, keys, stop) if self.exact else (keys, 0)
        return keys, stop, told_keys, told

    def _match(self, prompt: Prompt, keys: Keys, stop: int, told_keys: Keys, told: int) -> Match:
        runs = self._history.runs
        run = runs.get(keys[0]) if stop else None

        # Blocks that placements say are computed, that they can vouch for, and that are being computed.
        at = computed = shared = coming = unnamed = named = 0
        while run:
            end = at + run.blocks
            at = end if end <= stop and keys[end - 1] == run.last else run.parting(keys, at, stop)
            if run.waiting:
                coming = at
            if receipt := run.receipt:
                computed = at
                if not told or (receipt.epoch != self._epoch and self._vouches(receipt)):
                    shared = at
                elif receipt.missed == self._epoch:
                    unnamed, named = at, receipt.named
            run = runs.get(keys[at]) if at < stop else None

        holdings = self._holdings
        if shared < told:
            start, shared = shared, told
            for held in holdings.gpu:
                shared = held.reach(told_keys, start, shared, at)
        if shared < computed:
            if named <= shared < unnamed:
                shared = unnamed
            if told <= shared and prompt.exact_length < prompt.length:
                shared = computed
        if self.hybrid or holdings.deepest or self._tails:
            match = self._by_tiers(keys, told_keys, told, shared, computed, coming)
            return self._with_tail(match, prompt, keys, self._tails) if self._tails else match
        gpu = shared * self.block_size
        cached = coming * self.block_size if coming > shared else gpu
        return _make(Match, (gpu, 0, 0, cached - gpu, cached, cached)) if cached else _MISS

    def _find_fork(self, prompt: Prompt, tokens: int, last: int) -> bool:
        """Make `last` the `_fork` if it can be. It is the key at the end of the prompt's first `tokens`."""
        if last not in self._holdings.sole.whole or self.hybrid or self._tails:
            return False
        if self._history.ends_by(prompt.keys(self.block_size), tokens // self.block_size):
            self._fork = last
        return self._fork == last

    def _by_tiers(
        self, keys: Keys, told_keys: Keys, told: int, shared: int, computed: int, coming: int
    ) -> Match:
        """The hit, where that is not simply the attention blocks on the GPU."""
        size, holdings = self.block_size, self._holdings
        gpu = shared
        if self.hybrid and shared:  # the last boundary that has its states on the GPU
            gpu = holdings.resumable(told_keys, 0, min(shared, told), 0) if holdings.sparse else 0
            if gpu < shared and gpu < computed:
                gpu = self._last_state(keys, gpu, min(shared, computed), told, pending=False)
        host = disk = gpu
        if holdings.deepest and gpu < told:
            shared, host = holdings.offloaded(told_keys, shared, gpu, told, Tier.HOST)
            disk = host
            if holdings.deepest is Tier.DISK:
                shared, disk = holdings.offloaded(told_keys, shared, host, told, Tier.DISK)
        cached = disk
        if coming > disk:
            cached = self._last_state(keys, disk, coming, told, pending=True) if self.hybrid else coming
            shared = max(shared, coming)
        gpu, host, disk, cached = gpu * size, host * size, disk * size, cached * size
        return _make(Match, (gpu, host - gpu, disk - host, cached - disk, shared * size, cached))

    def _told(self, prompt: Prompt, keys: Keys, stop: int) -> tuple[Keys, int]:
        """The prompt's keys as events cut them, and how many of the first `stop` events can speak for."""
        size, ahead = self.block_size, self._lookahead
        if ahead:
            keys = prompt.keys(size, ahead) if isinstance(prompt, TokenPrompt) else NO_KEYS
            return keys, max(min(stop, len(keys), (prompt.exact_length - ahead) // size), 0)
        told = prompt.exact_length // size
        return keys, told if told < stop else stop if stop > 0 else 0

    def _vouches(self, receipt: Receipt) -> bool:
        return receipt.awaited or (receipt.epoch != self._epoch and not self.complete)

    def _last_state(self, keys: Keys, start: int, stop: int, told: int, pending: bool) -> int:
        """The last boundary in (`start`, `stop`] where a placement left a state or will, or `start`."""
        states = self._history.states
        for end in range(stop, start, -1):
            if state := states.get(keys[end - 1]):
                if pending and state.waiting:
                    return end
                receipt = state.receipt
                if receipt and (end > told or receipt.missed == self._epoch or self._vouches(receipt)):
                    return end
        return start

    def _with_tail(self, match: Match, prompt: Prompt, keys: Keys, tails: Tails) -> Match:
        size = self.block_size
        if tails.block_size != size or not isinstance(prompt, TokenPrompt):
            return match
        for blocks in range(match.shared // size, match.cached // size - 1, -1):
            for tokens, key in tails.after(prompt, keys, blocks):
                if state := self._history.states.get(key):
                    cached = blocks * size + tokens
                    shared = max(match.shared, cached)
                    if state.receipt and match.gpu == match.cached:
                        return Match(cached, shared=shared)
                    if state.waiting:
                        return Match(*match[:3], match.pending + cached - match.cached, shared)
        return match
