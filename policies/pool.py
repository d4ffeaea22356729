"""The targets of one model and the requests among them: all that a driver (proxy or simulator) calls.

Choosing and booking are one step, and `release` is the only way out of a booking. A call that
returns decisions may decide other held jobs too. The driver calls `poll` after `first_output`,
`release`, `observe`, `hear` or a change of targets while `held` is not 0, and at `wake_at`.
"""

from typing import NamedTuple

from policies.fleet import Fleet
from policies.jobs import SERVED, Booking, Decision, Job, Outcome
from policies.rules import POLICIES
from policies.sharing import Sharing
from policies.target import Gauges, Target
from policies.tuning import Tuning

__all__ = ["Explanation", "Pool", "Tuning"]


class Explanation(NamedTuple):
    choice: Target | None
    terms: dict[Target, dict[str, float]]
    """For each candidate: `cached_tokens`, `cost`, and each term of the cost."""


class Pool:
    def __init__(self, policy: str = "cache_aware", tuning: Tuning | None = None, seed: int = 0) -> None:
        self.tuning = tuning or Tuning()
        self._fleet = Fleet(self.tuning, seed)
        self._policy = POLICIES[policy].load()(self._fleet)
        self._sharing = Sharing(self._fleet, self._policy)
        self.targets = self._fleet.targets
        self.speeds = self._fleet.speeds

    @property
    def held(self) -> int:
        return self._policy.held

    @property
    def wake_at(self) -> float | None:
        return self._policy.wake_at

    def add(self, target: Target, now: float) -> None:
        self._fleet.add(target)

    def remove(self, target: Target) -> None:
        """Its bookings are still released as usual."""
        self._fleet.remove(target)
        self._policy.removed(target)

    def submit(self, job: Job, now: float) -> list[Decision]:
        """A retry submits the same job again, with `avoid` grown."""
        return self._policy.submit(job, now)

    def book(self, job: Job, target: Target, now: float) -> Booking:
        """Book work of the router's own, such as a warm-up, with no say for the policy."""
        return self._fleet.book(job, target, target.cache.match(job.prompt), now)

    def poll(self, now: float) -> list[Decision]:
        return self._policy.poll(now)

    def withdraw(self, job: Job) -> None:
        """Its client left while it was held."""
        self._policy.withdraw(job)

    def first_output(self, booking: Booking, now: float) -> None:
        if booking.first_output is None and booking in booking.target.bookings:
            previous = booking.target.prefilled_at
            booking.target.prefilled(booking, now)
            self.speeds.prefilled(booking, previous, now)
            self._policy.prefilled(booking, now)
            if self._sharing.is_on:
                self._sharing.note_output(booking)

    def release(self, booking: Booking, outcome: Outcome, now: float) -> None:
        """Releasing a booking again does nothing."""
        target = booking.target
        if booking not in target.bookings:
            return
        if outcome is SERVED:
            if booking.job.whole:
                self.first_output(booking, now)
            if booking.first_output is None:
                self.speeds.served_whole(booking, now)
            elif target.witness is booking:
                self.speeds.time_steps(target, now)
        target.finish(booking, outcome, now)
        self._policy.released(booking, outcome, now)
        if self._sharing.is_on:
            self._sharing.note_end(booking, outcome)

    def observe(self, target: Target, gauges: Gauges, now: float) -> None:
        """Take a scrape of the target's metrics; the proxy makes about one a second."""
        self._sharing.expire(now)
        target.observe(gauges, now)
        self.speeds.time_steps(target, now)

    def explain(self, job: Job, now: float) -> Explanation:
        """Where the job would go now. Changes nothing."""
        targets = self._fleet.candidates(job)
        if not targets:
            return Explanation(None, {})
        terms = {
            target: {"cached_tokens": float(target.cache.match(job.prompt).cached)} | costs
            for target, costs in self._policy.terms(job, targets, now).items()
        }
        return Explanation(self._policy.choose(job, targets, now), terms)

    def status(self, now: float) -> dict[str, float]:
        """The policy's state, for an operator."""
        return self._policy.status(now)

    def describe(self, target: Target) -> dict[str, float]:
        """A target's learned speeds and the load on it, for an operator."""
        return self.speeds.describe(target) | {"foreign_requests": target.foreign}

    def prefill_seconds(self, target: Target, tokens: int, cached: int = 0) -> float:
        """The learned time to compute `tokens` new tokens after `cached` ones on an idle target."""
        return self.speeds.latency + self.speeds.work(target, tokens, cached)

    def report(self, now: float) -> bytes:
        """This router's load per target and its placements since the last report, for the other routers."""
        return self._sharing.report(now)

    def hear(self, router: str, report: bytes, now: float) -> None:
        """Take another router's report. Its load lapses unless it is renewed."""
        self._sharing.hear(router, report, now)
