"""One case of the suite: find the best peer rule at each load, and run `cache_aware` beside it.

Every peer runs on the first seed, at the knee and at each load past it. The leaders there then run on
every seed, and the one with the best median is the best peer for that figure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import log
from statistics import median

from loadgen.report.knee import Knee, find_knee
from loadgen.suite.cases import Case
from loadgen.suite.runs import Run, Runs
from policies.rules import POLICIES

OURS = "cache_aware"
PEERS = tuple(name for name, entry in POLICIES.items() if entry.peer)
LEADERS = 2
LIGHT = 0.7
STEP = 1.08
"""Between the loads that the knee is interpolated from."""


@dataclass(frozen=True)
class Figures:
    """Medians over the seeds, but for `refused` and the last two, which are the worst."""

    policy: str
    goodput: float
    throughput: float
    ttft_p99_s: float
    refused_share: float
    refused: int
    longest_gap_s: float
    lost_turns: int


@dataclass(frozen=True)
class Duel:
    load: float
    peer: Figures
    ours: Figures
    best_throughput: float
    """Of any peer."""


@dataclass(frozen=True)
class KneeFigures:
    policy: str
    load: float
    goodput: float


@dataclass(frozen=True)
class Standing:
    case: Case
    peer_knee: KneeFigures
    our_knee: KneeFigures
    light: Duel
    past: Duel
    double: Duel | None
    """At twice the knee, in an open loop."""


class Contest:
    def __init__(self, case: Case, runs: Runs, seeds: int, peers: Sequence[str] = PEERS) -> None:
        self._case, self._runs, self._seeds, self._peers = case, runs, range(seeds), peers

    def standing(self) -> Standing:
        case, knee = self._case, self.peer_knee()
        return Standing(
            case,
            knee,
            self.knee(OURS, knee.load * STEP),
            self._duel(self.load(LIGHT * knee.load), [knee.policy]),
            self._duel(self.load(case.past_knee * knee.load)),
            None if case.closed else self._duel(self.load(2 * knee.load)),
        )

    def peer_knee(self) -> KneeFigures:
        # The peers are ranked near a knee, where they differ; far below it all would look alike.
        near = self._on_grid(self._knee(self._peers[0], self._case.start, 0).load or self._case.start)
        leaders = self._leaders(near, lambda run: run.summary.good_share, LEADERS)
        return max((self.knee(peer, near) for peer in leaders), key=lambda knee: knee.load)

    def knee(self, policy: str, start: float) -> KneeFigures:
        knees: list[Knee] = []
        for seed in self._seeds:
            knees.append(self._knee(policy, knees[0].load or start if knees else start, seed))
        return KneeFigures(policy, median(k.load for k in knees), median(k.goodput for k in knees))

    def best_peer(self, load: float) -> Figures:
        leaders = self._leaders(load, lambda run: run.summary.goodput, LEADERS)
        return max((self.figures(peer, load) for peer in leaders), key=lambda figures: figures.goodput)

    def figures(self, policy: str, load: float) -> Figures:
        runs = [self._runs.get(self._case, policy, load, seed) for seed in self._seeds]
        summaries = [run.summary for run in runs]
        return Figures(
            policy,
            median(summary.goodput for summary in summaries),
            median(summary.throughput for summary in summaries),
            median(summary.ttft_s.p99 or 0 for summary in summaries),
            median(summary.refused / max(summary.requests, 1) for summary in summaries),
            max(summary.refused for summary in summaries),
            max(run.longest_gap_s for run in runs),
            max(run.lost_turns for run in runs),
        )

    def load(self, load: float) -> float:
        return max(1, round(load)) if self._case.closed else float(f"{load:.3g}")

    def _duel(self, load: float, peers: Sequence[str] = ()) -> Duel:
        peer = self.figures(peers[0], load) if peers else self.best_peer(load)
        throughput = peer.throughput
        if self._case.closed and not peers:
            busiest = self._leaders(load, lambda run: run.summary.throughput, 1)[0]
            throughput = max(throughput, self.figures(busiest, load).throughput)
        return Duel(load, peer, self.figures(OURS, load), throughput)

    def _leaders(self, load: float, figure: Callable[[Run], float], count: int) -> list[str]:
        return sorted(self._peers, key=lambda peer: -figure(self._runs.get(self._case, peer, load, 0)))[
            :count
        ]

    def _knee(self, policy: str, start: float, seed: int) -> Knee:
        return find_knee(
            lambda load: self._runs.get(self._case, policy, load, seed).summary,
            self._on_grid(start),
            whole=self._case.closed,
            precision=1,
            step=STEP,
            most_runs=24,
        )

    def _on_grid(self, load: float) -> float:
        """Searches that start on one grid of loads share their runs."""
        on_grid: float = STEP ** round(log(load, STEP))
        return max(1, round(on_grid)) if self._case.closed else on_grid
