"""A long prompt that is late anyway is computed in slices, so that other requests can pass between them.

An engine takes prompts strictly in order, and a cold 100,000 tokens would make every turn behind them late
too. A slice is the prompt's beginning, sent for one output token. It stays in the prefix cache, where the
next slice finds it, and at last the request itself.
"""

from policies.jobs import WARM_UP, Job
from policies.keys import Keys, Prompt
from policies.learning.speeds import Speeds
from policies.scheduler.tickets import Offer

SLICE = 0.45
"""Of the TTFT target."""
WORTH_SLICING = 1.3
"""In slices."""
BEYOND = 4
"""Tokens sent past a block's end. An engine keeps a hybrid model's state at the last boundary before the
prompt's last token, and under speculation a block's hash covers the tokens after it."""


class Head:
    """The first tokens of a prompt."""

    def __init__(self, prompt: Prompt, tokens: int) -> None:
        self._prompt = prompt
        self.length = self.exact_length = tokens

    def keys(self, block_size: int) -> Keys:
        return self._prompt.keys(block_size)[: self.length // block_size]


def cut(offer: Offer, job: Job, speeds: Speeds, ttft: float) -> None:
    """Make the offer one of the job's next slice, if it is worth one there."""
    target, slicing, cached = offer.target, job.slicing, offer.match.cached
    # Only events prove that the engine's tokens are ours. If they were not, all would be computed twice.
    is_proven = target.cache.exact and target.cache.trust.cause is None
    if not (slicing and is_proven and offer.work > WORTH_SLICING * SLICE * ttft):
        return
    size, start = target.cache.block_size, max(cached, slicing.end)
    tokens = int(SLICE * ttft / speeds.work(target, 1, start))
    tokens = int(SLICE * ttft / speeds.work(target, 1, start + tokens // 2))
    end = (start + tokens) // size * size + BEYOND
    if start + size <= end <= slicing.limit - size:
        offer.slice_end, offer.stall = end, speeds.work(target, end - cached, cached)


def job_of(offer: Offer, whole: Job) -> Job:
    return Job(Head(whole.prompt, offer.slice_end), whole.arrived, tenant=WARM_UP, whole=whole)
