"""The targets of one model and the requests among them: all that a driver (proxy or simulator) calls.

Choosing and booking are one step, and `release` is the only way out of a booking. A call that
returns decisions may decide other held jobs too. The driver calls `poll` after `first_output`,
`release`, `observe` or a change of targets while `held` is not 0, and at `wake_at`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from policies.jobs import Booking, Decision, Job, Outcome, Reason, Refusal
from policies.target import Gauges, Target


@dataclass(slots=True)
class Tuning:
    """The operator's settings. The pool reads them as it goes, so they can change live."""

    max_hold_secs: float = 45.0
    ttft_target_secs: float | None = None
    tpot_target_secs: float | None = None
    queue_size: int = 10_000
    queue_bytes: int = 1 << 30


class Explanation(NamedTuple):
    choice: Target | None
    terms: dict[Target, dict[str, float]]
    """For each candidate: `cached_tokens`, `cost`, and each term of the cost."""


class Pool:
    def __init__(self, policy: str = "cache_aware", tuning: Tuning | None = None, seed: int = 0) -> None:
        self.targets: list[Target] = []
        self.held = 0
        self.wake_at: float | None = None

    def add(self, target: Target, now: float) -> None:
        self.targets.append(target)

    def remove(self, target: Target) -> None:
        """Its bookings are still released as usual."""
        self.targets.remove(target)

    def submit(self, job: Job, now: float) -> list[Decision]:
        """A retry submits the same job again, with `avoid` grown."""
        target = self.explain(job, now).choice
        if target is None:
            return [Refusal(job, Reason.NO_TARGET)]
        booking = Booking(
            job, target, target.cache.match(job.prompt), target.cache.place(job.prompt, now), now
        )
        target.bookings[booking] = None
        return [booking]

    def poll(self, now: float) -> list[Decision]:
        return []

    def withdraw(self, job: Job) -> None:
        """Its client left while it was held."""

    def first_output(self, booking: Booking, now: float) -> None:
        booking.first_output = now
        booking.target.cache.prefilled(booking.placement, now)

    def release(self, booking: Booking, outcome: Outcome, now: float) -> None:
        del booking.target.bookings[booking]
        booking.target.cache.release(booking.placement, now, computed=outcome is Outcome.SERVED)

    def observe(self, target: Target, gauges: Gauges, now: float) -> None:
        """Take a scrape of the target's metrics; the proxy makes about one a second."""

    def explain(self, job: Job, now: float) -> Explanation:
        """Where the job would go now. Changes nothing."""
        able = [t for t in self.targets if t.available and t not in job.avoid and job.pinned in (None, t)]
        terms = {t: {"cached_tokens": float(t.cache.match(job.prompt).cached), "cost": 0.0} for t in able}
        choice = min(able, key=lambda t: (-terms[t]["cached_tokens"], len(t.bookings)), default=None)
        return Explanation(choice, terms)

    def prefill_seconds(self, target: Target, tokens: int, cached: int = 0) -> float:
        """The learned time to compute `tokens` new tokens after `cached` ones on an idle target."""
        return tokens / 10_000

    def report(self, now: float) -> bytes:
        """This router's load per target and its placements since the last report, for the other routers."""
        return b""

    def hear(self, router: str, report: bytes, now: float) -> None:
        """Take another router's report. Its load lapses unless it is renewed."""
