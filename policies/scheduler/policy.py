"""The `cache_aware` policy. A job goes home if all is calm; else it is priced, and sent or held."""

from math import inf

from policies.fleet import Fleet
from policies.index.view import Match, match_all
from policies.jobs import SERVED, WARM_UP, Booking, Decision, Job, Outcome, Reason, Refusal
from policies.rules.base import Policy
from policies.scheduler.costs import EVICTION, is_hot
from policies.scheduler.desk import Desk
from policies.scheduler.holding import Holding
from policies.scheduler.memory import needs, size_of
from policies.scheduler.risk import Risk
from policies.scheduler.tickets import Ticket
from policies.target import Target, Want

HOME_WAIT = 0.1
"""In TTFT targets: the longest backlog that leaves a job's home at ease."""
HOME_TOKENS = 2048
"""A turn that adds more than this and more than it has cached is priced like any other prompt."""
HOME_PACE = 3.0
LITTLE_TOKENS = 256


class CacheAware(Policy):
    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._desk = desk = Desk(fleet)
        self._goals, self._reuse, self._planner = desk.goals, desk.reuse, desk.planner
        self._holding = Holding(desk)

    def submit(self, job: Job, now: float) -> list[Decision]:
        desk = self._desk
        self._goals.refresh(now)
        targets = desk.candidates(job)
        if not targets:
            return [Refusal(job, Reason.NO_TARGET)]
        matches, warmest, earlier, tail = self._identify(job, targets)
        is_new = not (job.slicing and job.slicing.first)
        if is_new and not job.avoid:
            self._reuse.arrived(earlier, job.prompt.length, now)
        if warmest is not None and self._stays(job, targets, warmest, matches[warmest], earlier, now):
            booking = desk.send(job, targets[warmest], matches[warmest], tail, now)
            if desk.residents.matter:
                desk.residents.settle(earlier, tail, booking.target, job.prompt.length, now)
            if job.tenant and is_new:
                desk.fairness.asked(job.tenant, booking.work + desk.decode_secs(job), now)
            return [booking]

        ticket = desk.issue(Ticket(job, earlier, tail), targets, matches, desk.risk, now)
        if is_new:
            desk.fairness.asked(job.tenant, ticket.seconds, now)
            if ticket.late:
                self._goals.count(missed=ticket.continues, hopeless=not ticket.continues)
        may_hold = self._may_hold(ticket)
        if not (may_hold and self.held):
            self._planner.begin()
            offer = self._planner.best(ticket, now)
            if not may_hold:
                offer.slice_end = 0
            if not (may_hold and self._planner.obstacle(ticket, offer, now)):
                return [desk.book(ticket, offer, now)]
        return self._holding.hold(ticket, now) + self.poll(now, len(targets))

    def poll(self, now: float, priced: int = 0) -> list[Decision]:
        self._goals.refresh(now)
        decisions, wake_at = self._holding.poll(now, priced)
        self.held = len(self._holding.queue.tickets)
        self.wake_at = wake_at if self.held else None
        return decisions

    def withdraw(self, job: Job) -> None:
        self._holding.withdraw(job)
        self.held = len(self._holding.queue.tickets)
        if not self.held:
            self.wake_at = None

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        targets = self._desk.candidates(job)
        matches, warmest, earlier, _ = self._identify(job, targets)
        if warmest is not None and self._stays(job, targets, warmest, matches[warmest], earlier, now):
            return targets[warmest]
        return self._planner.best(self._appraise(job, targets, now), now).target

    def terms(self, job: Job, targets: list[Target], now: float) -> dict[Target, dict[str, float]]:
        ticket = self._appraise(job, targets, now)
        terms = {}
        for offer in ticket.offers:
            cost = self._planner.cost(ticket, offer, now)
            terms[offer.target] = {
                "cost": cost,
                "waiting": cost - offer.cost,
                "prefill": offer.delay,
                "affinity": offer.affinity,
                "eviction": EVICTION * offer.harm,
                "crowding": offer.crowding,
                "memory": offer.memory,
                "risk": offer.risk,
            }
        return terms

    def prefilled(self, booking: Booking, now: float) -> None:
        self._desk.risk.changed(booking.target)

    def released(self, booking: Booking, outcome: Outcome, now: float) -> None:
        self._desk.risk.changed(booking.target)
        served = outcome is SERVED
        if booking.tail is not None and (served or booking.first_output is not None):
            self._reuse.ended(booking.tail, booking.placement.keys, now)
        if served and (tokens := booking.output_tokens // booking.job.sequences):
            self._desk.replies.add(tokens)
            if not booking.late:
                self._goals.judge(booking, tokens, now)

    def mirrored(self, booking: Booking, now: float) -> None:
        desk = self._desk
        desk.risk.changed(booking.target)
        if booking.job.tenant == WARM_UP:
            return
        earlier = self._reuse.earlier_turn(booking.placement.keys)
        self._reuse.arrived(earlier, booking.job.prompt.length, now)
        if desk.residents.matter:
            desk.residents.settle(earlier, booking.tail, booking.target, booking.job.prompt.length, now)
        desk.fairness.asked(booking.job.tenant, booking.work + desk.decode_secs(booking.job), now)
        if booking.late:
            self._goals.count(
                missed=booking.sent > booking.job.arrived, hopeless=booking.sent <= booking.job.arrived
            )

    def wants(self) -> dict[Target, list[Want]]:
        return self._holding.wants() if self._goals.pressure else {}

    def removed(self, target: Target) -> None:
        self._desk.risk.changed(target)
        self._planner.stranded.cramped_at.pop(target, None)
        for ticket in self._holding.queue.tickets.values():
            ticket.quoted_at = -inf

    def status(self, now: float) -> dict[str, float]:
        return {
            "ttft_target_secs": self._goals.ttft,
            "tpot_target_secs": self._goals.tpot,
            "pressure": self._goals.pressure,
            "protecting": float(self._desk.protection.is_on),
            "overloaded": float(self.held > 0 and self._holding.overload.is_lasting(now)),
            "conversational": self._reuse.conversational,
            "flooding_tenants": len(self._desk.fairness.flooding),
            "mean_reply_tokens": self._desk.replies.mean,
        }

    def _identify(
        self, job: Job, targets: list[Target]
    ) -> tuple[list[Match], int | None, int | None, int | None]:
        """The matches, the index of the job's home if it has one, the earlier turn and the tail.

        Its home has the deepest match. Among equals only a job that adds little has one: the least used.
        """
        prompt = job.prompt
        matches = match_all(targets, prompt)
        deepest = shared = 0
        warmest, tied = None, False
        for index, match in enumerate(matches):
            if reach := match.shared:
                shared = reach if reach > shared else shared
                cached = match.cached
                if cached > deepest:
                    deepest, warmest, tied = cached, index, False
                elif cached == deepest and warmest is not None:
                    tied = True
                    if prompt.length - cached <= LITTLE_TOKENS:
                        target, other = targets[index], targets[warmest]
                        if (target.sequences, target.intake) < (other.sequences, other.intake):
                            warmest = index
        if tied and (
            prompt.length - deepest > LITTLE_TOKENS
            or job.session is not None
            or job.adapter is not None
            or targets[warmest or 0].decode_pace.factor > 1
        ):
            warmest = None
        size = targets[warmest or 0].cache.block_size
        return matches, warmest, *self._reuse.identify(prompt.keys(size), prompt.length, shared, size)

    def _stays(
        self, job: Job, targets: list[Target], warmest: int, match: Match, earlier: int | None, now: float
    ) -> bool:
        """The usual case: the job's home is at ease, so moving it would gain nothing."""
        goals, target = self._goals, targets[warmest]
        if self.held or goals.pressure or not match.gpu or target.prefill_pace.factor > HOME_PACE:
            return False
        new = job.prompt.length - match.gpu + job.extra_tokens
        if earlier is None:
            if new > match.gpu:
                return False
            for other in targets:
                if is_hot(target, other, match.gpu):
                    return False
        elif new > match.gpu and new > HOME_TOKENS:
            return False
        return not target.sequences or (
            self._planner.wait(target, now) < HOME_WAIT * goals.ttft
            and 2 * self.fleet.speeds.step_secs(target) < goals.tpot
            and needs(target, size_of(job, self._desk.replies.mean)) <= 0
        )

    def _appraise(self, job: Job, targets: list[Target], now: float) -> Ticket:
        """A priced ticket that leaves no trace."""
        matches, _, earlier, tail = self._identify(job, targets)
        risk = Risk(self.fleet, self._goals, self._desk.replies)
        self._planner.begin()
        return self._desk.issue(Ticket(job, earlier, tail), targets, matches, risk, now)

    def _may_hold(self, ticket: Ticket) -> bool:
        """Not on a guess, and not what the engine will turn down or has nothing to compute for."""
        length = ticket.job.prompt.length
        if not (length and self.fleet.speeds.known and self.fleet.tuning.max_hold_secs):
            return False
        return any(
            length < (offer.target.max_length or inf) and length < (offer.target.cache.capacity or inf)
            for offer in ticket.offers
        )
