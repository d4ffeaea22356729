"""Simulated runs of one workload, for `compare` and `plan`."""

from dataclasses import dataclass

from rich.markup import escape
from rich.progress import Progress

from loadgen.report.runs import Run
from loadgen.report.summary import Targets, summarize
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.workloads.base import Traffic


@dataclass
class SimulatedTest:
    traffic: Traffic
    targets: Targets
    warmup: float
    progress: Progress

    def run(self, name: str, scenario: Scenario, load: float) -> Run:
        detail = f"simulating {load:.3g} {self.traffic.unit} on {len(scenario.profiles)} replicas"
        bar = self.progress.add_task(escape(name), total=None, detail=detail)
        try:
            results = simulate(self.traffic.at(load), scenario)
        finally:
            self.progress.remove_task(bar)
        return Run(name, "simulated", load, summarize(results, self.targets, self.warmup), results)
