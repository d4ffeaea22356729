"""Policies that do not look at caches."""

from math import ceil

from policies.jobs import Job
from policies.ring import ring_key
from policies.rules.base import LowestCost, Policy
from policies.target import Target


class RoundRobin(Policy):
    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        return targets[self.fleet.booked % len(targets)]


class Random(Policy):
    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        return targets[self.fleet.draw(len(targets))]


class LeastLoad(LowestCost):
    def cost(self, job: Job, target: Target) -> float:
        return target.load


class PowerOfTwo(Policy):
    """The less loaded of two targets drawn at random."""

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        count = len(targets)
        if count == 1:
            return targets[0]
        first = self.fleet.draw(count)
        second = (first + 1 + self.fleet.draw(count - 1, stream=1)) % count
        return min(targets[first], targets[second], key=lambda target: target.load)


class ConsistentHash(Policy):
    """The first target on the ring that the job would not take past 1.25 times the mean load."""

    LOAD_FACTOR = 1.25

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        bound = ceil(self.LOAD_FACTOR * (sum(target.load for target in targets) + 1) / len(targets))
        with_room = [target for target in targets if target.load < bound]
        return self.fleet.ring.first(ring_key(job, targets[0].cache.block_size), with_room)
