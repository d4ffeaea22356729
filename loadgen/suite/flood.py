"""One tenant floods the fleet while another goes on as before."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import merge
from statistics import median

from loadgen.engine.profile import load_profile
from loadgen.report.summary import Spread
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.suite.runs import BLOCK_SIZE
from loadgen.workloads.base import OpenLoop, Request
from loadgen.workloads.options import WorkloadOptions, open_traffic

BEGINS, ENDS = 60.0, 300.0
STEADY, FLOOD = "steady", "flood"


@dataclass(frozen=True)
class Flood:
    profile: str
    workload: str
    rate: float
    """The steady tenant's traffic."""
    flood_rate: float
    """Of prompts that share nothing: about twice what the fleet can serve."""

    @property
    def name(self) -> str:
        return f"{self.profile.partition('-')[0]}/{self.workload}/flood"


FLOODS = [
    Flood("dense-8b", "chat", 4, 60),
    Flood("hybrid-27b", "chat", 2, 24),
    Flood("hybrid-27b", "rag", 1, 24),
]


@dataclass(frozen=True)
class Flooded:
    """The steady tenant's p90 TTFT, as the median over the seeds. A refusal counts as endless."""

    flood: Flood
    calm_p90_s: float
    flooded_p90_s: float


@dataclass(frozen=True)
class _Tenants:
    starts: dict[str, tuple[float, OpenLoop]]

    def requests(self) -> Iterator[Request]:
        return merge(*map(self._of, self.starts), key=lambda request: request.time)

    def _of(self, tenant: str) -> Iterator[Request]:
        start, workload = self.starts[tenant]
        return (replace(request, time=start + request.time, tenant=tenant) for request in workload.requests())


def measure(flood: Flood, seeds: int, policy: str = "cache_aware") -> Flooded:
    calm, flooded = ([_p90(flood, seed, policy, on) for seed in range(seeds)] for on in (False, True))
    return Flooded(flood, median(calm), median(flooded))


def _p90(flood: Flood, seed: int, policy: str, flooding: bool) -> float:
    starts = {STEADY: (0.0, _open_loop(flood.workload, flood.rate, ENDS, seed))}
    if flooding:
        starts[FLOOD] = (BEGINS, _open_loop("unique", flood.flood_rate, ENDS - BEGINS, seed))
    scenario = Scenario(load_profile(flood.profile), policy=policy, seed=seed, block_size=BLOCK_SIZE)
    results = simulate(_Tenants(starts), scenario, ideal=False)
    steady = [result for result in results if result.tenant == STEADY and result.scheduled >= BEGINS]
    return Spread.of([(result.first_token or 1e9) - result.scheduled for result in steady]).p90 or 0.0


def _open_loop(name: str, rate: float, duration: float, seed: int) -> OpenLoop:
    options = WorkloadOptions.model_validate(
        {"workload": name, "rate": rate, "duration": duration, "seed": seed}
    )
    workload = open_traffic(options).at()
    assert isinstance(workload, OpenLoop)
    return workload
