"""The `simulate` command."""

import json

from pydantic import Field

from loadgen.engine.options import ProfileOptions
from loadgen.report.summary import Summary, TargetOptions, summarize
from loadgen.report.table import print_summaries
from loadgen.results import Results
from loadgen.sim.coarse import coarse_block_size
from loadgen.sim.run import Simulation
from loadgen.sim.scenario import Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic
from policies.rules import POLICIES
from policies.tuning import Tuning
from replica.command.options import parse
from replica.command.policy import PolicyNames


class SimulateOptions(TargetOptions, ProfileOptions, WorkloadOptions, title="fleet"):
    """Play a workload through routing policies against modelled replicas, in simulated time."""

    replicas: int = Field(default=4, gt=0, le=1024, title="N", description="how many replicas")
    policy: PolicyNames = Field(
        min_length=1,
        default=["round_robin", "cache_aware"],
        title="NAME",
        description=f"one or more, with commas (default round_robin,cache_aware): {', '.join(POLICIES)}",
    )
    routers: int = Field(default=1, gt=0, le=64, title="N", description="routers that share the traffic")
    events: bool = Field(default=True, description="whether routers hear the replicas' cache events")
    max_hold_secs: float = Field(default=Tuning().max_hold_secs, ge=0, description="longest wait in a router")
    block_size: int | None = Field(
        default=None,
        gt=0,
        title="TOKENS",
        description="blocks of a dense profile (default: up to 1% of a mean prompt)",
    )
    as_json: bool = Field(default=False, description="print a list with one object for each policy")


def main(argv: list[str], prog: str) -> int:
    options = parse(SimulateOptions, argv, prog)
    profile, traffic = options.engine_profile(), open_traffic(options)
    targets = options.targets(profile)
    # Policies get only the targets that were given, as a router does.
    tuning = Tuning(options.max_hold_secs, options.ttft_target, options.tpot_target)
    block_size = options.block_size or coarse_block_size(traffic.at(), profile)
    summaries: dict[str, Summary] = {}
    interrupted = None
    for policy in options.policy:
        scenario = Scenario(
            profile,
            options.replicas,
            policy,
            tuning,
            options.seed,
            options.routers,
            options.events,
            block_size=block_size,
        )
        simulation = Simulation(traffic.at(), scenario)
        results = simulation.results
        try:
            simulation.run()
        except KeyboardInterrupt:
            interrupted = policy
            results = Results(each for each in results if each.ended is not None)
        summaries[policy] = summarize(results, targets, options.warmup)
        if interrupted:
            break

    if options.as_json:
        run = {
            "kind": "simulated",
            "workload": traffic.name,
            "profile": profile.name,
            "replicas": options.replicas,
        }
        rows = [
            {"policy": policy, **run, "interrupted": policy == interrupted, **summary.to_json()}
            for policy, summary in summaries.items()
        ]
        print(json.dumps(rows, indent=2))
    else:
        title = f"{traffic.name} at {traffic.load:.4g} {traffic.unit}, {options.replicas} x {profile.name}"
        named = {_label(policy, policy == interrupted): summary for policy, summary in summaries.items()}
        print_summaries(named, "simulated", title)
    return 130 if interrupted else 0


def _label(policy: str, interrupted: bool) -> str:
    return policy + "\n(reimplemented rule)" * POLICIES[policy].peer + "\n(interrupted)" * interrupted
