"""The suite's figures for a terminal. Each cell has the best peer's figure, then ours."""

from collections.abc import Callable, Sequence

from loadgen.report.table import new_table, number, percent, show
from loadgen.suite.contest import Duel, Standing
from loadgen.suite.flood import Flooded
from loadgen.suite.verdicts import Verdict, ratio

KIND = "simulated"


def print_suite(
    standings: Sequence[Standing], floods: Sequence[Flooded], verdicts: Sequence[Verdict]
) -> None:
    if standings:
        table = new_table("The knee, in users or requests/s", KIND, "Case", "Best peer", "Load", "Goodput")
        for s in standings:
            peer, ours = s.peer_knee, s.our_knee
            table.add_row(
                s.case.name, peer.policy, _pair(peer.load, ours.load), _pair(peer.goodput, ours.goodput)
            )
        show(table)
    _print_duels("At 0.7 times the knee", standings, lambda standing: standing.light)
    _print_duels("Past the knee", standings, lambda standing: standing.past)
    _print_duels("At twice the knee", standings, lambda standing: standing.double)
    if floods:
        table = new_table("A steady tenant before and during another's flood", KIND, "Case", "p90 TTFT, s")
        for flooded in floods:
            table.add_row(flooded.flood.name, _pair(flooded.calm_p90_s, flooded.flooded_p90_s))
        show(table)
    table = new_table("Claims, as ratios to the best peer", KIND, "Claim", "Cases", "Figure", "Verdict")
    for verdict in verdicts:
        misses = ", ".join(f"{name} {number(figure)}" for name, figure in verdict.misses.items())
        outcome = "holds" if verdict.holds else f"MISSED: {misses}"
        table.add_row(verdict.claim, str(verdict.cases), number(verdict.figure), outcome)
    show(table)


def _print_duels(title: str, standings: Sequence[Standing], which: Callable[[Standing], Duel | None]) -> None:
    table = new_table(
        title, KIND, "Case", "Load", "Best peer", "Goodput", "Completed/s", "p99 TTFT, s", "Refused"
    )
    for standing in standings:
        if duel := which(standing):
            peer, ours = duel.peer, duel.ours
            table.add_row(
                standing.case.name,
                number(duel.load),
                peer.policy,
                _pair(peer.goodput, ours.goodput),
                _pair(duel.best_throughput, ours.throughput),
                _pair(peer.ttft_p99_s, ours.ttft_p99_s),
                percent(ours.refused_share),
            )
    if table.row_count:
        show(table)


def _pair(theirs: float, ours: float) -> str:
    return f"{number(theirs)} -> {number(ours)} ({ratio(ours, theirs):.2f}x)"
