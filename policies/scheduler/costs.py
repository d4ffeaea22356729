"""What a job costs on each target, in seconds."""

from collections import OrderedDict
from math import inf

from policies.fleet import Fleet
from policies.index.view import Match
from policies.learning.replies import Replies
from policies.learning.residents import Residents
from policies.scheduler import slices
from policies.scheduler.fairness import Fairness
from policies.scheduler.goals import Goals
from policies.scheduler.memory import shortfall, size_of, wait_for_room
from policies.scheduler.protection import Protection
from policies.scheduler.risk import Risk
from policies.scheduler.tickets import Offer, Ticket
from policies.target import Target

WORK = 1.0
WORK_PER_STREAM = 0.5
"""Besides its own time, a second of prefill delays the jobs to come, and each stream on the target."""
COPY = 10.0
"""Computing what another target holds also takes cache for a second copy."""
QUEUED = 3.0
"""And it delays each held job. Where all targets have a queue, moving a conversation only shifts waits."""
EVICTION = 5.0
"""An evicted conversation also evicts another when it returns, and so on."""
ROOM = 2.0
"""Prefills stretch the replies that a job must wait out for room."""
MISS = 2.0
LOYALTY = 0.1
ADAPTER = 0.1
"""In TTFT targets: a request that misses its targets, moving a conversation, and loading an adapter."""
SETTLING = 32.0
"""In TTFT targets under full pressure, for each GPU cache's worth of other conversations on a target."""
HOT_COPIES = 2
HOT_STREAMS = 6
HOT_IMBALANCE = 4
"""A prefix spreads once it has drawn twice its length, or a few streams, and another target has far less."""
FEW, MOST_WEIGHED = 4, 12
"""Risk is worked out for a few of the cheapest offers, and for more while one could still win."""
QUICK_TOKENS = 5
"""With no pressure, a prefill no longer than this many tokens' time is no risk to a stream."""
MAX_SESSIONS = 100_000


class Costs:
    def __init__(
        self,
        fleet: Fleet,
        goals: Goals,
        replies: Replies,
        protection: Protection,
        fairness: Fairness,
        residents: Residents,
    ) -> None:
        self._fairness, self._residents = fairness, residents
        self._tuning, self._speeds = fleet.tuning, fleet.speeds
        self._goals, self._replies, self._protection = goals, replies, protection
        self._sessions: OrderedDict[int, str] = OrderedDict()

    def quote(self, ticket: Ticket, targets: list[Target], matches: list[Match], now: float) -> None:
        """Give the ticket an offer from each target, with the terms that depend on what it holds."""
        job, speeds = ticket.job, self._speeds
        length = job.prompt.length
        offers = ticket.offers = []
        deepest, evicts = -1, self._protection.counts_harm and not ticket.begun
        least, match, pace = inf, matches[0], 0.0
        for target, own in zip(targets, matches, strict=True):
            # Most targets of a large fleet hold the same, and are as fast as the one before.
            if own != match or target.prefill_pace.factor != pace:
                match, pace = own, target.prefill_pace.factor
                gpu, host, disk, pending, shared, cached = match
                work = speeds.work(target, length - cached + job.extra_tokens, cached)
                # A hybrid model will keep a state where the shared part ends, which later prompts hit.
                gain = speeds.work(target, shared - cached, cached) if shared > cached else 0.0
            offer = Offer(target, match, work, speeds.latency + work, -gain)
            if host or disk:
                offer.delay += speeds.fetch(target, host, disk)
            if job.adapter is not None and job.adapter not in target.active_adapters:
                offer.affinity += ADAPTER * self._goals.ttft
            if evicts:
                offer.harm = self._protection.harm(target, length - gpu - pending, now)
            if cached > deepest:
                warmest, deepest = offer, cached
            if offer.delay < least:
                least = offer.delay
            offers.append(offer)
        ticket.least_delay = least
        if deepest or job.session is not None:
            self._price_leaving(ticket, warmest, deepest)
        if self._residents.matter and self._goals.pressure:
            self._price_settling(ticket, now)

    def _price_settling(self, ticket: Ticket, now: float) -> None:
        others, goals = self._residents.others(ticket.earlier, now), self._goals
        dearness = SETTLING * goals.pressure * goals.ttft
        for offer in ticket.offers:
            target = offer.target
            if target.cache.capacity:
                offer.affinity += (
                    dearness * target.decode_pace.factor * others.get(target, 0) / target.cache.capacity
                )

    def _price_leaving(self, ticket: Ticket, warmest: Offer, deepest: int) -> None:
        goals, session = self._goals, ticket.job.session
        hinted = None if session is None else self._sessions.get(hash(session))
        dearness, loyalty = (
            COPY * (1 + goals.pressure) + QUEUED * goals.queued * ticket.continues,
            LOYALTY * goals.ttft,
        )
        if self._fairness.is_overrun(warmest.target, ticket.job.tenant):
            dearness = loyalty = 0.0
        for offer in ticket.offers:
            target = offer.target
            if offer.match.cached == deepest:
                if hinted is not None and target.name == hinted:
                    offer.affinity -= loyalty
                continue
            # Where fetching is slower than computing, a copy saves time and is not charged for.
            if (copy := offer.delay - warmest.delay) <= 0:
                continue
            if copy > offer.work:
                copy = offer.work
            if not ticket.continues and is_hot(warmest.target, target, deepest):
                offer.affinity -= 1.01 * copy * (1 + WORK + WORK_PER_STREAM * target.sequences)
            else:
                offer.affinity += dearness * copy + loyalty * ticket.continues

    def price_loads(self, ticket: Ticket, risk: Risk, now: float) -> None:
        """Fill in the terms that depend on what the targets are running, and the sum."""
        job, offers, speeds, goals = ticket.job, ticket.offers, self._speeds, self._goals
        reply = self._replies.expected(job.max_tokens)
        own_step = (speeds.sequence + speeds.context * job.prompt.length) * job.sequences
        size, longest = size_of(job, reply), 0.0
        # Only turns of conversations need to pass: other jobs can as well go to another target.
        sliced = ticket.late and now < ticket.due and self._protection.is_on and self._tuning.slice_prompts
        for offer in offers:
            target, work = offer.target, offer.work
            offer.slice_end, offer.stall = 0, work
            if sliced:
                slices.cut(offer, job, speeds, goals.ttft)
            streams, step = target.sequences, speeds.step_secs(target)
            offer.crowding = work * (WORK + WORK_PER_STREAM * streams) + reply * (step + streams * own_step)
            offer.memory = offer.risk = 0.0
            if streams and (short := shortfall(offer, job, size)):
                offer.memory = wait_for_room(target, short, ROOM * self._replies.mean * step)
            offer.cost = offer.delay + offer.affinity + EVICTION * offer.harm + offer.crowding + offer.memory
            if streams and work > longest:
                longest = work
        if not goals.pressure and longest < QUICK_TOKENS * goals.tpot:
            return
        if len(offers) > FEW:
            offers = sorted(offers, key=lambda offer: offer.cost + max(now, offer.target.busy_until))
        # In a large fleet, the dearer offers need only be kept from looking better than they are.
        best = inf
        for place, offer in enumerate(offers):
            start = max(now, offer.target.busy_until)
            if place >= FEW and (place >= MOST_WEIGHED or offer.cost + start >= best):
                likely = max(offers[0].risk, offers[1].risk)
                for dearer in offers[place:]:
                    dearer.risk = likely
                    dearer.cost += likely
                return
            offer.risk = MISS * goals.ttft * risk.of(offer, job.prompt.length, now)
            offer.cost += offer.risk
            best = min(best, offer.cost + start)

    def placed(self, session: str, target: Target) -> None:
        sessions = self._sessions
        sessions[hash(session)] = target.name
        sessions.move_to_end(hash(session))
        if len(sessions) > MAX_SESSIONS:
            sessions.popitem(last=False)


def is_hot(holder: Target, other: Target, tokens: int) -> bool:
    """Whether a shared prefix of so many tokens has drawn so much to its holder that a copy will pay."""
    intake = holder.intake - tokens
    return (intake > HOT_COPIES * tokens and intake > HOT_IMBALANCE * other.intake) or (
        holder.sequences > HOT_STREAMS + HOT_IMBALANCE * other.sequences
    )
