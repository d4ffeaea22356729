"""Warm-ups: requests of our own that put a prefix in a cache before a client needs it there.

A target that joins gets the hottest shared prefixes, and the live conversations that no cache has room for.
When one leaves, the others get what only it held. Warm-ups use spare time alone: a target has one at a
time, only while it has no other prefill, and in slices, so that a client never waits long behind one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import nlargest
from math import inf

from policies.jobs import WARM_UP, Booking, Job, Outcome
from policies.keys import Prompt
from policies.pool import Pool
from policies.scaling.prefixes import Prefix, Prefixes
from policies.scaling.worth import held
from policies.scheduler.slices import BEYOND
from policies.target import Target

WARM_SECS = 60.0
"""How long after a change warm-ups may begin."""
MOST_OF_CACHE = 0.5
"""That they may fill."""
LIKELY = 0.25
"""The chance of being wanted soon that earns a warm-up."""
STRAYING = 0.25
"""Of the requests for a prefix that another target holds, those that a new one should expect."""
HEADROOM, HYBRID_HEADROOM = 0.1, 0.33
"""Of a cache, kept for the load that a target takes over. On a hybrid model that also leaves states."""
MOST_PLANNED = 512
SLICE = 0.015
"""Of the TTFT target."""
GROWTH = 1 / 16
"""A slice is sent with all before it. Growing by this share keeps the total in proportion."""
LEAST_HYBRID_BLOCKS = 3
"""Each slice leaves a state behind, which takes about three blocks."""
MAX_FAILURES = 3

Cut = Callable[[Prompt, str | None, int], Prompt | None]
"""A prompt's first tokens, given its adapter; None if the driver could not send them as they were sent."""


@dataclass(slots=True)
class _Plan:
    until: float
    prefixes: list[Prefix]
    """The most urgent last."""


class Warming:
    def __init__(self, pool: Pool, prefixes: Prefixes, cut: Cut) -> None:
        self._pool, self._prefixes, self._cut = pool, prefixes, cut
        self._present: dict[Target, bool] = {}
        """Each target that has ever been available, and whether it is now."""
        self._joining: dict[Target, _Plan] = {}
        self._leaving: dict[Target, _Plan] = {}
        self._current: dict[Target, tuple[Prefix, int]] = {}
        """The prefix that each is being sent, and how far the slices have come."""
        self._flying: set[Target] = set()
        self._failures: dict[Target, int] = {}

    def is_joining(self, target: Target) -> bool:
        return target in self._joining

    def watch(self, now: float) -> None:
        """Notice the targets that came and went."""
        present = {t: t.available for t in self._pool.targets if t.available or t in self._present}
        if present != self._present:
            for target, was in self._present.items():
                if was and not present.get(target):
                    self._leaving[target] = self._plan_handover(target, now)
            joined = [target for target in present if target not in self._present]
            self._present = present
            for target in joined:
                self._join(target, now)
            self._current = {t: sent for t, sent in self._current.items() if present.get(t)}
            self._failures.clear()
        for plans, is_here in ((self._joining, True), (self._leaving, False)):
            for target, plan in list(plans.items()):
                done = not (plan.prefixes or target in self._current or target in self._flying)
                if done or now >= plan.until or present.get(target, False) != is_here:
                    del plans[target]

    def poll(self, now: float) -> list[Booking]:
        """The warm-ups to send now. The driver calls `ended` for each, and then polls again."""
        if not (self._joining or self._leaving or self._current):
            return []
        if self._pool.held:  # clients are waiting, so there is no time to spare
            return []
        idle = [t for t in self._pool.targets if t.available and not (t.prefilling or t in self._flying)]
        idle.sort(key=lambda target: target.context)
        return [booking for target in idle if (booking := self._next(target, now))]

    def ended(self, booking: Booking, outcome: Outcome, now: float) -> None:
        """Its one token is not counted, since it says nothing of how long clients' replies are."""
        target = booking.target
        self._flying.discard(target)
        if outcome is Outcome.SERVED:
            self._pool.first_output(booking, now)
            self._failures.pop(target, None)
        else:
            self._current.pop(target, None)
            self._failures[target] = self._failures.get(target, 0) + 1
        self._pool.release(booking, outcome, now)

    def _join(self, target: Target, now: float) -> None:
        prefixes = self._prefixes

        def misses(prefix: Prefix) -> float:
            """Those that a warm-up saves each second: all if nobody has it, else the requests that stray."""
            if self._present.get(prefix.home) and held(prefix.home, prefix) >= prefix.tokens:
                return STRAYING * prefixes.rate(prefix, now) if prefix.heat else 0.0
            return prefixes.rate(prefix, now)

        likely = (p for p in prefixes if prefixes.chance(p, now) >= LIKELY)
        wanted = {p: misses(p) for p in nlargest(MOST_PLANNED, likely, key=lambda p: prefixes.rate(p, now))}
        chosen, room = [], MOST_OF_CACHE * target.cache.capacity or inf
        for prefix in sorted(wanted, key=wanted.__getitem__, reverse=True):
            if wanted[prefix] and prefix.tokens <= room:
                room -= prefix.tokens
                chosen.append(prefix)
        if chosen:
            self._joining[target] = _Plan(now + WARM_SECS, chosen[::-1])
            self._ease_in(target)

    def _ease_in(self, target: Target) -> None:
        """The scheduler rushes hot prefixes to a target that has taken in far less than the rest, and each
        costs a client a miss. Counted as their equal, it gets a request only when that is the cheaper way,
        so its share grows with its cache."""
        intakes = [t.intake for t in self._pool.targets if t.available and t is not target]
        target.intake = max(target.intake, sum(intakes) / (len(intakes) or 1))

    def _plan_handover(self, target: Target, now: float) -> _Plan:
        prefixes = self._prefixes
        lost = (p for p in prefixes if p.home is target and prefixes.chance(p, now) >= LIKELY)
        return _Plan(now + WARM_SECS, nlargest(MOST_PLANNED, lost, key=lambda p: prefixes.rate(p, now))[::-1])

    def _next(self, target: Target, now: float) -> Booking | None:
        while self._failures.get(target, 0) < MAX_FAILURES:
            if target not in self._current:
                prefix = self._pick_handover(target, now) or self._pick_for_joiner(target)
                if prefix is None:
                    return None
                self._current[target] = prefix, 0
            if booking := self._slice(target, *self._current.pop(target), now):
                self._flying.add(target)
                return booking
        return None

    def _pick_handover(self, target: Target, now: float) -> Prefix | None:
        others = [t for t in self._pool.targets if t.available]
        for plan in self._leaving.values():
            while plan.prefixes:
                prefix = plan.prefixes.pop()
                if not prefix.ours or any(held(other, prefix) >= prefix.tokens for other in others):
                    continue
                if self._has_room(target, prefix, now):
                    return prefix
                if any(self._has_room(other, prefix, now) for other in others):
                    plan.prefixes.append(prefix)
                    break
        return None

    def _pick_for_joiner(self, target: Target) -> Prefix | None:
        """Another router's prefix stays on our list until it has been sent: its next request may be ours."""
        waiting = self._joining[target].prefixes if target in self._joining else []
        for index in reversed(range(len(waiting))):
            if (prefix := self._prefixes.latest(waiting[index])).ours:
                del waiting[index]
                return prefix
        waiting[:] = [prefix for prefix in waiting if prefix.heat and held(target, prefix) < prefix.tokens]
        return None

    def _has_room(self, target: Target, prefix: Prefix, now: float) -> bool:
        """Whether all that it would push out is colder than it. In a full fleet, warming only adds misses."""
        cache = target.cache
        headroom = (HYBRID_HEADROOM if cache.hybrid else HEADROOM) * cache.capacity
        evicted = cache.next_evicted(prefix.tokens + int(headroom))
        newest = max((used for _, used in evicted), default=-inf)
        return (now - newest) * self._prefixes.rate(prefix, now) >= 1

    def _slice(self, target: Target, prefix: Prefix, sent: int, now: float) -> Booking | None:
        """Book the next part of a prefix, unless the target has it all or cannot take it."""
        cache, size = target.cache, target.cache.block_size
        longest = min(target.max_length or inf, MOST_OF_CACHE * cache.capacity or inf) - BEYOND - 1
        whole = int(min(prefix.tokens, prefix.prompt.exact_length - 1, longest)) // size * size
        start = max(held(target, prefix), sent)
        if start >= whole or (prefix.adapter is not None and prefix.adapter not in target.adapters):
            return None
        seconds = SLICE * self._pool.status(now).get("ttft_target_secs", inf)
        blocks = min(max(seconds / self._pool.speeds.work(target, size, start), GROWTH * start / size), whole)
        least = LEAST_HYBRID_BLOCKS if cache.hybrid else 1
        end = min(whole, (start // size + max(int(blocks), least)) * size)
        prompt = self._cut(prefix.prompt, prefix.adapter, min(end + BEYOND, prefix.prompt.exact_length))
        if prompt is None:
            return None
        if not self._present.get(prefix.home):
            prefix.home = target
        if end < whole:
            self._current[target] = prefix, end
        job = Job(prompt, now, max_tokens=1, tenant=WARM_UP, adapter=prefix.adapter)
        return self._pool.book(job, target, now)
