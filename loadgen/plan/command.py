"""`kvroute-loadgen plan`."""

from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import Field

from loadgen.compare.simulated import SimulatedTest
from loadgen.engine.options import ProfileOptions
from loadgen.plan.sizing import Size, smallest_fleet
from loadgen.report.files import print_json
from loadgen.report.knee import Knee, find_knee
from loadgen.report.runs import describe_traffic
from loadgen.report.summary import TargetOptions
from loadgen.report.table import UNKNOWN, errors, new_table, number, percent, progress_bars, show
from loadgen.sim.scenario import Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic
from policies.tuning import Tuning
from replica.command.options import parse

_POLICIES = ("round_robin", "cache_aware")
_HOST_CACHE = 4.0
_SECS = 300.0
_WARMUP = 0.15
_STEADY_TARGETS = 10
"""A fleet a tenth too small builds a queue as long as the TTFT target only after this many such targets."""


class PlanOptions(TargetOptions, ProfileOptions, WorkloadOptions, title="plan"):
    """Simulate fleets to find how many replicas keep 90% of a workload's requests good."""

    max_replicas: int = Field(256, gt=0, le=1024, title="N", description="give up beyond this many")
    headroom: bool = Field(False, description="also find the load up to which each fleet is enough")
    as_json: bool = Field(False, description="print a list with one object for each set-up")


class Answer(NamedTuple):
    policy: str
    host_cache: float
    size: Size
    knee: Knee | None
    """Of that fleet: how far the load can grow before it needs another replica."""

    def to_json(self) -> dict[str, Any]:
        size, knee = self.size, self.knee
        return {
            "policy": self.policy,
            "host_cache": self.host_cache,
            "kind": "simulated",
            "replicas": size.replicas if size.enough else None,
            "knee": knee and {"load": knee.load, "found": knee.found},
        } | size.summary.to_json()


def main(argv: list[str], prog: str) -> int:
    options = parse(PlanOptions, argv, prog)
    if not options.trace:
        # A fleet is sized for its steady state, which a built-in workload takes a while to reach.
        options.duration = options.duration or (None if options.requests else _SECS)
        options.warmup = options.warmup if "warmup" in options.model_fields_set else _WARMUP
    profile = options.engine_profile()
    test = SimulatedTest(open_traffic(options), options.targets(profile), options.warmup, progress_bars())
    tuning = Tuning(ttft_target_secs=options.ttft_target, tpot_target_secs=options.tpot_target)
    answers: list[Answer] = []
    try:
        with test.progress:
            for host_cache in (0.0,) if options.host_cache == 0 else (0.0, profile.host_cache or _HOST_CACHE):
                for policy in _POLICIES:
                    start = answers[-1].size.replicas if answers and answers[-1].size.enough else 4
                    scenario = Scenario(
                        profile.but(host_cache=host_cache), start, policy, tuning, options.seed
                    )
                    size, knee = _size(test, scenario, options.max_replicas, options.headroom)
                    answers.append(Answer(policy, host_cache, size, knee))
    finally:
        if answers and options.as_json:
            print_json([answer.to_json() for answer in answers])
        elif answers:
            _print(answers, test, options, profile.name)
    return 0 if any(answer.size.enough for answer in answers) else 1


def _size(test: SimulatedTest, scenario: Scenario, most: int, headroom: bool) -> tuple[Size, Knee | None]:
    traffic, name = test.traffic, scenario.policy
    size = smallest_fleet(
        lambda count: test.run(name, replace(scenario, replicas=count), traffic.load).summary,
        scenario.replicas,
        most,
    )
    if not (headroom and size.enough and traffic.scalable):
        return size, None
    fleet = replace(scenario, replicas=size.replicas)
    # The knee should lie short of what one more replica would carry.
    return size, find_knee(
        lambda load: size.summary if load == traffic.load else test.run(name, fleet, load).summary,
        traffic.load,
        whole=traffic.closed,
        precision=0.12,
        step=1 + 1 / size.replicas,
        most_runs=4,
    )


def _print(answers: list[Answer], test: SimulatedTest, options: PlanOptions, profile: str) -> None:
    traffic = test.traffic
    title = f"Replicas of {profile} for {traffic.name} at {traffic.load:.4g} {traffic.unit}"
    columns = "Host memory", "Replicas", "Good", "TTFT p99, s", "Hit rate"
    last = [f"Enough up to, {traffic.unit}"] if options.headroom else []
    table = new_table(title, "simulated", "Routing", *columns, *last)
    for policy, host_cache, (replicas, summary, enough), knee in answers:
        limit = UNKNOWN if knee is None else "at least " * (not knee.found) + number(knee.load)
        table.add_row(
            policy,
            f"{host_cache:g}x GPU cache" if host_cache else "none",
            str(replicas) if enough else f"not with {replicas}",
            percent(summary.good_share),
            number(summary.ttft_s.p99),
            percent(summary.hit_rate),
            *([limit] if options.headroom else []),
        )
    show(table)
    setup = describe_traffic(options, test.targets, options.warmup)
    print(
        f"Good means {setup['Good means']}. Counted: {setup['Counted']}. Add spares for failures and peaks."
    )
    sent = min(answer.size.summary.requests / (answer.size.summary.offered_rate or 1) for answer in answers)
    if not traffic.closed and sent < (steady := _STEADY_TARGETS * test.targets.ttft_s):
        print(
            f"This sizes a burst of {number(sent)} s. The same rate kept up may need more replicas: "
            f"give at least {number(steady)} s of traffic."
        )
    short = [answer.size for answer in answers if not answer.size.enough]
    if any(size.replicas < options.max_replicas for size in short):
        print("Where a fleet is not enough, doubling it had not helped: requests miss even unqueued.")
    if kinds := next((errors(size.summary) for size in short if size.summary.errors), None):
        print(f"Errors: {kinds}. --max-context leaves out requests that are too long for the model.")
