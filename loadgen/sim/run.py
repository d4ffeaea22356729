"""Plays a workload against a simulated fleet."""

from collections.abc import Iterator
from functools import partial

from loadgen.results import Result, Results
from loadgen.sim.clock import Clock
from loadgen.sim.fleet import Call, Fleet
from loadgen.sim.prompts import PiecePrompt
from loadgen.sim.scenario import Scenario
from loadgen.workloads.base import ClosedLoop, Request, Workload
from loadgen.workloads.ideal import IdealCache

# As the OpenAI and Anthropic SDKs do.
RETRIES = 2


def simulate(workload: Workload, scenario: Scenario, *, ideal: bool = True) -> Results:
    """One result for every attempt, in the order sent. The same arguments give the same results.

    Without `ideal`, `ideal_cached_tokens` is not worked out, which saves time.
    """
    simulation = Simulation(workload, scenario, ideal=ideal)
    simulation.run()
    return simulation.results


class Simulation:
    """`results` can be read after `run` was interrupted; those in flight then have not `ended`."""

    def __init__(
        self, workload: Workload, scenario: Scenario, *, ideal: bool = True, fleet: type[Fleet] = Fleet
    ) -> None:
        self.results = Results()
        self._clock = Clock()
        self.fleet = fleet(scenario, self._clock)
        self._ideal = IdealCache() if ideal else None
        if isinstance(workload, ClosedLoop):
            self._duration = workload.duration
            self._users = workload.users()
            for user in range(len(self._users)):
                self._next_turn(user)
        else:
            self._expect(workload.requests())

    def run(self) -> None:
        self._clock.run()

    def _expect(self, requests: Iterator[Request]) -> None:
        request = next(requests, None)
        if request is not None:
            self._clock.at(request.time, self._arrive, (request, requests))

    def _arrive(self, arrival: tuple[Request, Iterator[Request]]) -> None:
        request, rest = arrival
        prompt = PiecePrompt(request)
        self.fleet.send(Call(request, prompt, self._record(request, prompt), lambda *_: None))
        self._expect(rest)

    def _next_turn(self, user: int) -> None:
        request = next(self._users[user], None)
        if request is not None and (at := self._clock.now + request.time) <= self._duration:
            self._clock.at(at, self._attempt, (user, request, RETRIES))

    def _attempt(self, attempt: tuple[int, Request, int]) -> None:
        user, request, retries = attempt
        prompt = PiecePrompt(request)
        result = self._record(request, prompt, user)
        self.fleet.send(Call(request, prompt, result, partial(self._turn_ended, user, retries)))

    def _turn_ended(self, user: int, retries: int, call: Call, retry_after: float | None) -> None:
        if retry_after is None or not retries:
            self._next_turn(user)
        elif (at := self._clock.now + retry_after) <= self._duration:
            self._clock.at(at, self._attempt, (user, call.request, retries - 1))

    def _record(self, request: Request, prompt: PiecePrompt, user: int | None = None) -> Result:
        result = Result(self._clock.now, prompt.length, user=user, tenant=request.tenant)
        if self._ideal:
            result.ideal_cached_tokens = self._ideal.admit(request)
        self.results.append(result)
        return result
