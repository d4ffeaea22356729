"""The `cache_aware` policy."""

from policies.jobs import Job
from policies.rules.base import LowestCost
from policies.target import Target


class CacheAware(LowestCost):
    def cost(self, job: Job, target: Target) -> float:
        new_tokens = job.prompt.length - target.cache.match(job.prompt).cached + job.extra_tokens
        return target.prefill_tokens + new_tokens * (2 + 0.5 * target.load) + 16 * target.load

    def break_tie(self, job: Job, tied: list[Target]) -> Target:
        return self.fleet.break_tie(job, tied)
