"""What a new job would do to the streams on a target. This is what caps each engine's batch.

A stream is within its target if its whole reply averages `tpot` a token. A prefill stalls it, and a
larger batch slows it, so it then needs a longer reply to catch up. We know how long replies tend to be,
and so the chance that it ends too soon.
"""

from math import log

from policies.fleet import Fleet
from policies.learning.replies import BUCKET_BITS, LONGEST, Replies
from policies.scheduler.goals import SHORTEST_REPLY, Goals
from policies.scheduler.tickets import Offer
from policies.target import Target

MARGIN = 0.95
LATE_WEIGHT = 0.3
"""A stream whose first token was late has less to lose."""
RUINOUS = 9.0
KEPT_TOKENS = 2
"""An answer is reused for like jobs for as long as this many tokens may take."""


class Risk:
    def __init__(self, fleet: Fleet, goals: Goals, replies: Replies) -> None:
        self._speeds, self._goals, self._replies = fleet.speeds, goals, replies
        self._kept: dict[Target, tuple[float, dict[tuple[int, int], float]]] = {}

    def changed(self, target: Target) -> None:
        if self._kept:
            self._kept.pop(target, None)

    def of(self, offer: Offer, length: int, now: float) -> float:
        """How many streams the offer should be expected to spoil."""
        kept = self._kept.get(offer.target)
        if kept is None or kept[0] < now:
            kept = self._kept[offer.target] = (now + KEPT_TOKENS * self._goals.tpot, {})
        like = (round(4 * log(offer.stall + 0.1 * self._goals.tpot)), length >> 14)
        risk = kept[1].get(like)
        if risk is None:
            risk = kept[1][like] = self._spoiled(offer, length, now)
        return risk

    def _spoiled(self, offer: Offer, length: int, now: float) -> float:
        speeds, target, ttft = self._speeds, offer.target, self._goals.ttft
        if not target.sequences:
            return 0.0
        step = speeds.step_secs(target)
        slower = step + (speeds.sequence + speeds.context * length) * target.decode_pace.factor
        # What each further token gains on the target, without and with the job.
        gain, lesser_gain = MARGIN * self._goals.tpot - step, MARGIN * self._goals.tpot - slower
        if lesser_gain <= 0:
            return RUINOUS
        resumes = max(now, target.busy_until)
        stall = offer.stall + (0.0 if target.prefilling else max(0.0, speeds.latency - step))
        longer, spoiled = self._replies.longer, 0.0
        for booking in (*target.bookings, *target.mirrors):
            began, tokens = booking.first_output, booking.output_tokens
            if began is None:
                began = min(booking.due, resumes)
            if not booking.job.streamed:  # its tokens do not show
                tokens = int(max(0.0, now - began - target.worked + booking.worked) / step)
            needed = (resumes + stall - began - tokens * slower) / lesser_gain
            if needed <= tokens or needed <= SHORTEST_REPLY:
                continue
            already = (resumes - began - tokens * step) / gain
            if already <= SHORTEST_REPLY or already < tokens:
                already = tokens
            chance = longer[min(int(already), LONGEST) >> BUCKET_BITS]
            chance -= longer[min(int(needed), LONGEST) >> BUCKET_BITS]
            chance /= longer[min(tokens, LONGEST) >> BUCKET_BITS]
            spoiled += chance if began - booking.job.arrived <= ttft else chance * LATE_WEIGHT
        return spoiled
