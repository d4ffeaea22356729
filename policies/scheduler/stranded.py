"""Lets a conversation leave a target whose memory a few long replies have taken.

Its cache is there, and room usually comes within seconds, so by its price it would never move. But long
replies can keep a target full for minutes.

The more jobs are held, the less it pays to move: the prefill delays them all, until they too would move.
"""

from heapq import nsmallest
from math import inf

from policies.fleet import Fleet
from policies.learning.replies import Replies
from policies.scheduler.goals import Goals
from policies.scheduler.memory import shortfall, size_of
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target

IMPATIENCE = 8.0
"""What each second that a late turn has waited adds to the price of waiting on."""
CRAMPED = 10.0
"""In TTFT targets: a target where any job had to wait for room so lately is no way out."""
PREFILL_WEIGHT = 2.0
"""A prefill delays others too."""
FEW = 4


class Stranded:
    def __init__(self, fleet: Fleet, goals: Goals, replies: Replies) -> None:
        self._speeds, self._goals, self._replies = fleet.speeds, goals, replies
        self.cramped_at: dict[Target, float] = {}
        """When a job last waited for room on each target."""

    def surcharge(self, ticket: Ticket, offer: Offer, now: float) -> float:
        """Where all targets are short of room, it is the same for all, and nothing moves."""
        target, goals = offer.target, self._goals
        lately = now < self.cramped_at.get(target, -inf) + CRAMPED * goals.ttft
        if offer.memory or lately or target.wants:
            return IMPATIENCE * (now - ticket.job.arrived) / (1 + goals.queued)
        return 0.0

    def soonest(self, ticket: Ticket, cheapest: Offer) -> Offer:
        """For a turn that is due: the client's own timeout is near, so its first token counts for most."""
        if not (cheapest.memory and ticket.continues):
            return cheapest
        likely = nsmallest(FEW, ticket.offers, key=lambda offer: offer.memory + offer.delay)
        weight = PREFILL_WEIGHT * (1 + self._goals.queued)
        return min((cheapest, *likely), key=lambda offer: self._start(ticket, offer) + weight * offer.delay)

    def _start(self, ticket: Ticket, offer: Offer) -> float:
        """Seconds until its prefill would begin, going by how far each reply there has come."""
        job, target, replies = ticket.job, offer.target, self._replies
        short = shortfall(offer, job, size_of(job, replies.expected(job.max_tokens)))
        streams = sorted(
            (replies.left(booking.output_tokens), booking.job.prompt.length)
            for booking in (*target.bookings, *target.mirrors)
        )
        # Any of them may be the next to end, so ends come at the sum of their rates.
        rate, steps = sum(1 / left for left, _ in streams), 0.0
        for left, tokens in streams:
            if short <= 0:
                break
            steps, rate, short = steps + 1 / rate, rate - 1 / left, short - tokens
        return steps * self._speeds.step_secs(target) + sum(booking.work for booking in target.prefilling)
