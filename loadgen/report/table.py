"""The figures of several runs side by side, for a terminal or a page."""

from collections.abc import Callable, Mapping

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from loadgen.report.runs import Curve, Report, kinds
from loadgen.report.summary import Spread, Summary

UNKNOWN = "n/a"


def number(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    if isinstance(value, int) or value == 0 or value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.{1 if value >= 9.995 else 2 if value >= 0.9995 else 3}f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def _spread(spread: Spread, unit: float = 1) -> str:
    values = (spread.p50, spread.p90, spread.p99)
    return " / ".join(number(value * unit) for value in values if value is not None) or UNKNOWN


def errors(summary: Summary) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in summary.error_kinds.items()) or "0"


FIGURES: dict[str, Callable[[Summary], str]] = {
    "Goodput, requests/s": lambda s: number(s.goodput),
    "Good requests": lambda s: percent(s.good_share),
    "TTFT p50 / p90 / p99, s": lambda s: _spread(s.ttft_s),
    "Per token p50 / p90 / p99, ms": lambda s: _spread(s.tpot_s, 1000),
    "End to end p50 / p90 / p99, s": lambda s: _spread(s.e2e_s),
    "Held in router, p99, s": lambda s: number(s.held_s.p99),
    "Hit rate (ideal)": lambda s: f"{percent(s.hit_rate)} ({percent(s.ideal_hit_rate)})",
    "Requests": lambda s: number(s.requests),
    "Errors": errors,
    "Throughput to the end, requests/s": lambda s: number(s.throughput),
    "Output tokens/s": lambda s: number(s.output_tokens_per_s),
    "Tokens: total": lambda s: number(s.tokens.total),
    "Tokens: cached": lambda s: number(s.tokens.cached),
    "Tokens: new": lambda s: number(s.tokens.new),
    "Tokens: decode": lambda s: number(s.tokens.decode),
}


def new_table(title: str, kind: str, *columns: str) -> Table:
    """Names come from users, so they go in as `Text`, which rich does not read as markup."""
    table = Table(title=Text(f"{title} ({kind})", "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for index, name in enumerate(columns):
        table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
    return table


def show(table: Table) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 400
    console.print(table)


def print_summaries(summaries: Mapping[str, Summary], kind: str, title: str) -> None:
    names, per_table = list(summaries), 4
    for start in range(0, len(names), per_table):
        some = names[start : start + per_table]
        table = new_table(title, kind, "", *some)
        for label, figure in FIGURES.items():
            table.add_row(label, *(figure(summaries[name]) for name in some))
        show(table)


def knee_row(curve: Curve) -> tuple[str, str, str]:
    """The knee, the goodput there, and the tail at the highest measured load within it."""
    knee = curve.knee
    if not knee.load:
        return f"below {number(min(knee.points))}", UNKNOWN, UNKNOWN
    within = knee.points[max(load for load in knee.points if load <= knee.load)]
    bound = "" if knee.found else "at least "
    return bound + number(knee.load), number(knee.goodput), number(within.ttft_s.p99)


def knee_columns(unit: str) -> tuple[str, str, str]:
    return f"Knee, {unit}", "Goodput there, requests/s", "TTFT p99 just below it, s"


def print_report(report: Report) -> None:
    if report.runs:
        print_summaries({run.name: run.summary for run in report.runs}, report.kind, report.at_load)
    if curves := report.searched:
        title = f"{report.workload}: the highest load with 90% good"
        table = new_table(title, kinds(curves), "", *knee_columns(report.unit))
        for curve in curves:
            table.add_row(Text(curve.name), *knee_row(curve))
        show(table)
    for note in report.notes:
        print(note)


def progress_bars() -> Progress:
    """On a terminal only, and gone when it ends."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[detail]}"))
    return Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
