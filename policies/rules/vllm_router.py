"""vllm-router 0.1.17's two cache-aware rules, reimplemented as baselines."""

from math import ceil

from policies.index.view import Match
from policies.jobs import Job
from policies.rules.base import LowestCost
from policies.rules.sglang import SGLang
from policies.target import Target

HOST_CREDIT = 0.8
DISK_CREDIT = 0.3


def _credit(match: Match) -> float:
    return match.gpu + match.pending + max(HOST_CREDIT * match.host, DISK_CREDIT * match.disk)


class KvAware(LowestCost):
    """The least (queued + own uncached tokens) x (requests + 1); the first target wins a tie."""

    def cost(self, job: Job, target: Target) -> float:
        uncached = max(1, ceil(job.prompt.length - _credit(target.cache.match(job.prompt))))
        return (target.prefill_tokens + uncached) * (target.load + 1)

    def break_tie(self, job: Job, tied: list[Target]) -> Target:
        return tied[0]


class CacheAware(SGLang):
    """SGLang's rule on a tree of token ids, where the less loaded of equal matches wins."""

    TREE_TOKENS = 1 << 25

    def among_best(self, tied: list[Target]) -> Target:
        return self.least_loaded(tied)
