"""Simulated runs of the suite's cases, each made once and kept on disk."""

from collections import Counter
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import msgspec
from xxhash import xxh3_128_hexdigest

import policies
from loadgen.report.summary import Summary, counted, summarize
from loadgen.results import Results
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.suite.cases import Case
from loadgen.workloads.base import Traffic
from loadgen.workloads.options import WorkloadOptions, open_traffic
from policies.rules import POLICIES

VERSION = 1
WARMUP = 0.15
BLOCK_SIZE = 256
"""For the dense profile. Its own 16 tokens would take 2.5 times as long to simulate."""


class Run(msgspec.Struct):
    summary: Summary
    longest_gap_s: float
    """The longest that a user waited for a reply to begin, through refusals and retries."""
    lost_turns: int
    """Turns that a user gave up after the SDK's retries."""


class Runs:
    def __init__(self, traces: Path, folder: Path | None) -> None:
        self._traces = traces
        self._folder = folder
        self._known: dict[str, Run] = {}

    def results(self, case: Case, policy: str, load: float, seed: int) -> Results:
        traffic = _traffic(case.traffic(self._traces, seed).model_dump_json(exclude_none=True))
        scenario = Scenario(
            case.engine(), case.replicas, policy, seed=seed, routers=case.routers, block_size=BLOCK_SIZE
        )
        return simulate(traffic.at(load), scenario, ideal=False)

    def get(self, case: Case, policy: str, load: float, seed: int) -> Run:
        scenario = (replace(case, start=0, variation=""), policy, f"{load:.4g}", seed)
        name = xxh3_128_hexdigest(repr((VERSION, *scenario, _source_of(policy))).encode())
        if name not in self._known:
            path = self._folder / f"{name}.json" if self._folder else None
            if path and path.exists():
                self._known[name] = msgspec.json.decode(path.read_bytes(), type=Run)
            else:
                self._known[name] = run_of(case, self.results(case, policy, load, seed))
                if path:
                    partial = path.with_suffix(".part")
                    partial.write_bytes(msgspec.json.encode(self._known[name]))
                    partial.replace(path)
        return self._known[name]


def run_of(case: Case, results: Results) -> Run:
    longest, lost = 0.0, 0
    since: dict[int, float] = {}
    refusals: Counter[int] = Counter()
    for result in counted(results, WARMUP):
        if result.user is None:
            continue
        began = since.setdefault(result.user, result.scheduled)
        longest = max(longest, (result.first_token or result.ended or began) - began)
        refusals[result.user] = refusals[result.user] + 1 if result.error else 0
        lost += bool(result.error) and refusals[result.user] % 3 == 0
        if not result.error:
            del since[result.user]
    return Run(summarize(results, case.targets(), WARMUP), longest, lost)


@lru_cache(maxsize=12)
def _traffic(options: str) -> Traffic:
    return open_traffic(WorkloadOptions.model_validate_json(options), keep=True)


@cache
def _source_of(policy: str) -> str:
    """Runs are kept until the simulator or the policy changes."""
    root = Path(policies.__file__).parent.parent
    folders = ["loadgen/engine", "loadgen/sim", "loadgen/workloads", "policies/index", "policies/rules"]
    if not POLICIES[policy].peer:
        folders.append("policies")
    paths = sorted(
        p for folder in folders for p in (root / folder).rglob("*") if p.suffix in (".py", ".yaml")
    )
    return xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))
