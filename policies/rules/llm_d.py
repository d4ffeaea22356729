"""llm-d's two current rules (August 2026), reimplemented as baselines on an exact index."""

from math import inf

from policies.jobs import Job
from policies.rules.base import LowestCost, Policy
from policies.target import Target

HOST_WEIGHT = 0.8
WARM_SHARE = 0.8
GATE_TOKENS = 18 * 15_928
MAX_TOKENS = 4_194_304


def _matched(job: Job, target: Target) -> float:
    match = target.cache.match(job.prompt)
    return match.gpu + match.pending + HOST_WEIGHT * match.host


class Guide(LowestCost):
    """The least queued + own tokens, among the warm targets unless they are 18 s further behind."""

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        enough = WARM_SHARE * job.prompt.length
        warm = [target for target in targets if _matched(job, target) >= enough]
        others = [target.prefill_tokens for target in targets if target not in warm]
        if warm and others and min(target.prefill_tokens for target in warm) - min(others) > GATE_TOKENS:
            warm = []
        return super().choose(job, warm or targets, now)

    def cost(self, job: Job, target: Target) -> float:
        return min(MAX_TOKENS, target.prefill_tokens + job.prompt.length - _matched(job, target))


class Chart(Policy):
    """The highest 3 x match + 2 x short engine queue + 2 x free cache.

    llm-d reads the engines' gauges every 50 ms, so they are taken here from the requests in flight.
    """

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        waiting = [max(0, len(target.prefilling) - 1) for target in targets]
        most, spread = max(waiting), max(waiting) - min(waiting)
        scores = [
            3 * _matched(job, target) / max(1, job.prompt.length)
            + 2 * ((most - queued) / spread if spread else 1)
            + 2 * (1 - min(1, target.cache.pinned / (target.cache.capacity or inf)))
            for target, queued in zip(targets, waiting, strict=True)
        ]
        best = max(scores)
        tied = [target for target, score in zip(targets, scores, strict=True) if score == best]
        return tied[self.fleet.draw(len(tied))]
