"""The prefixes that requests are likely to want again: shared openings, and conversations' latest turns.

They are read off the bookings in flight a few times a second, off any request's path. Other
routers' bookings count too, so all routers come to the same list, but only one has a prefix's tokens:
the one that served it last. That settles who sends a warm-up, with nothing to agree on.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from math import exp, expm1, inf

from policies.index.recent import Recent
from policies.index.turns import TurnEnds
from policies.jobs import WARM_UP, Booking
from policies.keys import TOKEN_BYTES, Keys, Prompt
from policies.scaling.returns import SOON_SECS, ByUses, Returns
from policies.sharing import KeysPrompt
from policies.target import Target

MAX_PREFIXES = 4096
MAX_BYTES = 32 << 20
"""Both for each of the two kinds."""
MAX_AGE_SECS = 900.0
MAX_NOTED = 6
"""Bookings read from a target in one look. Past that, they are a sample."""
HEAT_SECS = 300.0
LOOSE_TOKENS = 16
"""A chat template may rewrite so many of a prompt's last tokens in the next turn."""
MOST_STALLS = 2
"""What looks like a conversation but does not grow is a shared prefix with short questions."""
EVIDENCE = 10
"""Prefixes with as many uses that it takes to judge a shared one by them."""
CONVERSATIONAL = 0.25
"""If a smaller share of its kind return, a turn earns no warm-up, so it does not keep its tokens."""


@dataclass(slots=True, eq=False)
class Prefix:
    prompt: Prompt
    """The latest that began with it."""
    adapter: str | None
    home: Target
    """Where that went."""
    ours: bool
    """Whether this router has its tokens, and not only its keys."""
    size: int
    """In bytes."""
    seen: float
    tokens: int
    common: int = 0
    """Of a conversation, the leading tokens that others have too."""
    heat: float = 0.0
    """Of a shared prefix, its hits, fading since `seen`. 0 for a conversation."""
    key: int = 0
    uses: int = 0
    """Since it came as a mostly new prompt, for as long as it does not grow; else 0."""
    stalls: int = 0
    """Turns in a row that added no block."""


class _Table(OrderedDict[int, Prefix]):
    """By the key of a block, oldest first."""

    size = 0

    def take(self, key: int | None) -> Prefix | None:
        prefix = None if key is None else self.pop(key, None)
        if prefix:
            self.size -= prefix.size
        return prefix

    def put(self, key: int, prefix: Prefix) -> None:
        self.take(key)
        self[key], prefix.key = prefix, key
        self.size += prefix.size

    def trim(self, now: float) -> None:
        while self:
            key, oldest = next(iter(self.items()))
            if len(self) <= MAX_PREFIXES and self.size <= MAX_BYTES and now - oldest.seen < MAX_AGE_SECS:
                return
            self.take(key)


class Prefixes:
    def __init__(self, *, keeps_tokens: bool = True) -> None:
        self._keeps_tokens = keeps_tokens
        self._shared, self._turns = _Table(), _Table()
        self._ends = TurnEnds()
        self._began = inf
        self._looked_at = -inf
        self._unseen: list[tuple[Booking, bool]] = []
        self._conversations = Returns()
        self._after_uses = ByUses()
        self._openings: Recent[int, int] = Recent(MAX_PREFIXES)
        """The keys in `_turns` of the prompts that were mostly new, by their `_landmark`."""

    @property
    def shared(self) -> Collection[Prefix]:
        return self._shared.values()

    def __iter__(self) -> Iterator[Prefix]:
        yield from self._shared.values()
        yield from self._turns.values()

    def latest(self, prefix: Prefix) -> Prefix:
        """A shared prefix as of its last request."""
        return self._shared.get(prefix.key, prefix) if prefix.heat else prefix

    def served(self, booking: Booking) -> None:
        """One of ours has ended. If it was quick, no look has seen it."""
        if booking.sent > self._looked_at and len(self._unseen) < MAX_NOTED:
            self._unseen.append((booking, True))

    def look(self, targets: list[Target], now: float) -> None:
        """Note what has been booked since the last look."""
        since, self._looked_at = self._looked_at, now
        news, self._unseen = self._unseen, []
        for target in targets:
            for bookings in filter(None, (target.bookings, target.mirrors)):
                latest = takewhile(
                    lambda booking: booking.sent > since, islice(reversed(bookings), MAX_NOTED)
                )
                news += ((booking, bookings is target.bookings) for booking in latest)
        for booking, ours in sorted(news, key=lambda each: each[0].sent):
            self._note(booking, ours=ours and self._keeps_tokens)
        self._shared.trim(now)
        self._turns.trim(now)

    def rate(self, prefix: Prefix, now: float) -> float:
        """Requests a second that should be expected for it."""
        kind = self._kind(prefix)
        rate = kind.chance(now - prefix.seen) / kind.gap if kind else inf
        if not prefix.heat:
            return rate
        watched = -HEAT_SECS * expm1(-max(now - self._began, SOON_SECS) / HEAT_SECS)
        return min(rate, prefix.heat * exp((prefix.seen - now) / HEAT_SECS) / watched)

    def chance(self, prefix: Prefix, now: float) -> float:
        """That it will soon be wanted."""
        kind = self._kind(prefix)
        if kind is None:
            return -expm1(-self.rate(prefix, now) * SOON_SECS)
        chance = kind.chance(now - prefix.seen)
        return chance if kind is self._conversations else -chance * expm1(-SOON_SECS / kind.gap)

    def _kind(self, prefix: Prefix) -> Returns | None:
        """Those that it is judged by; None if only its own heat can tell."""
        alike = self._after_uses.get(prefix.uses)
        if prefix.heat:
            return alike if alike and alike.uses >= EVIDENCE else None
        return alike if alike and alike.share > self._conversations.share else self._conversations

    def _note(self, booking: Booking, *, ours: bool) -> None:
        job, target, keys, now = booking.job, booking.target, booking.placement.keys, booking.sent
        if not keys or job.tenant == WARM_UP:
            return
        self._began = min(self._began, now)
        size, turns = target.cache.block_size, self._turns
        earlier = turns.take(self._ends.find(keys, turns))
        self._conversations.used()
        if earlier:
            self._conversations.returned(now - earlier.seen)

        blocks = min(booking.match.shared // size, len(keys))
        tokens = (job.prompt.length - LOOSE_TOKENS) // size * size
        stalls = earlier.stalls + 1 if earlier and tokens <= earlier.tokens else 0
        if earlier and stalls < MOST_STALLS:
            common, uses = earlier.common, self._count_use(earlier, now) if stalls else 0
        else:
            common = blocks * size
            uses = self._after_uses.count() if tokens > 2 * common else 0
            if blocks:
                self._note_shared(_prefix(booking, ours, common), keys, blocks, stalled=earlier)
            if uses and booking.tail is not None:
                self._openings.put(_landmark(keys, len(keys)), booking.tail)
            earlier, stalls = None, 0
        if booking.tail is not None and (earlier or tokens > common):
            ours = ours and max(self._conversations.share, self._after_uses.share(uses)) > CONVERSATIONAL
            self._ends.add(booking.tail, keys)
            turns.put(booking.tail, turn := _prefix(booking, ours, tokens, common))
            turn.uses, turn.stalls = uses, stalls

    def _note_shared(self, prefix: Prefix, keys: Keys, blocks: int, stalled: Prefix | None) -> None:
        key, now = keys[blocks - 1], prefix.seen
        known = self._shared.get(key)
        prefix.heat = MOST_STALLS if stalled else 1
        if known:
            prefix.heat += known.heat * exp(min(known.seen - now, 0) / HEAT_SECS)
        before = known or stalled or self._turns.take(self._openings.get(_landmark(keys, blocks)))
        prefix.uses = self._count_use(before, now)
        self._shared.put(key, prefix)

    def _count_use(self, before: Prefix | None, now: float) -> int:
        return self._after_uses.count(before.uses, now - before.seen) if before and before.uses else 0


def _landmark(keys: Keys, blocks: int) -> int:
    """A key in the later half of the first `blocks`, which most prefixes that are nearly as long pick too."""
    return keys[(1 << (blocks.bit_length() - 1)) - 1]


def _prefix(booking: Booking, ours: bool, tokens: int, common: int = 0) -> Prefix:
    prompt, keys, target = booking.job.prompt, booking.placement.keys, booking.target
    size = keys.itemsize * len(keys)
    if ours:
        size += TOKEN_BYTES * prompt.length
    else:
        prompt = KeysPrompt(prompt.length, prompt.exact_length, target.cache.block_size, keys)
    return Prefix(prompt, booking.job.adapter, target, ours, size, booking.sent, tokens, common)
