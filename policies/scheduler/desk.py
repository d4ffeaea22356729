"""Where a ticket is issued, priced and booked. It holds all that the scheduler knows, but no jobs."""

from policies.fleet import Fleet
from policies.index.view import Match, match_all
from policies.jobs import Booking, Job
from policies.learning.replies import Replies
from policies.learning.residents import Residents
from policies.learning.reuse import Reuse
from policies.scheduler import slices
from policies.scheduler.costs import Costs
from policies.scheduler.fairness import Fairness
from policies.scheduler.goals import Goals
from policies.scheduler.planner import MARGIN, Planner
from policies.scheduler.protection import Protection, has_host_tier
from policies.scheduler.risk import Risk
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target

QUOTE, REVIEW = 0.5, 0.1
"""In TTFT targets: how old a held job's matches may get, and the terms that depend on load."""
LATE_SLOWER = 5
AGEING = 4.0
"""A job ranks as if it had come this many times its engine time later."""


class Desk:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.priced = 0
        """Offers priced so far."""
        self.goals, self.replies, self.reuse = Goals(fleet), Replies(), Reuse()
        self.fairness, self.residents = Fairness(fleet), Residents()
        self.protection = Protection(fleet, self.goals, self.reuse)
        self.risk = Risk(fleet, self.goals, self.replies)
        self.costs = Costs(fleet, self.goals, self.replies, self.protection, self.fairness, self.residents)
        self.planner = Planner(fleet, self.goals, self.replies, self.protection, self.risk)

    def candidates(self, job: Job) -> list[Target]:
        targets = self.fleet.candidates(job)
        if job.slicing and (home := _begun_on(job)) in targets:
            return [home]
        if self.fairness.kept and job.tenant in self.fairness.flooding:
            return [target for target in targets if target not in self.fairness.kept] or targets
        return targets

    def issue(
        self, ticket: Ticket, targets: list[Target], matches: list[Match], risk: Risk, now: float
    ) -> Ticket:
        """Price a new ticket, and give it its place in time."""
        job, residents = ticket.job, self.residents
        # With no host tier, a conversation that pauses is soon evicted, and its `harm` says more.
        residents.matter = self.protection.closed_loop and (residents.matter or has_host_tier(targets[0]))
        ticket.begun = _begun_on(job) is not None
        self._quote(ticket, targets, matches, now)
        ticket.late = ticket.begun or now >= self.late_at(ticket)
        ticket.seconds = ticket.least_delay + self.decode_secs(job)
        # One that has begun goes first, since its slices take up cache until it is done.
        head_start = self.fleet.tuning.max_hold_secs if ticket.begun else -AGEING * ticket.seconds
        ticket.rank = job.arrived - head_start
        self.set_due(ticket)
        self._review(ticket, risk, now)
        return ticket

    def set_due(self, ticket: Ticket) -> None:
        job, limit = ticket.job, self.fleet.tuning.max_hold_secs
        if job.max_hold is not None and job.max_hold < limit:
            limit = job.max_hold
        ticket.due = job.arrived + limit - ticket.least_delay

    def decode_secs(self, job: Job) -> float:
        """What its reply should add to an engine's steps."""
        speeds = self.fleet.speeds
        return self.replies.mean * job.sequences * (speeds.sequence + speeds.context * job.prompt.length)

    def late_at(self, ticket: Ticket) -> float:
        return ticket.job.arrived + MARGIN * self.goals.ttft - ticket.least_delay

    def requote(self, ticket: Ticket, now: float) -> bool:
        """Get new offers, unless no target may take the job."""
        targets = self.candidates(ticket.job)
        if targets:
            self._quote(ticket, targets, match_all(targets, ticket.job.prompt), now)
            self._review(ticket, self.risk, now)
        return bool(targets)

    def renew(self, ticket: Ticket, now: float) -> bool:
        """`requote`, or less if less has gone stale."""
        if now > ticket.quoted_at + QUOTE * self.goals.ttft * (LATE_SLOWER if ticket.late else 1):
            return self.requote(ticket, now)
        if now >= ticket.review_at:
            self._review(ticket, self.risk, now)
        return True

    def is_current(self, ticket: Ticket, now: float) -> bool:
        return ticket.quoted_at == now and ticket.quoted_after == self.fleet.booked

    def book(self, ticket: Ticket, offer: Offer, now: float) -> Booking:
        job = ticket.job
        if offer.slice_end and job.slicing:
            booking = self.send(slices.job_of(offer, job), offer.target, offer.match, None, now)
            job.slicing.first, job.slicing.end = job.slicing.first or booking, offer.slice_end
        else:
            booking = self.send(job, offer.target, offer.match, ticket.tail, now)
        if self.residents.matter:
            self.residents.settle(ticket.earlier, ticket.tail, offer.target, job.prompt.length, now)
        booking.late = ticket.late
        self.fairness.sent(job.tenant, ticket.seconds_of(offer))
        return booking

    def send(self, job: Job, target: Target, match: Match, tail: int | None, now: float) -> Booking:
        self.risk.changed(target)
        if job.session is not None:
            self.costs.placed(job.session, target)
        return self.fleet.book(job, target, match, now, tail)

    def _quote(self, ticket: Ticket, targets: list[Target], matches: list[Match], now: float) -> None:
        self.costs.quote(ticket, targets, matches, now)
        ticket.quoted_at, ticket.quoted_after = now, self.fleet.booked

    def _review(self, ticket: Ticket, risk: Risk, now: float) -> None:
        self.costs.price_loads(ticket, risk, now)
        self.priced += len(ticket.offers)
        ticket.review_at = now + REVIEW * self.goals.ttft * (LATE_SLOWER if ticket.late else 1)
        ticket.stuck_on = None


def _begun_on(job: Job) -> Target | None:
    slicing = job.slicing
    return slicing.first.target if slicing and slicing.first and slicing.limit else None
