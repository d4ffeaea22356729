"""Whether a job fits in a target's cache beside the requests that are running there."""

from policies.jobs import Job
from policies.scheduler.tickets import Offer
from policies.target import Target

STATE_BLOCKS = 3
"""For the recurrent state of a hybrid model's request."""


def needs(target: Target, tokens: float) -> float:
    """Tokens that must come free for a request that shares nothing with what is running. May be negative.

    An idle target, or one of unknown size, takes anything.
    """
    cache = target.cache
    if not (cache.capacity and target.sequences):
        return 0.0
    if cache.hybrid:
        tokens += STATE_BLOCKS * cache.block_size
    return cache.pinned + target.overhead + tokens - cache.capacity


def size_of(job: Job, reply_tokens: float) -> float:
    return job.prompt.length + job.extra_tokens + reply_tokens * job.sequences


def shortfall(offer: Offer, job: Job, size: float) -> float:
    """Tokens that must come free first."""
    target = offer.target
    short = needs(target, size)
    if short <= 0:
        return 0.0
    if offer.in_flight is None:
        offer.in_flight = target.in_flight(job.prompt)
    return max(0.0, short - offer.in_flight)


def wait_for_room(target: Target, short: float, reply_secs: float) -> float:
    """About how long until `short` tokens come free, when each reply takes `reply_secs`."""
    share = max(short / max(target.context, 1), 1 / target.sequences)
    # Prompts that were sent with no room for them are still waiting in the engine.
    return min(share, 1.0) * reply_secs + sum(booking.work for booking in target.prefilling)
