"""Tells lasting overload, the only state in which a held job is refused, from a burst.

A long queue is not enough. A fixed number of clients who each wait for a reply make one too, and all of
them can be served in turn. So refusing starts only if the demand is still growing, or is beyond any hold.
"""

from collections import deque
from math import exp, inf

from policies.fleet import Fleet
from policies.scheduler.goals import Goals
from policies.scheduler.queue import Queue
from policies.scheduler.tickets import Ticket

LASTING_TTFTS = 3
FEWEST, FEWEST_PER_TARGET = 12, 2
"""A handful of waiting requests is no overload, however slow the engines are."""
GROWTH = 1.05
COUNTS, COUNTS_KEPT = 8, 64
"""In the time that makes overload lasting, and in all."""
RETRY_AFTER_SECS = (1.0, 30.0)


class Overload:
    def __init__(self, fleet: Fleet, goals: Goals, queue: Queue) -> None:
        self._fleet, self._goals, self._queue = fleet, goals, queue
        self._since = inf
        self._backlog = 0.0
        self._counts: deque[int] = deque(maxlen=COUNTS_KEPT)
        """Requests held or in flight, at even steps."""
        self._expired_at = self._watched_at = self._counted_at = -inf
        self._late_seconds = self._late_at = 0.0

    def watch(self, now: float) -> None:
        """The fleet is overloaded while the work that waits would outlast the TTFT target."""
        if now < self._watched_at + self._goals.tpot:
            return
        if now > self._watched_at + self._goals.ttft and not self._queue.tickets:
            self._since = inf
        self._watched_at = now
        targets = [target for target in self._fleet.targets if target.available]
        for target in targets:
            target.assume_prefilled(now)
        waiting = len(self._queue.tickets) + sum(max(len(t.prefilling), t.gauges.waiting) for t in targets)
        seconds = self._queue.seconds + sum(b.work for target in targets for b in target.prefilling)
        self._backlog = seconds / (len(targets) or 1)
        if now >= self._counted_at + self._lasting_secs() / COUNTS:
            self._counted_at = now
            self._counts.append(len(self._queue.tickets) + sum(target.sequences for target in targets))
        if self._backlog < self._goals.ttft or waiting <= max(FEWEST, FEWEST_PER_TARGET * len(targets)):
            self._since = inf
        else:
            self._since = min(self._since, now)

    def is_lasting(self, now: float) -> bool:
        max_hold = self._fleet.tuning.max_hold_secs
        return now - self._since >= self._lasting_secs() and (
            now - self._expired_at < max_hold or self._backlog > max_hold or self._is_growing()
        )

    def sent_late(self, seconds: float, now: float) -> None:
        self._late_seconds, self._late_at = self._late_capacity(now) + seconds, now

    def expired(self, now: float) -> None:
        """A job was refused after the longest hold."""
        self._expired_at = now

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        """Whether a late job is sure to end in a refusal, as some have lately done."""
        if now - self._expired_at >= self._fleet.tuning.max_hold_secs or not self.is_lasting(now):
            return False
        return self._queue.late_ahead(ticket) > self._late_capacity(now) + self._keep()

    @property
    def retry_after(self) -> float:
        return min(max(self._backlog, RETRY_AFTER_SECS[0]), RETRY_AFTER_SECS[1])

    def _is_growing(self) -> bool:
        """To new heights. A fixed number of clients come in waves, but never more than all at once."""
        counts, recent = list(self._counts), min(len(self._counts) // 2, COUNTS)
        return recent > 0 and sum(counts[-recent:]) / recent > GROWTH * max(counts[:-recent]) + 1

    def _lasting_secs(self) -> float:
        return min(self._fleet.tuning.max_hold_secs / 2, LASTING_TTFTS * self._goals.ttft)

    def _keep(self) -> float:
        """Enough late work stays to fill any lull."""
        return 2 * self._goals.ttft * len(self._fleet.targets)

    def _late_capacity(self, now: float) -> float:
        """The engine time that late jobs got during about one longest hold."""
        return self._late_seconds * exp((self._late_at - now) / max(self._fleet.tuning.max_hold_secs, 1e-3))
