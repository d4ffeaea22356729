"""sglang-router 0.3.2's `cache_aware` rule, reimplemented as a baseline."""

from policies.fleet import Fleet
from policies.jobs import Booking, Decision, Job
from policies.rules.base import Policy
from policies.rules.tree import Tree
from policies.target import Target

CACHE_THRESHOLD = 0.3
BALANCE_ABSOLUTE = 64
BALANCE_RELATIVE = 1.5


class SGLangExact(Policy):
    """The best match if it is over 30% and loads are near each other, else the least load."""

    def matched(self, job: Job, target: Target) -> int:
        return target.cache.match(job.prompt).cached

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        loads = [target.load for target in targets]
        if max(loads) - min(loads) > BALANCE_ABSOLUTE and max(loads) > BALANCE_RELATIVE * min(loads):
            return self.least_loaded(targets)
        matches = [self.matched(job, target) for target in targets]
        best = max(matches)
        if best <= CACHE_THRESHOLD * job.prompt.length:
            return self.least_loaded(targets)
        return self.among_best([t for t, match in zip(targets, matches, strict=True) if match == best])

    def among_best(self, tied: list[Target]) -> Target:
        return tied[self.fleet.draw(len(tied))]

    def least_loaded(self, targets: list[Target]) -> Target:
        least = min(target.load for target in targets)
        tied = [target for target in targets if target.load == least]
        return tied[self.fleet.draw(len(tied))]


class SGLang(SGLangExact):
    """The same on its own tree of what it has sent, which sees no evictions."""

    TREE_TOKENS = 1 << 24  # 2^26 characters

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._trees: dict[Target, Tree] = {}

    def matched(self, job: Job, target: Target) -> int:
        tree = self._trees.get(target)
        return tree.match(job.prompt, target.cache.block_size) if tree else 0

    def send(self, job: Job, now: float) -> Decision:
        decision = super().send(job, now)
        if isinstance(decision, Booking):
            target = decision.target
            if target not in self._trees:
                self._trees[target] = Tree(self.TREE_TOKENS)
            self._trees[target].add(job.prompt, target.cache.block_size)
        return decision

    def removed(self, target: Target) -> None:
        self._trees.pop(target, None)
