"""What the scheduler must show, each as a bound on a ratio to the best peer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean

from loadgen.suite.contest import LIGHT, Standing
from loadgen.suite.flood import Flooded

LONGEST_GAP_SECS = 120.0
"""A user who waits longer than this for a reply to begin, or gives a turn up, counts as starved."""


@dataclass(frozen=True)
class Verdict:
    claim: str
    figure: float
    """The worst of the cases, unless the claim is about their mean."""
    cases: int
    misses: dict[str, float]

    @property
    def holds(self) -> bool:
        return not self.misses


def ratio(ours: float, theirs: float) -> float:
    """A peer that serves nothing well is taken to serve one request in 100 seconds."""
    return ours / max(theirs, 0.01)


def verdicts(standings: Sequence[Standing], floods: Sequence[Flooded] = ()) -> list[Verdict]:
    return [verdict for verdict in _all(standings, floods) if verdict.cases]


def _all(standings: Sequence[Standing], floods: Sequence[Flooded]) -> Iterator[Verdict]:
    def each(figure: Callable[[Standing], float], among: Sequence[Standing] = standings) -> dict[str, float]:
        return {standing.case.name: figure(standing) for standing in among}

    def knee(standing: Standing) -> float:
        return ratio(standing.our_knee.load, standing.peer_knee.load)

    def goodput_past(standing: Standing) -> float:
        return ratio(standing.past.ours.goodput, standing.past.peer.goodput)

    def completed_past(standing: Standing) -> float:
        return ratio(standing.past.ours.throughput, standing.past.best_throughput)

    light = f"At {LIGHT} times the knee"
    yield _least(f"{light}, goodput", 0.98, each(lambda s: ratio(s.light.ours.goodput, s.light.peer.goodput)))
    yield _most(
        f"{light}, p99 TTFT", 1.1, each(lambda s: ratio(s.light.ours.ttft_p99_s, s.light.peer.ttft_p99_s))
    )
    yield _most(f"{light}, refusals", 0, each(lambda s: s.light.ours.refused))

    yield _least("The knee", 0.98, each(knee))
    # Where no peer has a knee, a ratio to it would carry any mean.
    with_knee = [s for s in standings if s.peer_knee.load]
    knees = each(knee, with_knee)
    yield _mean(
        "The knee's geometric mean", 1.05, knees, lambda values: geometric_mean(values) if all(values) else 0
    )

    kept = each(lambda s: ratio(s.past.ours.goodput, s.peer_knee.goodput), with_knee)
    yield _mean(
        "Past the knee, the mean share kept of the best peer's goodput at its knee", 0.85, kept, fmean
    )
    yield _least("Past the knee, goodput", 1, each(goodput_past))

    agents = [s for s in standings if s.case.closed]
    no_host = [s for s in agents if not s.case.host]
    yield _least("Agents with no host tier, goodput", 2, each(goodput_past, no_host))
    yield _least("Agents with no host tier, completed requests", 1.2, each(completed_past, no_host))
    gaps = each(lambda s: s.past.ours.longest_gap_s, agents)
    yield _most("Agents, the longest wait for a reply in seconds", LONGEST_GAP_SECS, gaps)
    yield _most("Agents, turns given up", 0, each(lambda s: s.past.ours.lost_turns, agents))

    doubles = {
        s.case.name: ratio(s.double.ours.goodput, s.double.peer.goodput) for s in standings if s.double
    }
    yield _least("Open loops at twice the knee, goodput", 2, doubles)

    hosted = [s for s in agents if s.case.host and s.case.profile.startswith("hybrid")]
    yield _least(
        "Agents on the hybrid model with a host tier, completed requests", 1, each(completed_past, hosted)
    )
    yield _least("Agents on the hybrid model with a host tier, goodput", 1.5, each(goodput_past, hosted))

    shared = {s.case.name: ratio(s.past.ours.goodput, s.alone.goodput) for s in standings if s.alone}
    yield _least("Two routers against one, goodput past the knee", 0.95, shared)
    slowed = {f.flood.name: ratio(f.flooded_p90_s, f.calm_p90_s) for f in floods}
    yield _most("A tenant's p90 TTFT under another's flood, against before", 1.5, slowed)


def _least(claim: str, bound: float, figures: dict[str, float]) -> Verdict:
    misses = {name: figure for name, figure in figures.items() if figure < bound}
    return Verdict(f"{claim}: at least {bound:g}", min(figures.values(), default=0), len(figures), misses)


def _most(claim: str, bound: float, figures: dict[str, float]) -> Verdict:
    misses = {name: figure for name, figure in figures.items() if figure > bound}
    return Verdict(f"{claim}: at most {bound:g}", max(figures.values(), default=0), len(figures), misses)


def _mean(
    claim: str, bound: float, figures: dict[str, float], mean: Callable[[list[float]], float]
) -> Verdict:
    figure = mean(list(figures.values())) if figures else 0.0
    return Verdict(
        f"{claim}: at least {bound:g}", figure, len(figures), {"mean": figure} if figure < bound else {}
    )
