"""NVIDIA Dynamo's KV router (flags of 1.6.1), reimplemented as a baseline."""

from policies.fleet import Fleet
from policies.jobs import Decision, Job, Reason, Refusal
from policies.rules.base import LowestCost
from policies.target import Target

HOST_CREDIT = 0.75
DISK_CREDIT = 0.25
QUEUE_TOKENS = 2 * 8192
"""The queue's threshold as first shipped, times an H100's token budget."""


class Dynamo(LowestCost):
    """The least prefill tokens to come + distinct prompt tokens in flight, this job's included."""

    def cost(self, job: Job, target: Target) -> float:
        length = job.prompt.length
        match = target.cache.match(job.prompt)
        credit = match.gpu + match.pending + HOST_CREDIT * match.host + DISK_CREDIT * match.disk
        active = target.cache.pinned + length - target.in_flight(job.prompt)
        return max(0, target.prefill_tokens + length - credit) + active


class DynamoQueue(Dynamo):
    """The same, holding jobs in order of arrival while every target has a long prefill backlog."""

    def __init__(self, fleet: Fleet) -> None:
        super().__init__(fleet)
        self._queue: dict[Job, None] = {}

    def submit(self, job: Job, now: float) -> list[Decision]:
        if self.held >= self.fleet.tuning.queue_size:
            return [Refusal(job, Reason.QUEUE_FULL)]
        self._queue[job] = None
        return self.poll(now)

    def poll(self, now: float) -> list[Decision]:
        decisions = []
        while self._queue:
            job = next(iter(self._queue))
            targets = self.fleet.candidates(job)
            if targets and all(target.prefill_tokens > QUEUE_TOKENS for target in targets):
                break
            del self._queue[job]
            decisions.append(self.send(job, now))
        self.held = len(self._queue)
        return decisions

    def withdraw(self, job: Job) -> None:
        self._queue.pop(job, None)
        self.held = len(self._queue)
