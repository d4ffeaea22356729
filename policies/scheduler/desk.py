"""Where a ticket is issued, priced and booked. It holds all that the scheduler knows, but no jobs."""

from policies.fleet import Fleet
from policies.index.view import Match
from policies.jobs import Booking, Job
from policies.learning.replies import Replies
from policies.learning.reuse import Reuse
from policies.scheduler.costs import Costs
from policies.scheduler.fairness import Fairness
from policies.scheduler.goals import Goals
from policies.scheduler.planner import MARGIN, Planner
from policies.scheduler.protection import Protection
from policies.scheduler.risk import Risk
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target

QUOTE, REVIEW = 0.5, 0.1
"""In TTFT targets: how old a held job's matches may get, and the terms that depend on load."""
LATE_SLOWER = 5


class Desk:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.priced = 0
        """Offers priced so far."""
        self.goals, self.replies, self.reuse = Goals(fleet), Replies(), Reuse()
        self.fairness = Fairness(fleet)
        self.protection = Protection(fleet, self.goals, self.reuse)
        self.risk = Risk(fleet, self.goals, self.replies)
        self.costs = Costs(fleet, self.goals, self.replies, self.protection)
        self.planner = Planner(fleet, self.goals, self.replies, self.protection, self.risk)

    def candidates(self, job: Job) -> list[Target]:
        targets = self.fleet.candidates(job)
        if self.fairness.kept and job.tenant in self.fairness.flooding:
            return [target for target in targets if target not in self.fairness.kept] or targets
        return targets

    def issue(
        self, job: Job, targets: list[Target], matches: list[Match], continues: bool, risk: Risk, now: float
    ) -> Ticket:
        ticket = Ticket(job, continues)
        self._quote(ticket, targets, matches, risk, now)
        ticket.late = now >= self.late_at(ticket)
        ticket.seconds = ticket.least_delay + self.decode_secs(job)
        return ticket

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
            matches = [target.cache.match(ticket.job.prompt) for target in targets]
            self._quote(ticket, targets, matches, self.risk, now)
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
        booking = self.send(ticket.job, offer.target, offer.match, ticket.tail, now)
        booking.late = ticket.late
        self.fairness.sent(ticket.job.tenant, ticket.seconds)
        return booking

    def send(self, job: Job, target: Target, match: Match, tail: int | None, now: float) -> Booking:
        self.risk.changed(target)
        if job.session is not None:
            self.costs.placed(job.session, target)
        return self.fleet.book(job, target, match, now, tail)

    def _quote(
        self, ticket: Ticket, targets: list[Target], matches: list[Match], risk: Risk, now: float
    ) -> None:
        self.costs.quote(ticket, targets, matches, now)
        ticket.quoted_at, ticket.quoted_after = now, self.fleet.booked
        self._review(ticket, risk, now)

    def _review(self, ticket: Ticket, risk: Risk, now: float) -> None:
        self.costs.price_loads(ticket, risk, now)
        self.priced += len(ticket.offers)
        ticket.review_at = now + REVIEW * self.goals.ttft * (LATE_SLOWER if ticket.late else 1)
        ticket.stuck_on = None
