"""One case of the suite: find the best peer rule at each load, and run `cache_aware` beside it.

Every peer runs on the first seed, near the knee and past it. The leader, and the runner-up if it is
close, then run on every seed, and the one with the better median is the best peer for that figure.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import log, sqrt
from statistics import median

from loadgen.report.knee import GOOD_SHARE, Knee, find_knee, knee_of
from loadgen.report.summary import Summary
from loadgen.suite.cases import Case
from loadgen.suite.runs import Runs
from policies.rules import POLICIES

OURS = "cache_aware"
PEERS = tuple(name for name, entry in POLICIES.items() if entry.peer)
LIGHT = 0.7
STEP = 1.08
"""Between the loads that a knee is interpolated from."""
CLOSE_SHARE, CLOSE_GOODPUT = 0.99, 0.9
SURVIVORS = 2
"""How many of the best peers past the knee go on to twice the knee."""


@dataclass(frozen=True)
class Figures:
    """Medians over the seeds, but for the last three, which are the worst."""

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
    alone: Figures | None
    """Past the knee with one router, where the case has more."""


class Contest:
    def __init__(self, case: Case, runs: Runs, seeds: int, peers: Sequence[str] = PEERS) -> None:
        self._case, self._runs, self._seeds, self._peers = case, runs, range(seeds), peers

    def standing(self) -> Standing:
        case, knee = self._case, self.peer_knee()
        light, past, double = self.loads(knee)
        alone = Contest(replace(case, routers=1), self._runs, len(self._seeds))
        return Standing(
            case,
            knee,
            self._our_knee(knee.load or case.start, past, double),
            self._duel(light, [knee.policy]),
            self._duel(past, self._peers),
            self._duel(double, self.ranked(past, _goodput, self._peers)[:SURVIVORS]) if double else None,
            alone.figures(OURS, past) if case.routers > 1 else None,
        )

    def loads(self, knee: KneeFigures) -> tuple[float, float, float | None]:
        """Light, past the knee, and twice the knee. Where no peer has one, the case's start stands in."""
        case = self._case
        knee = replace(knee, load=knee.load or case.start)
        if case.closed:
            return max(1, round(LIGHT * knee.load)), max(1, round(case.past_knee * knee.load)), None
        light, past, double = (float(f"{share * knee.load:.3g}") for share in (LIGHT, case.past_knee, 2))
        return light, past, double

    def peer_knee(self) -> KneeFigures:
        # Far below a knee all peers look alike, so they are ranked near the first one's.
        near = self._on_grid(self._search(self._peers[0], self._case.start, 0).load or self._case.start)
        leaders = self._leaders(near, lambda summary: summary.good_share, self._peers, CLOSE_SHARE)
        return max((self._knee(peer, near) for peer in leaders), key=lambda knee: knee.load)

    def best_peer(self, load: float, peers: Sequence[str]) -> tuple[Figures, float]:
        """The one with the most goodput, and the most throughput of any."""
        leaders = [self.figures(peer, load) for peer in self._leaders(load, _goodput, peers, CLOSE_GOODPUT)]
        best = max(leaders, key=lambda figures: figures.goodput)
        if self._case.closed:
            leaders.append(self.figures(self.ranked(load, self._throughput, peers)[0], load))
        return best, max(figures.throughput for figures in leaders)

    def figures(self, policy: str, load: float) -> Figures:
        runs = [self._runs.get(self._case, policy, load, seed) for seed in self._seeds]
        summaries = [run.summary for run in runs]
        return Figures(
            policy,
            median(summary.goodput for summary in summaries),
            median(map(self._throughput, summaries)),
            median(summary.ttft_s.p99 or 0 for summary in summaries),
            median(summary.refused / max(summary.requests, 1) for summary in summaries),
            max(summary.refused for summary in summaries),
            max(run.longest_gap_s for run in runs),
            max(run.lost_turns for run in runs),
        )

    def ranked(self, load: float, figure: Callable[[Summary], float], peers: Sequence[str]) -> list[str]:
        return sorted(peers, key=lambda peer: -figure(self._first_seed(peer, load)))

    def _throughput(self, summary: Summary) -> float:
        """A closed loop's is per second of sending, so that one long last reply does not dilute it."""
        if self._case.closed:
            return summary.offered_rate * summary.completed / max(summary.requests, 1)
        return summary.throughput

    def _first_seed(self, policy: str, load: float) -> Summary:
        return self._runs.get(self._case, policy, load, 0).summary

    def _leaders(
        self, load: float, figure: Callable[[Summary], float], peers: Sequence[str], close: float
    ) -> list[str]:
        first, *rest = self.ranked(load, figure, peers)[:2]
        bar = close * figure(self._first_seed(first, load))
        return [first, *(peer for peer in rest if figure(self._first_seed(peer, load)) > bar)]

    def _duel(self, load: float, peers: Sequence[str]) -> Duel:
        peer, throughput = self.best_peer(load, peers)
        return Duel(load, peer, self.figures(OURS, load), throughput)

    def _knee(self, policy: str, start: float) -> KneeFigures:
        first = self._search(policy, start, 0)
        knees = [first, *(self._search(policy, first.load or start, seed) for seed in self._seeds[1:])]
        return KneeFigures(policy, median(k.load for k in knees), median(k.goodput for k in knees))

    def _our_knee(self, peer_knee: float, past: float, double: float | None) -> KneeFigures:
        """In an open loop it often lies between the two loads past the peer's, whose runs are made anyway."""
        if double is None or self._first_seed(OURS, past).good_share < GOOD_SHARE:
            return self._knee(OURS, peer_knee * STEP)
        knees = []
        for seed in self._seeds:
            points = {load: self._runs.get(self._case, OURS, load, seed).summary for load in (past, double)}
            if points[past].good_share < GOOD_SHARE:
                knees.append(self._search(OURS, past / STEP, seed))
                continue
            while (knee := knee_of(points)).found:
                low = max(load for load in points if load <= knee.load)
                high = min(load for load in points if load > low)
                if high < low * STEP**2:
                    break
                middle = float(f"{sqrt(low * high):.3g}")
                points[middle] = self._runs.get(self._case, OURS, middle, seed).summary
            knees.append(knee)
        return KneeFigures(OURS, median(k.load for k in knees), median(k.goodput for k in knees))

    def _search(self, policy: str, start: float, seed: int) -> Knee:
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


def _goodput(summary: Summary) -> float:
    return summary.goodput
