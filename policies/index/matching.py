"""A prompt's expected hit on one target, from both layers of its index.

Events answer for every prompt that they can. A placement answers for its prompt:
- while it is in flight, and after that while its events are on their way;
- past the point where events stopped naming it, as long as they still hold all before that point.
  That is `exact_length`, or where it turned out that our tokens are not the engine's;
- while events are absent or incomplete, unless they announced that very prompt.
"""

from array import array
from typing import NamedTuple

from policies.index.exact import Holdings
from policies.index.history import History, Receipt
from policies.index.tails import Tails
from policies.index.trust import Trust
from policies.index.updates import Tier
from policies.keys import Keys, Prompt, TokenPrompt


class Match(NamedTuple):
    """A prompt's expected hit on one target, in tokens. Each part continues where the one before ends."""

    gpu: int = 0
    host: int = 0
    disk: int = 0
    pending: int = 0
    """Not cached yet, but a request in flight there is about to compute it."""
    shared: int = 0
    """The whole prefix held as attention blocks. On a hybrid model this can exceed `cached`."""
    last_used: float | None = None
    """When the deepest matched block was last placed, if we placed it."""

    @property
    def cached(self) -> int:
        """What the engine should report as `cached_tokens`."""
        return self.gpu + self.host + self.disk + self.pending


_MISS = Match()
NO_KEYS: Keys = array("Q")
_make = tuple.__new__  # a third of the cost of calling `Match`


class Matcher:
    """The half of `CacheView` that changes nothing. Lengths are in blocks until they enter a `Match`."""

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

    def match(self, prompt: Prompt) -> Match:
        size, length, holdings = self.block_size, prompt.length, self._holdings
        keys = prompt.keys(size)
        if not (self.exact or self._tails or (keys and keys[0] in self._history.runs)):
            return _MISS
        # The engine always computes the last token, to have something to sample from.
        stop = (length - 1) // size
        if stop > len(keys):
            stop = len(keys)
        told_keys, told = self._told(prompt, keys, stop)

        # Blocks that placements say are computed, that they can vouch for, and that are being computed.
        computed = vouched = coming = unnamed = named = 0
        path = self._history.walk(keys, stop)
        for run, end in path:
            if run.waiting:
                coming = end
            if receipt := run.receipt:
                computed = end
                if not told or (receipt.epoch != self._epoch and self._vouches(receipt)):
                    vouched = end
                elif receipt.missed == self._epoch:
                    unnamed, named = end, receipt.named

        shared = vouched
        if shared < told and holdings.gpu:
            shared = told
            for held in holdings.gpu:
                shared = held.reach(told_keys, vouched, shared)
        if named <= shared < unnamed:
            shared = unnamed
        if told <= shared < computed and prompt.exact_length < length:
            shared = computed
        if not (shared or coming or holdings.deepest or self._tails):
            return _MISS

        gpu = self._resumable(keys, told_keys, shared, computed, told) if self.hybrid else shared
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

        # A hit past the last run is what was generated after that prompt.
        last_used = None
        for run, end in path:
            last_used = run.used
            if end >= (cached or shared):
                break
        parts = (gpu * size, (host - gpu) * size, (disk - host) * size, (cached - disk) * size)
        match = _make(Match, (*parts, shared * size, last_used))
        return self._with_tail(match, prompt, keys, self._tails) if self._tails else match

    def _told(self, prompt: Prompt, keys: Keys, stop: int) -> tuple[Keys, int]:
        """The prompt's keys as events cut them, and how many of the first `stop` events can speak for."""
        if not self.exact:
            return keys, 0
        size, ahead = self.block_size, self._lookahead
        if ahead:
            keys = prompt.keys(size, ahead) if isinstance(prompt, TokenPrompt) else NO_KEYS
            return keys, max(min(stop, len(keys), (prompt.exact_length - ahead) // size), 0)
        told = prompt.exact_length // size
        return keys, told if told < stop else stop if stop > 0 else 0

    def _vouches(self, receipt: Receipt) -> bool:
        return receipt.awaited or (receipt.epoch != self._epoch and not self.complete)

    def _resumable(self, keys: Keys, told_keys: Keys, shared: int, computed: int, told: int) -> int:
        """The last boundary within `shared` that has its states on the GPU."""
        known = self._holdings.resumable(told_keys, 0, min(shared, told), 0) if self._holdings.sparse else 0
        return self._last_state(keys, known, min(shared, computed), told, pending=False)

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
                    longer = match._replace(shared=max(match.shared, cached))
                    if state.receipt and match.gpu == match.cached:
                        return longer._replace(gpu=cached)
                    if state.waiting:
                        return longer._replace(pending=match.pending + cached - match.cached)
        return match
