"""A target as the proxy holds it: with its replica, its judges and its requests in flight."""

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from policies.jobs import SERVED, Booking, Outcome
from policies.target import Target
from router.apis.base import Usage
from router.fleet.health import Breaker, Standing, Watchdog
from router.fleet.scrape import EngineMetrics
from router.metrics.stats import Tally

if TYPE_CHECKING:
    from router.fleet.replica import Replica
    from router.proxy.dispatcher import Dispatcher

# vLLM's usual budget for one step on a large GPU, and speeds that even a CPU keeps up.
STEP_TOKENS = 8192
SLOWEST_TOKENS_PER_SEC = 100
SLOWEST_OUTPUT_PER_SEC = 5


class Engine(Target):
    def __init__(self, replica: Replica, rank: int | None, dispatcher: Dispatcher) -> None:
        super().__init__(replica.url, rank, available=False)
        self.replica = replica
        self.dispatcher = dispatcher
        self.watchdog = Watchdog()
        self.breaker = Breaker()
        self.metrics = EngineMetrics()
        self.name_line = b"x-kvroute-replica: %b\r\n" % self.name.encode()
        self.rank_line = b"" if rank is None else b"x-data-parallel-rank: %d\r\n" % rank
        self.ended_output = 0
        """Output of the bookings that have ended."""
        self.longest_prefill = 0
        self.tally = Tally()
        self.keeps_responses: bool | None = None
        self.asking = False
        """A test request is on its way."""

    def standing(self, now: float) -> Standing:
        if self.replica.draining:
            return Standing.DOWN
        return max(self.replica.health.standing, self.watchdog.standing, self.breaker.standing(now))

    def trouble(self, now: float) -> str:
        """Why it is not in good standing."""
        if self.replica.draining:
            return "draining"
        if self.replica.health.standing:
            return self.replica.health.reason
        if self.watchdog.standing:
            return "its engine makes no progress"
        return "it fails requests that others serve" if self.breaker.standing(now) else ""

    def settle(self, booking: Booking, outcome: Outcome, usage: Usage | None) -> None:
        """Release a booking, with what the replica said of it."""
        self.ended_output += booking.output_tokens
        if outcome is SERVED and booking.job.prompt.length:
            self.ended_output += 1
            self.longest_prefill = max(self.longest_prefill, booking.new_tokens)
        if usage:
            booking.output_tokens = usage.output_tokens or booking.output_tokens
            booking.cached_tokens = usage.cached_tokens
            if usage.cached_tokens is not None and not (booking.job.extra_tokens or booking.job.pinned):
                self.cache.check(booking.match, booking.job.prompt, usage.cached_tokens, monotonic())
        self.dispatcher.release(booking, outcome)
        if booking.job.slicing:
            booking.count_slices_as_misses()
        if outcome is SERVED or booking.first_output is not None:
            self.tally.add(booking, usage.prompt_tokens if usage else None)

    def take_pulse(self, event_batches: int, now: float) -> None:
        output = self.ended_output + sum(booking.output_tokens for booking in self.bookings)
        self.watchdog.feel((output, event_batches, self.metrics.progress), bool(self.bookings), now)
        if self.watchdog.silence(now):
            self.watchdog.judge(*self._allowances(), now)

    def _allowances(self) -> tuple[float, float]:
        seconds = self.dispatcher.pool.prefill_seconds
        # The whole prompt counts, as the hit that we expected may be gone.
        tokens = max((b.job.prompt.length for b in self.bookings if b.first_output is None), default=0)
        step, prefill = seconds(self, min(self.prefill_tokens, STEP_TOKENS), 0), 3 * seconds(self, tokens, 0)
        unseen = tokens if self.metrics.progress is None else min(tokens, STEP_TOKENS // 2)
        # Until it has finished a prompt of about this size, its speed is only a guess.
        slowest = unseen / SLOWEST_TOKENS_PER_SEC if unseen > 4 * self.longest_prefill else 0
        return max(1.5 * step, slowest), max(prefill, slowest, self._longest_unseen_reply())

    def _longest_unseen_reply(self) -> float:
        """With no counters, a server whose slots are full of replies that are not streamed looks hung."""
        if self.metrics.progress is not None:
            return 0
        limits = [booking.job.max_tokens or inf for booking in self.bookings if not booking.job.streamed]
        return max(limits, default=0) / SLOWEST_OUTPUT_PER_SEC
