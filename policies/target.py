"""A routing target: one engine (a server's data-parallel rank) for one boot, and the load on it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import exp, inf
from typing import NamedTuple

from policies.index.view import CacheView
from policies.jobs import SERVED, Booking, Outcome
from policies.keys import Prompt
from policies.learning.pace import Pace

INTAKE_SECS = 300.0
FALL = 0.02
"""Of the cache."""
FOREIGN_CONTEXT = 1000
"""Assumed for a request that we know nothing of."""


class Gauges(NamedTuple):
    """A scrape of the engine's own metrics, which also count load that did not come through us."""

    running: int
    waiting: int
    cache_usage: float


IDLE = Gauges(0, 0, 0.0)


class Want(NamedTuple):
    """A job that a router holds for a target. The lesser is the more urgent."""

    priority: int
    late: bool
    rank: float
    tokens: int
    """The room that it needs."""


@dataclass(slots=True, eq=False)
class Target:
    url: str
    rank: int | None = None
    """Set on a data-parallel server."""
    available: bool = True
    """Healthy and not draining. After a change, the driver polls the pool."""
    max_length: int | None = None
    adapters: frozenset[str] = frozenset()
    """LoRA adapters that it can serve."""
    active_adapters: frozenset[str] = frozenset()
    """Those in its GPU's slots now."""
    cache: CacheView = field(default_factory=CacheView)

    bookings: dict[Booking, None] = field(default_factory=dict)
    """This router's requests in flight, oldest first."""
    mirrors: dict[Booking, None] = field(default_factory=dict)
    """Those of the other routers."""
    prefilling: dict[Booking, None] = field(default_factory=dict)
    """Those of both kinds that have shown no output and are not yet taken to be decoding."""
    prefill_tokens: int = 0
    """Their uncached prompt tokens."""
    foreign: int = 0
    """Requests in the engine that no router has told of."""
    sequences: int = 0
    context: int = 0
    """Sequences in flight and their prompt tokens, whoever sent them."""
    busy_until: float = -inf
    """When its prefills should be done."""
    prefilled_at: float = -inf
    """When it last showed a first output."""
    worked: float = 0.0
    """Seconds of prefill ever booked."""
    intake: float = 0.0
    """Tokens that it has lately added to its cache."""
    overhead: float = 0.0
    """Cache in use beyond the prompts that we know of, in tokens: replies, states and foreign requests."""
    gauges: Gauges = IDLE
    """The latest scrape."""
    wants: Sequence[Want] = ()
    """Those of the other routers."""

    prefill_pace: Pace = field(default_factory=Pace)
    decode_pace: Pace = field(default_factory=Pace)
    fetch_pace: Pace = field(default_factory=Pace)
    witness: Booking | None = None
    """A stream that has seen only decode steps since `witness_since`, when it had `witness_tokens`."""
    witness_since: float = 0.0
    witness_tokens: int = 0
    _scraped_at: float | None = None
    _unexplained: int = 0
    _most: float = -inf

    @property
    def name(self) -> str:
        return self.url if self.rank is None else f"{self.url}@{self.rank}"

    @property
    def load(self) -> int:
        """Requests in flight, from all routers."""
        return len(self.bookings) + len(self.mirrors)

    def in_flight(self, prompt: Prompt) -> int:
        """Leading tokens that the prompt shares with a request in flight, and so needs no memory for."""
        block_size = self.cache.block_size
        keys = prompt.keys(block_size)
        best = 0
        for booking in (*self.bookings, *self.mirrors):
            other = booking.placement.keys
            end = min(len(keys), len(other))
            if best < end and keys[best] == other[best]:
                best = bisect_left(range(end), True, best, key=lambda i: keys[i] != other[i])
        return best * block_size

    def start(self, booking: Booking, now: float, *, mirror: bool = False) -> None:
        job = booking.job
        (self.mirrors if mirror else self.bookings)[booking] = self.prefilling[booking] = None
        self.prefill_tokens += booking.new_tokens
        self.intake += booking.new_tokens
        self.sequences += job.sequences
        self.context += job.prompt.length + job.extra_tokens
        self.busy_until = booking.due = (self.busy_until if self.busy_until > now else now) + booking.work
        self.worked = booking.worked = self.worked + booking.work
        self.witness = None

    def prefilled(self, booking: Booking, now: float) -> None:
        booking.first_output = self.prefilled_at = now
        self.cache.prefilled(booking.placement, now)
        if booking in self.prefilling:
            self._stop_prefilling(booking, now)
        if not self.prefilling and booking.job.sequences == 1 and booking in self.bookings:
            self.witness, self.witness_since, self.witness_tokens = booking, now, 1

    def finish(self, booking: Booking, outcome: Outcome, now: float) -> None:
        job = booking.job
        del (self.bookings if booking in self.bookings else self.mirrors)[booking]
        if booking in self.prefilling:
            self._stop_prefilling(booking, now)
        self.sequences -= job.sequences
        self.context -= job.prompt.length + job.extra_tokens
        if self.witness is booking:
            self.witness = None
        computed = booking.first_output is not None or outcome is SERVED
        self.cache.release(booking.placement, now, computed=computed)

    def assume_prefilled(self, now: float) -> None:
        """A reply that is not streamed never shows that its prefill is over, so we go by the clock.

        Not for the newest while the engine says that some wait: their memory has yet to be taken.
        """
        admitted = islice(self.prefilling, max(0, len(self.prefilling) - self.gauges.waiting))
        for booking in [b for b in admitted if not b.job.streamed and b.due <= now]:
            del self.prefilling[booking]
            self.prefill_tokens -= booking.new_tokens

    def observe(self, gauges: Gauges, now: float) -> None:
        elapsed = 0.0 if self._scraped_at is None else max(0.0, now - self._scraped_at)
        self.gauges, self._scraped_at = gauges, now
        self.cache.tick(now)
        self.assume_prefilled(now)
        self.intake *= exp(-elapsed / INTAKE_SECS)
        if not self.bookings:
            for pace in (self.prefill_pace, self.decode_pace, self.fetch_pace):
                pace.fade(elapsed)

        # A scrape is a little stale, so only what two in a row leave unexplained is foreign.
        unexplained = max(0, gauges.running + gauges.waiting - (self.sequences - self.foreign))
        change = min(unexplained, self._unexplained) - self.foreign
        self._unexplained = unexplained
        self.foreign += change
        self.sequences += change
        self.context += change * FOREIGN_CONTEXT

        # Prompts on their way are pinned in our books, and only in part in the engine's.
        least = gauges.cache_usage * self.cache.capacity - self.cache.pinned
        most = least + sum(booking.job.prompt.length for booking in self.prefilling)
        # A request may have ended before we hear of it, so a steep fall needs a second scrape too.
        self.overhead = min(max(self.overhead, least), max(most, self._most - FALL * self.cache.capacity))
        self._most = most

    def _stop_prefilling(self, booking: Booking, now: float) -> None:
        prefilling = self.prefilling
        del prefilling[booking]
        self.prefill_tokens -= booking.new_tokens
        if not prefilling:
            self.busy_until = now
        elif booking.first_output is None:
            if (left := booking.due - now) > 0:
                self.busy_until -= left if left < booking.work else booking.work
        else:
            # The engine takes prompts in order, so what was booked after this one is what is left.
            self.busy_until = now + self.worked - booking.worked
