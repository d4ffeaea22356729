"""One round of planning: each job in turn picks its cheapest target, and goes if that target is ready.

A job that must wait for its target adds to the wait that later jobs see there, so they look elsewhere.
Nothing is promised, though: the next round starts afresh.
"""

from enum import Enum
from math import inf

from policies.fleet import Fleet
from policies.learning.replies import Replies
from policies.scheduler.costs import MISS
from policies.scheduler.goals import Goals
from policies.scheduler.memory import needs, shortfall, size_of
from policies.scheduler.protection import Protection
from policies.scheduler.risk import Risk
from policies.scheduler.slices import SLICE
from policies.scheduler.stranded import Stranded
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target, Want

MARGIN = 0.93
"""Of the TTFT target, that plans count on."""
LEAD = 0.03
SHORT = 0.1
"""In TTFT targets. A target takes any job when its backlog is under the first, or one that keeps it
under the second."""
CALM_WAIT = 5.0
"""With no pressure, a second in a queue weighs this much more, which keeps the tail short."""
FIRST_RISK, LAST_RISK, LATE_RISK = 0.1, 0.6, 0.15
"""Streams that a job may spoil under full pressure: at once, at its last chance, and once it is late."""
SHORT_TURN_RISK = 5.0
"""A conversation's late turn will be sent in the end. If it is short, holding it only leaves memory idle."""
LEAST_PRESSURE = 0.2
FORBIDDEN = 1e6
_SAME = 1e-9


class Obstacle(Enum):
    BACKLOG = "backlog"
    MEMORY = "memory"
    STREAMS = "streams"
    WORKING_SET = "working_set"
    TURN = "turn"


class Planner:
    def __init__(self, fleet: Fleet, goals: Goals, replies: Replies, protection: Protection, risk: Risk):
        self._fleet, self._goals, self._replies = fleet, goals, replies
        self._protection, self._risk = protection, risk
        self.stranded = Stranded(fleet, goals, replies)
        self._claims: dict[Target, float] = {}
        """Prefill that waiting jobs intend for each target."""
        self._contested: dict[Target, tuple[int, str | None]] = {}
        self._reserved: dict[Target, tuple[int, str | None]] = {}
        """Targets where a job waits for streams to catch up, or for memory, each with that job's line."""

    def begin(self) -> None:
        self._claims.clear()
        self._contested.clear()
        self._reserved.clear()

    def wait(self, target: Target, now: float) -> float:
        """Until a prompt sent there now would start."""
        if not target.prefilling:
            return 0.0
        latency = self._fleet.speeds.latency
        first = next(iter(target.prefilling))
        # A first token that is overdue says that the target is slower than we thought, or stuck,
        # unless it waits for room, which is priced apart.
        overdue = now - first.due - 2 * latency if first.job.streamed and not first.squeezed else 0.0
        return max(0.0, target.busy_until - now) + latency + max(0.0, overdue) * len(target.prefilling)

    def cost(self, ticket: Ticket, offer: Offer, now: float) -> float:
        goals, target = self._goals, offer.target
        wait = (self.wait(target, now) if target.prefilling else 0.0) + self._claims.get(target, 0.0)
        cost = offer.cost + wait * (1 + CALM_WAIT * (1 - goals.pressure))
        if not ticket.late and now - ticket.job.arrived + wait + offer.delay > MARGIN * goals.ttft:
            cost += MISS * goals.ttft
        elif ticket.late and ticket.continues:
            cost += self.stranded.surcharge(ticket, offer, now)
        if offer.harm and self._is_harmful(ticket, offer, now):
            cost += FORBIDDEN
        return cost

    def best(self, ticket: Ticket, now: float) -> Offer:
        offers = ticket.offers
        if len(offers) == 1:
            return offers[0]
        least = inf
        tied: list[Offer] = []
        for offer in offers:
            # Waiting only adds to an offer's own cost.
            if offer.cost <= least + _SAME and (cost := self.cost(ticket, offer, now)) <= least + _SAME:
                if cost < least - _SAME:
                    least, tied = cost, []
                tied.append(offer)
        if len(tied) == 1:
            return tied[0]
        target = self._fleet.break_tie(ticket.job, [offer.target for offer in tied], tied[0].match.shared)
        return next(offer for offer in tied if offer.target is target)

    def obstacle(self, ticket: Ticket, offer: Offer, now: float) -> Obstacle | None:
        """Why the job cannot take the offer now."""
        goals, job, target = self._goals, ticket.job, offer.target
        pressure, waited = goals.pressure, now - job.arrived
        if offer.harm and self._is_harmful(ticket, offer, now):
            return Obstacle.WORKING_SET
        backlog = max(0.0, target.busy_until - now) + self._claims.get(target, 0.0)
        if backlog > self._lead() and backlog + offer.work > SHORT * goals.ttft:
            return Obstacle.BACKLOG
        if target in self._contested and (ticket.late or self._contested[target] != ticket.line):
            return Obstacle.TURN
        if target in self._reserved and (not pressure or self._reserved[target] != ticket.line):
            return Obstacle.TURN
        if shortfall(offer, job, size_of(job, self._replies.expected(job.max_tokens))):
            return Obstacle.MEMORY
        if target.wants and self._gives_way(ticket, offer):
            return Obstacle.TURN
        if ticket.late:
            allowed = LATE_RISK / pressure if pressure else inf
            if self._protection.closed_loop and offer.work < SLICE * goals.ttft:
                allowed = max(allowed, SHORT_TURN_RISK)
        elif pressure or offer.risk:
            patience = max(MARGIN * goals.ttft - offer.delay - 2 * goals.tpot, _SAME)
            allowed = FIRST_RISK + (LAST_RISK - FIRST_RISK) * min(1.0, waited / patience) ** 2
            allowed /= max(pressure, LEAST_PRESSURE)
        else:
            return None
        if allowed < inf and self._risk.of(offer, job.prompt.length, now) > allowed:
            return Obstacle.STREAMS
        return None

    def defer(self, ticket: Ticket, offer: Offer, obstacle: Obstacle, now: float) -> float:
        """Note that the job waits for this offer. Returns when the obstacle may have gone by itself."""
        goals, target = self._goals, offer.target
        if obstacle is Obstacle.MEMORY:
            self.stranded.cramped_at[target] = now
        if obstacle is Obstacle.BACKLOG:
            claimed = self._claims.get(target, 0.0)
            ready = max(now, target.busy_until) + claimed + offer.delay
            if not goals.pressure or ready < ticket.job.arrived + MARGIN * goals.ttft:
                self._claims[target] = claimed + offer.work
            if (opens_at := target.busy_until - 0.9 * self._lead()) > now:
                return opens_at
        elif obstacle is Obstacle.STREAMS and not ticket.late:
            self._contested.setdefault(target, ticket.line)
            return now + 2 * goals.tpot
        elif obstacle is Obstacle.MEMORY and (not goals.pressure or not ticket.late):
            # Under pressure smaller jobs of its own line may use the room that is too little for it.
            self._reserved.setdefault(target, ticket.line)
        return now + 10 * goals.tpot

    def _lead(self) -> float:
        return max(LEAD * self._goals.ttft, self._fleet.speeds.leeway)

    def opens_at(self, now: float) -> float:
        """When a target's backlog will first let it take a job; not later than now if one can already."""
        earliest = min((t.busy_until for t in self._fleet.targets if t.available), default=now)
        return earliest - max(SHORT * self._goals.ttft, self._fleet.speeds.leeway)

    def is_full(self) -> bool:
        """Whether jobs in time are waiting for every target."""
        return len(self._contested) >= len(self._fleet.targets)

    def _is_harmful(self, ticket: Ticket, offer: Offer, now: float) -> bool:
        protection, job = self._protection, ticket.job
        # Slices must begin early enough for others to pass between them.
        until = ticket.due - offer.work if offer.slice_end else ticket.due
        return protection.is_on and now < min(until, job.arrived + protection.hold_secs(offer.harm))

    def want(self, ticket: Ticket, offer: Offer) -> Want:
        job = ticket.job
        tokens = int(size_of(job, self._replies.expected(job.max_tokens))) - (offer.in_flight or 0)
        return Want(job.priority, ticket.late, ticket.rank, tokens)

    def _gives_way(self, ticket: Ticket, offer: Offer) -> bool:
        """To another router's more urgent job that fits. Else both would take the same room at once."""
        ours, target = self.want(ticket, offer), offer.target
        return any(
            theirs < ours
            and needs(target, theirs.tokens) <= 0
            and (ticket.late or needs(target, theirs.tokens + ours.tokens) > 0)
            for theirs in target.wants
        )
