"""The `resize` command: what adding or removing a replica does to TTFT, with and without warming."""

import json
from dataclasses import replace

import numpy as np
from pydantic import Field
from rich.console import Console
from rich.table import Table

from loadgen.engine.options import ProfileOptions
from loadgen.sim.coarse import coarse_block_size
from loadgen.sim.fleet import Fleet
from loadgen.sim.run import Simulation
from loadgen.sim.scaling import ScaledFleet
from loadgen.sim.scenario import AddReplica, RemoveReplica, Scenario
from loadgen.workloads.base import Workload
from loadgen.workloads.options import WorkloadOptions, open_traffic
from replica.command.errors import UsageError
from replica.command.options import parse

_COLUMNS = {
    "unchanged": "no change",
    "settled": "new size\nall along",
    "plain": "changed,\nno help",
    "helped": "changed,\nhelped",
}


class ResizeOptions(ProfileOptions, WorkloadOptions, title="fleet"):
    """Simulate adding the last replica of a fleet and removing one, and compare the p90 TTFT that follows."""

    replicas: int = Field(default=4, ge=2, le=1024, title="N", description="the larger of the two sizes")
    routers: int = Field(default=1, gt=0, le=64, title="N", description="routers that share the traffic")
    change_at: float = Field(default=120, gt=0, title="SECS", description="when the fleet changes")
    window: float = Field(default=30, gt=0, title="SECS", description="how long after that requests count")
    seeds: int = Field(default=4, gt=0, title="N", description="runs to pool, counting up from --seed")
    block_size: int | None = Field(default=None, gt=0, title="TOKENS", description="as for simulate")
    as_json: bool = Field(default=False, description="print one object")


def compare(options: ResizeOptions) -> dict[str, dict[str, float]]:
    """For `add` and `remove`, the p90 TTFT in seconds of each of `_COLUMNS`."""
    profile, at, size = options.engine_profile(), options.change_at, options.replicas
    ttfts: dict[str, list[float]] = {}
    for seed in range(options.seed, options.seed + options.seeds):
        traffic = open_traffic(
            options.model_copy(update={"seed": seed, "duration": at + options.window}), keep=True
        )
        block_size = options.block_size or coarse_block_size(traffic.at(), profile)
        large = Scenario(profile, size, seed=seed, routers=options.routers, block_size=block_size)
        small = replace(large, replicas=size - 1)
        grown = replace(small, changes=(AddReplica(at),))
        shrunk = replace(large, changes=(RemoveReplica(at, seed % size),))
        for name, scenario, fleet in (
            ("small", small, Fleet),
            ("large", large, Fleet),
            ("add plain", grown, Fleet),
            ("add helped", grown, ScaledFleet),
            ("remove plain", shrunk, Fleet),
            ("remove helped", shrunk, ScaledFleet),
        ):
            ttfts.setdefault(name, []).extend(_ttfts(traffic.at(), scenario, fleet, at))
    if not all(ttfts.values()):
        raise UsageError(f"the workload sends nothing after {at:g} s; lower --change-at, or raise --requests")
    p90 = {name: float(np.percentile(times, 90)) for name, times in ttfts.items()}
    return {
        change: dict(
            zip(_COLUMNS, (p90[old], p90[new], p90[f"{change} plain"], p90[f"{change} helped"]), strict=True)
        )
        for change, old, new in (("add", "small", "large"), ("remove", "large", "small"))
    }


def _ttfts(workload: Workload, scenario: Scenario, fleet: type[Fleet], since: float) -> list[float]:
    """A request with no first token counts with the time until it ended."""
    simulation = Simulation(workload, scenario, ideal=False, fleet=fleet)
    simulation.run()
    later = (result for result in simulation.results if result.scheduled >= since)
    return [(r.first_token or r.ended or r.scheduled) - r.scheduled for r in later]


def main(argv: list[str], prog: str) -> int:
    options = parse(ResizeOptions, argv, prog)
    changes = compare(options)
    if options.as_json:
        print(json.dumps({"kind": "simulated", "p90_ttft_s": changes}, indent=2))
        return 0
    table = Table(
        "", *_COLUMNS.values(), title=f"p90 TTFT in ms, over the next {options.window:g} s (simulated)"
    )
    for change, p90 in changes.items():
        table.add_row(change, *(f"{seconds * 1000:,.0f}" for seconds in p90.values()))
    Console().print(table)
    return 0
