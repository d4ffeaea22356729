"""The `cache_aware` policy: a job's way from its arrival to a booking or a refusal."""

from math import inf

from policies.fleet import Fleet
from policies.jobs import Booking, Decision, Job, Outcome, Reason, Refusal
from policies.learning.replies import Replies
from policies.learning.reuse import Reuse
from policies.rules.base import Policy
from policies.scheduler.costs import Costs
from policies.scheduler.fairness import Fairness
from policies.scheduler.goals import SHORTEST_REPLY, Goals
from policies.scheduler.memory import shortfall
from policies.scheduler.overload import Overload
from policies.scheduler.planner import LEAD, MARGIN, Obstacle, Planner
from policies.scheduler.protection import Protection
from policies.scheduler.queue import Queue
from policies.scheduler.risk import Risk
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target

AGEING = 4.0
"""A job ranks as if it had come this many times its prefill later."""
QUOTE, REVIEW, LATE_REVIEW, NAP = 0.4, 0.1, 0.2, 0.5
"""In TTFT targets: how old a held job's matches and costs may get, and how long a harmful job sleeps."""
HOME = 0.1
"""A conversation's target keeps it, with no pricing, while its backlog is under this share of the target."""
LONGEST_START_SECS = 15.0
"""A job at its deadline is sent to wait in an engine for so long at most, if waiting slows the demand."""


class CacheAware(Policy):
    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._goals, self._replies, self._reuse = Goals(fleet), Replies(), Reuse()
        self._queue, self._fairness = Queue(), Fairness(fleet)
        self._protection = Protection(fleet, self._goals, self._reuse)
        self._risk = Risk(fleet, self._goals, self._replies)
        self._costs = Costs(fleet, self._goals, self._replies, self._protection)
        self._planner = Planner(fleet, self._goals, self._replies, self._protection, self._risk)
        self._overload = Overload(fleet, self._goals, self._queue)
        self._max_hold = fleet.tuning.max_hold_secs

    def submit(self, job: Job, now: float) -> list[Decision]:
        self._goals.refresh(now)
        ticket = self._ticket(job, now)
        if ticket is None:
            return [Refusal(job, Reason.NO_TARGET)]
        if not job.avoid:
            self._reuse.arrived(ticket.earlier, now)
            self._fairness.asked(job.tenant, ticket.seconds, now)
        if not self.held and (home := self._home(ticket, now)):
            return [self._book(ticket, home, now)]

        self._price(ticket, self._risk, now)
        self._set_due(ticket)
        if self._is_late(ticket, now):
            ticket.late = True
            lost_cache = ticket.earlier is not None
            self._goals.count(missed=lost_cache, hopeless=not lost_cache)
        self._planner.begin()
        if not self._may_hold(ticket):
            return [self._book(ticket, self._planner.best(ticket, now), now)]
        if not self.held:
            offer = self._planner.best(ticket, now)
            if not self._planner.obstacle(ticket, offer, now):
                return [self._book(ticket, offer, now)]

        ticket.line = (job.priority, job.tenant if job.tenant in self._fairness.flooding else None)
        ticket.rank = job.arrived + AGEING * ticket.least_delay
        refusals = self._enqueue(ticket, now)
        return refusals + self.poll(now) + self._trim()

    def poll(self, now: float) -> list[Decision]:
        queue = self._queue
        self._goals.refresh(now)
        self._overload.watch(now)
        self._follow_tuning()
        decisions: list[Decision] = []
        for ticket in queue.ringing(now):
            queue.remove(ticket)
            decisions += self._ring(ticket, now)
        wake_at = self._round(decisions, now) if queue.tickets else inf
        self.held = len(queue.tickets)
        self.wake_at = min(wake_at, queue.next_alarm) if self.held else None
        return decisions

    def withdraw(self, job: Job) -> None:
        if ticket := self._queue.tickets.get(job):
            self._drop(ticket)

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        ticket = self._appraise(job, now)
        return (self._home(ticket, now) or self._planner.best(ticket, now)).target

    def terms(self, job: Job, targets: list[Target], now: float) -> dict[Target, dict[str, float]]:
        ticket = self._appraise(job, now)
        terms = {}
        for offer in ticket.offers:
            cost = self._planner.cost(ticket, offer, now)
            terms[offer.target] = {
                "cost": cost,
                "waiting": cost - offer.cost,
                "prefill": offer.delay,
                "affinity": offer.affinity,
                "eviction": offer.eviction,
                "crowding": offer.crowding,
                "memory": offer.memory,
                "risk": offer.risk,
            }
        return terms

    def prefilled(self, booking: Booking, now: float) -> None:
        self._risk.changed(booking.target)

    def released(self, booking: Booking, outcome: Outcome, now: float) -> None:
        self._risk.changed(booking.target)
        if outcome is not Outcome.SERVED:
            return
        if booking.tail is not None:
            self._reuse.ended(booking.tail, now)
        job, goals = booking.job, self._goals
        tokens = booking.output_tokens // job.sequences
        if tokens:
            self._replies.add(tokens)
        if booking.late or not tokens:
            return
        decoding = goals.tpot * max(tokens, SHORTEST_REPLY)
        if booking.first_output is None:
            goals.count(missed=now - job.arrived > goals.ttft + decoding)
        else:
            began = booking.first_output
            goals.count(missed=began - job.arrived > goals.ttft or now - began > decoding)

    def mirrored(self, booking: Booking, now: float) -> None:
        self._risk.changed(booking.target)
        self._reuse.arrived(self._reuse.earlier_turn(booking.placement.keys), now)
        self._fairness.asked(booking.job.tenant, booking.work, now)

    def removed(self, target: Target) -> None:
        self._risk.changed(target)
        for ticket in self._queue.tickets.values():
            ticket.quoted_at = ticket.review_at = -inf

    def status(self, now: float) -> dict[str, float]:
        return {
            "ttft_target_secs": self._goals.ttft,
            "tpot_target_secs": self._goals.tpot,
            "pressure": self._goals.pressure,
            "protecting": float(self._protection.is_on),
            "overloaded": float(self.held > 0 and self._overload.is_lasting(now)),
            "conversational": self._reuse.conversational,
            "flooding_tenants": len(self._fairness.flooding),
            "mean_reply_tokens": self._replies.mean,
        }

    def _ticket(self, job: Job, now: float) -> Ticket | None:
        ticket = self._quote(job, now)
        if ticket is None:
            return None
        speeds, prompt, warmest = self.fleet.speeds, job.prompt, ticket.warmest
        cache = warmest.target.cache
        ticket.earlier, ticket.tail = self._reuse.identify(
            prompt.keys(cache.block_size), prompt.length, warmest.match.shared, cache.block_size
        )
        step = speeds.sequence + speeds.context * prompt.length
        ticket.seconds = ticket.least_delay + self._replies.mean * step * job.sequences
        return ticket

    def _quote(self, job: Job, now: float, ticket: Ticket | None = None) -> Ticket | None:
        """Get new offers, unless no target may take the job."""
        targets = self.fleet.candidates(job)
        if self._fairness.kept and job.tenant in self._fairness.flooding:
            targets = [target for target in targets if target not in self._fairness.kept] or targets
        if not targets:
            return None
        ticket = self._costs.quote(job, targets, ticket)
        ticket.quoted_at, ticket.quoted_after = now, self.fleet.booked
        return ticket

    def _price(self, ticket: Ticket, risk: Risk, now: float) -> None:
        self._costs.price_caches(ticket, now)
        self._review(ticket, risk, now)

    def _review(self, ticket: Ticket, risk: Risk, now: float) -> None:
        self._costs.price_loads(ticket, risk, now)
        ticket.review_at = now + (LATE_REVIEW if ticket.late else REVIEW) * self._goals.ttft

    def _requote(self, ticket: Ticket, now: float) -> bool:
        if quoted := self._quote(ticket.job, now, ticket) is not None:
            self._price(ticket, self._risk, now)
        return quoted

    def _appraise(self, job: Job, now: float) -> Ticket:
        """A priced ticket that leaves no trace."""
        ticket = self._ticket(job, now)
        assert ticket
        self._price(ticket, Risk(self.fleet, self._goals, self._replies), now)
        ticket.late = self._is_late(ticket, now)
        self._planner.begin()
        return ticket

    def _home(self, ticket: Ticket, now: float) -> Offer | None:
        """The usual case: a conversation's own target is at ease, and nothing is gained by moving."""
        goals, offer = self._goals, ticket.warmest
        target, match = offer.target, offer.match
        at_ease = (
            ticket.earlier is not None
            and not goals.pressure
            and 2 * match.gpu > ticket.job.prompt.length
            and offer.delay == ticket.least_delay
            and ticket.alone
            and self._planner.wait(target, now) < HOME * goals.ttft
            and 2 * self.fleet.speeds.step_secs(target) < goals.tpot
            and target.decode_pace.factor <= 1
            and not shortfall(target, ticket.job, self._replies.mean)
        )
        return offer if at_ease else None

    def _is_late(self, ticket: Ticket, now: float) -> bool:
        return now >= ticket.job.arrived + MARGIN * self._goals.ttft - ticket.least_delay

    def _set_due(self, ticket: Ticket) -> None:
        job, limit = ticket.job, self.fleet.tuning.max_hold_secs
        ticket.due = (
            job.arrived + min(limit, inf if job.max_hold is None else job.max_hold) - ticket.least_delay
        )

    def _may_hold(self, ticket: Ticket) -> bool:
        """Not on a guess, and not what the engine will turn down or has nothing to compute for."""
        length, target = ticket.job.prompt.length, ticket.warmest.target
        return bool(
            self.fleet.speeds.known
            and self.fleet.tuning.max_hold_secs
            and 0 < length < (target.max_length or inf)
            and any(length < (offer.target.cache.capacity or inf) for offer in ticket.offers)
        )

    def _enqueue(self, ticket: Ticket, now: float, *, nap: bool = False) -> list[Decision]:
        """Put a ticket in the queue, unless it is already clear that it would end in a refusal."""
        job, overload = ticket.job, self._overload
        if (
            ticket.late
            and not self._protection.closed_loop
            and overload.is_hopeless(self._queue.late_ahead(ticket, 32), now)
        ):
            return [self._refuse(ticket, now)]
        ticket.asleep = nap
        if nap:
            ticket.alarm = now + NAP * self._goals.ttft
        else:
            ticket.alarm = (
                inf if ticket.late else job.arrived + MARGIN * self._goals.ttft - ticket.least_delay
            )
        ticket.alarm = min(ticket.alarm, ticket.due)
        self._queue.add(ticket)
        return []

    def _ring(self, ticket: Ticket, now: float) -> list[Decision]:
        """A ticket has become late, has slept enough, or has reached its deadline."""
        if not ticket.late and self._is_late(ticket, now):
            ticket.late = True
            self._goals.count(missed=True)
        if now < ticket.due:
            return self._enqueue(ticket, now)
        if not self._requote(ticket, now):
            return [Refusal(ticket.job, Reason.NO_TARGET)]
        self._planner.begin()
        offer = self._planner.best(ticket, now)
        if self._max_hold and self._overload.is_lasting(now) and not self._can_start(ticket, offer, now):
            return [self._refuse(ticket, now)]
        return [self._book(ticket, offer, now)]

    def _can_start(self, ticket: Ticket, offer: Offer, now: float) -> bool:
        if self._protection.closed_loop:
            return max(offer.target.busy_until - now, offer.memory) < LONGEST_START_SECS * 4
        return not self._planner.obstacle(ticket, offer, now)

    def _round(self, decisions: list[Decision], now: float) -> float:
        """Send the held jobs that can go. Returns when to look again."""
        planner, goals = self._planner, self._goals
        if (wake_at := planner.opens_at(now)) > now:
            return wake_at
        planner.begin()
        wake_at, booked = inf, self.fleet.booked
        for ticket in self._queue.heads(self._fairness.served, fresh_first=goals.pressure > 0):
            if ticket.late and goals.pressure and planner.is_full():
                continue
            offer, obstacle = self._consider(ticket, now)
            if offer is None or obstacle is None:
                self._queue.remove(ticket)
                decisions.append(
                    self._book(ticket, offer, now) if offer else Refusal(ticket.job, Reason.NO_TARGET)
                )
            elif obstacle is Obstacle.WORKING_SET:
                self._queue.remove(ticket)
                decisions += self._enqueue(ticket, now, nap=True)
            else:
                planner.defer(ticket, offer, obstacle, now)
                opens_at = offer.target.busy_until - 0.9 * LEAD * goals.ttft
                again = now + (10 if ticket.late else 2) * goals.tpot
                wake_at = min(wake_at, opens_at if obstacle is Obstacle.BACKLOG and opens_at > now else again)
        # Those behind the ones that went have not been looked at.
        return (
            now + goals.tpot / 100
            if wake_at == inf and self.fleet.booked > booked
            else min(wake_at, now + goals.ttft)
        )

    def _consider(self, ticket: Ticket, now: float) -> tuple[Offer | None, Obstacle | None]:
        """The job's best offer and what stands in its way. One that is clear has just been quoted."""
        planner = self._planner
        if now > ticket.quoted_at + QUOTE * self._goals.ttft:
            if not self._requote(ticket, now):
                return None, None
        elif now >= ticket.review_at:
            self._review(ticket, self._risk, now)
        offer = planner.best(ticket, now)
        obstacle = planner.obstacle(ticket, offer, now)
        current = (ticket.quoted_at, ticket.quoted_after) == (now, self.fleet.booked)
        if offer.target.available and (obstacle or current):
            return offer, obstacle
        ticket.quoted_at = -inf
        return self._consider(ticket, now)

    def _book(self, ticket: Ticket, offer: Offer, now: float) -> Booking:
        job = ticket.job
        booking = self.fleet.book(job, offer.target, offer.match, now, ticket.tail)
        self._risk.changed(offer.target)
        if ticket.late:
            booking.late = True
            self._overload.sent_late(ticket.seconds, now)
        if job.session is not None:
            self._costs.placed(job.session, offer.target)
        if job.tenant in self._fairness.flooding:
            self._fairness.sent(job.tenant, ticket.seconds)
        return booking

    def _refuse(self, ticket: Ticket, now: float) -> Refusal:
        self._overload.refused(now)
        return Refusal(ticket.job, Reason.OVERLOADED, self._overload.retry_after)

    def _trim(self) -> list[Decision]:
        """Keep the queue within its bounds, at the cost of those with the least claim."""
        queue, tuning = self._queue, self.fleet.tuning
        refusals: list[Decision] = []
        while queue.tickets and (len(queue.tickets) > tuning.queue_size or queue.bytes > tuning.queue_bytes):
            ticket = queue.last(self._fairness.served) or next(reversed(queue.tickets.values()))
            self._drop(ticket)
            refusals.append(Refusal(ticket.job, Reason.QUEUE_FULL, self._overload.retry_after))
        return refusals

    def _drop(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self.held = len(self._queue.tickets)
        if not self.held:
            self.wake_at = None

    def _follow_tuning(self) -> None:
        if self._max_hold != self.fleet.tuning.max_hold_secs:
            self._max_hold = self.fleet.tuning.max_hold_secs
            for ticket in list(self._queue.tickets.values()):
                self._queue.remove(ticket)
                self._set_due(ticket)
                ticket.alarm = min(ticket.alarm, ticket.due)
                self._queue.add(ticket)
