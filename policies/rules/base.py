"""The interface of a policy."""

from policies.fleet import Fleet
from policies.jobs import Booking, Decision, Job, Outcome, Reason, Refusal
from policies.target import Target, Want


class Policy:
    """Decides where a job runs. Most policies only write `choose`, and send every job at once.

    One that also decides when overrides `submit`, `poll` and `withdraw`, and keeps `held` and `wake_at`.
    """

    held = 0
    wake_at: float | None = None

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        """One of `targets`, which all may take the job. Changes nothing."""
        raise NotImplementedError

    def terms(self, job: Job, targets: list[Target], now: float) -> dict[Target, dict[str, float]]:
        """Each target's `cost` for the job, and what it is made of. Changes nothing."""
        return {target: {"cost": float(target.load)} for target in targets}

    def submit(self, job: Job, now: float) -> list[Decision]:
        return [self.send(job, now)]

    def send(self, job: Job, now: float) -> Decision:
        targets = self.fleet.candidates(job)
        if not targets:
            return Refusal(job, Reason.NO_TARGET)
        target = self.choose(job, targets, now)
        return self.fleet.book(job, target, target.cache.match(job.prompt), now)

    def poll(self, now: float) -> list[Decision]:
        """Decide what can be decided among the held jobs."""
        return []

    def withdraw(self, job: Job) -> None:
        """Forget a held job."""

    def prefilled(self, booking: Booking, now: float) -> None:
        """A booking has shown its first output."""

    def released(self, booking: Booking, outcome: Outcome, now: float) -> None:
        """A booking has ended."""

    def mirrored(self, booking: Booking, now: float) -> None:
        """Another router has booked this. Its first output and its end are told as for our own."""

    def wants(self) -> dict[Target, list[Want]]:
        """For the other routers: the jobs that are held for each target, and could be next there."""
        return {}

    def removed(self, target: Target) -> None:
        """A target has left the pool."""

    def status(self, now: float) -> dict[str, float]:
        """What an operator may want to know of its state."""
        return {}


class LowestCost(Policy):
    """Chooses the target of least `cost`."""

    def cost(self, job: Job, target: Target) -> float:
        raise NotImplementedError

    def choose(self, job: Job, targets: list[Target], now: float) -> Target:
        costs = [self.cost(job, target) for target in targets]
        least = min(costs)
        return self.break_tie(job, [t for t, cost in zip(targets, costs, strict=True) if cost == least])

    def break_tie(self, job: Job, tied: list[Target]) -> Target:
        return tied[self.fleet.draw(len(tied))]

    def terms(self, job: Job, targets: list[Target], now: float) -> dict[Target, dict[str, float]]:
        return {target: {"cost": float(self.cost(job, target))} for target in targets}
