"""Whether a job fits in a target's cache beside the requests that are running there."""

from policies.jobs import Job
from policies.target import Target

USABLE = 0.98
STATE_BLOCKS = 6
"""A hybrid model's request holds two recurrent states while it prefills."""


def shortfall(target: Target, job: Job, reply_tokens: float) -> float:
    """Tokens that must come free first. An idle target, or one of unknown size, takes anything."""
    cache = target.cache
    if not (cache.capacity and target.sequences):
        return 0.0
    needed = job.prompt.length + job.extra_tokens + reply_tokens * job.sequences
    if cache.hybrid:
        needed += STATE_BLOCKS * cache.block_size
    short = cache.pinned + target.overhead + needed - USABLE * cache.capacity
    if short <= 0:
        return 0.0
    return short if short > job.prompt.length + needed else max(0.0, short - target.in_flight(job.prompt))


def wait_for_room(target: Target, short: float, reply_secs: float) -> float:
    """About how long until `short` tokens come free, when each reply takes `reply_secs`."""
    share = max(short / max(target.context, 1), 1 / target.sequences)
    # Prompts that were sent with no room for them are still waiting in the engine.
    return min(share, 1.0) * reply_secs + sum(booking.work for booking in target.prefilling)
