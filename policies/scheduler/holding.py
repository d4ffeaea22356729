"""A held job's life: it is late once it cannot meet the TTFT target, and sent or refused when it is due.

Under pressure, jobs that can still be in time go before late ones, since only they can still be good.
"""

from math import inf

from policies.jobs import Booking, Decision, Job, Reason, Refusal
from policies.scheduler.desk import Desk
from policies.scheduler.overload import Overload
from policies.scheduler.planner import Obstacle
from policies.scheduler.queue import Queue
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target, Want

NAP = 0.5
"""In TTFT targets: how long a job that would harm the working set sleeps between looks."""
MOST_PRICED = 64
"""Offers in one round. On a large fleet the rest wait for the next, so that streams are not stalled."""
LONGEST_START_SECS = 60.0
"""Where waiting slows the demand, a job that is due is sent unless its engine is further behind than this."""


class Holding:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._goals, self._planner = desk, desk.goals, desk.planner
        self._tuning = desk.fleet.tuning
        self._max_hold = self._tuning.max_hold_secs
        self.queue = Queue()
        self.overload = Overload(desk.fleet, desk.goals, self.queue)

    def hold(self, ticket: Ticket, now: float) -> list[Decision]:
        job = ticket.job
        ticket.line = (job.priority, job.tenant if job.tenant in self._desk.fairness.flooding else None)
        ticket.waits_for = min(ticket.offers, key=lambda offer: offer.cost)
        return self._enqueue(ticket, now)

    def poll(self, now: float, priced: int) -> tuple[list[Decision], float]:
        """What can be decided now, and when to look again. `priced` offers count as the round's."""
        queue = self.queue
        self.overload.watch(now)
        self._follow_tuning()
        self._goals.queued = len(queue.tickets) / (len(self._desk.fleet.targets) or 1)
        decisions: list[Decision] = []
        for ticket in queue.ringing(now):
            queue.remove(ticket)
            decisions += self._ring(ticket, now)
        wake_at = self._round(decisions, now, priced) if queue.tickets else inf
        decisions += self._trim()
        return decisions, min(wake_at, queue.next_alarm)

    def withdraw(self, job: Job) -> None:
        if ticket := self.queue.tickets.get(job):
            self.queue.remove(ticket)

    def wants(self) -> dict[Target, list[Want]]:
        """A job can be next on a target only if it needs less room than all before it."""
        wants: dict[Target, list[Want]] = {}
        for ticket in self.queue.heads(self._desk.fairness.served, fresh_first=True):
            if (offer := ticket.waits_for) and ticket.line[1] is None:
                want, earlier = self._planner.want(ticket, offer), wants.setdefault(offer.target, [])
                if not earlier or want.tokens < earlier[-1].tokens:
                    earlier.append(want)
        return wants

    def _enqueue(self, ticket: Ticket, now: float, *, nap: bool = False) -> list[Decision]:
        """Put a ticket in the queue, unless it is already clear that it would end in a refusal."""
        may_refuse = ticket.late and not (ticket.begun or self._desk.protection.closed_loop)
        if may_refuse and self.overload.is_hopeless(ticket, now):
            return [self._refuse(ticket)]
        ticket.asleep = nap
        ticket.alarm = min(
            ticket.due,
            inf if ticket.late else self._desk.late_at(ticket),
            now + NAP * self._goals.ttft if nap else inf,
        )
        self.queue.add(ticket)
        return []

    def _ring(self, ticket: Ticket, now: float) -> list[Decision]:
        """A ticket has become late, has slept enough, or is due."""
        if not ticket.late and now >= self._desk.late_at(ticket):
            ticket.late = True
            ticket.review_at = -inf  # it may now go in slices
            self._goals.count(missed=True)
        if now < ticket.due:
            return self._enqueue(ticket, now)
        if ticket.job.slicing:  # the rest goes whole, and elsewhere if its target has no room
            ticket.job.slicing.limit = 0
        if not self._desk.requote(ticket, now):
            return [Refusal(ticket.job, Reason.NO_TARGET)]
        self._planner.begin()
        offer = self._planner.stranded.soonest(ticket, self._planner.best(ticket, now))
        if self._max_hold and self.overload.is_lasting(now) and not self._can_start(ticket, offer, now):
            if ticket.job.max_hold is None:
                self.overload.expired(now)
            return [self._refuse(ticket)]
        return [self._book(ticket, offer, now)]

    def _can_start(self, ticket: Ticket, offer: Offer, now: float) -> bool:
        if ticket.begun:
            return True
        if self._desk.protection.closed_loop:
            return max(offer.target.busy_until - now, offer.memory) < LONGEST_START_SECS
        return not self._planner.obstacle(ticket, offer, now)

    def _round(self, decisions: list[Decision], now: float, priced: int) -> float:
        """Send the held jobs that can go. Returns when to look again."""
        planner, goals, queue = self._planner, self._goals, self.queue
        if (wake_at := planner.opens_at(now)) > now:
            return wake_at
        planner.begin()
        wake_at, decided, limit = inf, len(decisions), self._desk.priced + MOST_PRICED - priced
        for ticket in queue.heads(self._desk.fairness.served, fresh_first=goals.pressure > 0):
            if self._desk.priced >= limit:
                return now + goals.tpot / 100
            if ticket.late and goals.pressure and planner.is_full():
                continue
            offer, obstacle = self._consider(ticket, now)
            if offer and obstacle and obstacle is not Obstacle.WORKING_SET:
                ticket.waits_for = None if ticket.late and obstacle is Obstacle.STREAMS else offer
                wake_at = min(wake_at, planner.defer(ticket, offer, obstacle, now))
                continue
            queue.remove(ticket)
            if offer is None:
                decisions.append(Refusal(ticket.job, Reason.NO_TARGET))
            elif obstacle:
                decisions += self._enqueue(ticket, now, nap=True)
            else:
                decisions.append(self._book(ticket, offer, now))
        if wake_at < inf:
            return wake_at
        # Those behind the ones that left have not been looked at.
        return now + (goals.tpot / 100 if len(decisions) > decided else NAP * goals.ttft)

    def _consider(self, ticket: Ticket, now: float) -> tuple[Offer | None, Obstacle | None]:
        """The job's best offer and what stands in its way. One that is clear has just been quoted."""
        planner = self._planner
        if not self._desk.renew(ticket, now):
            return None, None
        offer = ticket.stuck_on
        if offer is None or not (obstacle := planner.obstacle(ticket, offer, now)):
            offer = planner.best(ticket, now)
            obstacle = planner.obstacle(ticket, offer, now)
            ticket.stuck_on = None if obstacle is Obstacle.BACKLOG and not ticket.late else offer
        if offer.target.available and (obstacle or self._desk.is_current(ticket, now)):
            return offer, obstacle
        ticket.quoted_at = -inf
        return self._consider(ticket, now)

    def _book(self, ticket: Ticket, offer: Offer, now: float) -> Booking:
        if ticket.late:
            self.overload.sent_late(ticket.seconds_of(offer), now)
        return self._desk.book(ticket, offer, now)

    def _refuse(self, ticket: Ticket) -> Refusal:
        return Refusal(ticket.job, Reason.OVERLOADED, self.overload.retry_after)

    def _trim(self) -> list[Decision]:
        """Keep the queue within its bounds, at the cost of those with the least claim."""
        queue, tuning = self.queue, self._tuning
        refusals: list[Decision] = []
        while queue.tickets and (len(queue.tickets) > tuning.queue_size or queue.bytes > tuning.queue_bytes):
            ticket = queue.last(self._desk.fairness.served) or next(reversed(queue.tickets.values()))
            queue.remove(ticket)
            refusals.append(Refusal(ticket.job, Reason.QUEUE_FULL, self.overload.retry_after))
        return refusals

    def _follow_tuning(self) -> None:
        if self._max_hold != self._tuning.max_hold_secs:
            self._max_hold = self._tuning.max_hold_secs
            for ticket in list(self.queue.tickets.values()):
                self.queue.remove(ticket)
                self._desk.set_due(ticket)
                ticket.alarm = min(ticket.alarm, ticket.due)
                self.queue.add(ticket)
