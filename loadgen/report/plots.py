"""A report's plots. Each is None when the runs do not have what it shows."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from loadgen.report.knee import knee_of
from loadgen.report.runs import Curve, Report, Run, kinds
from loadgen.report.summary import counted
from loadgen.report.svg import Axis, Chart, linear_axis, log_axis
from loadgen.report.table import number, percent
from loadgen.results import Result, Results

_WINDOWS = 24
_LEAST_PER_WINDOW = 12
_KNEE_LABELS = 6
_KNEE_LABEL_WIDTH = 84


def _legend(report: Report, parts: Iterable[Run | Curve]) -> list[tuple[str, int | None]]:
    return [(name, report.names.index(name)) for name in dict.fromkeys(part.name for part in parts)]


def goodput_against_load(
    report: Report, title: str = "Goodput against load", width: int = 1100
) -> Chart | None:
    curves = report.curves or [Curve(r.name, r.kind, knee_of({r.load: r.summary})) for r in report.runs]
    if not curves:
        return None
    checks = [run for run in report.runs if run.kind != curves[0].kind]
    points = [*(p for c in curves for p in c.knee.points.items()), *((r.load, r.summary) for r in checks)]
    key = (
        [f"Lines: {kinds(curves)}", f"diamonds: {kinds(checks)}"] if checks else [kinds(curves).capitalize()]
    )
    if any(curve.knee.found for curve in curves):
        key.append("rings: the knee, where 90% of requests are good")
    elif not report.searched:
        key.append("one load only, so no knee")
    chart = Chart(
        title,
        "  ·  ".join(key),
        linear_axis(f"load, {report.unit}", max(load for load, _ in points)),
        linear_axis("good requests per second", 1.03 * max(summary.goodput for _, summary in points)),
        _legend(report, [*curves, *checks]),
        width,
        plot_height=300,
    )
    for curve in curves:
        colour = report.names.index(curve.name)
        chart.line([(load, summary.goodput) for load, summary in curve.knee.points.items()], colour)
        for load, summary in curve.knee.points.items():
            tip = f"{curve.name} at {number(load)}: {percent(summary.good_share)} good"
            chart.dot(load, summary.goodput, colour, f"{tip}, TTFT p99 {number(summary.ttft_s.p99)} s")
    row, before = 0, -math.inf
    for curve in sorted((curve for curve in curves if curve.knee.found), key=lambda curve: curve.knee.load):
        crowded = (curve.knee.load - before) / chart.x.high * width < _KNEE_LABEL_WIDTH
        row, before = row + 1 if crowded else 0, curve.knee.load
        label = f"knee {number(curve.knee.load)}" if len(curves) <= _KNEE_LABELS else ""
        chart.knee(curve.knee.load, curve.knee.goodput, report.names.index(curve.name), label, row)
    for run in checks:
        tip = f"{run.name}, {run.kind}: {number(run.summary.goodput)}"
        chart.diamond(run.load, run.summary.goodput, report.names.index(run.name), tip)
    return chart


def tail_against_load(report: Report) -> Chart | None:
    curves = report.searched
    tails = [[(load, s.ttft_s.p99) for load, s in c.knee.points.items() if s.ttft_s.p99] for c in curves]
    loads, seconds = [p[0] for tail in tails for p in tail], [p[1] for tail in tails for p in tail]
    if not loads:
        return None
    target = report.targets.ttft_s
    chart = Chart(
        "Slowest first tokens against load",
        kinds(curves).capitalize(),
        linear_axis(f"load, {report.unit}", max(loads)),
        log_axis("TTFT p99, seconds", min(*seconds, target), max(*seconds, target)),
        [*_legend(report, curves), ("target", None)],
    )
    chart.line([(0, target), (chart.x.high, target)], None)
    for curve, tail in zip(curves, tails, strict=True):
        chart.line(tail, report.names.index(curve.name))
    return chart


def ttft_distribution(report: Report) -> Chart | None:
    """Failed requests never get a first token, so a line with errors ends below 100%."""
    shares, lines = np.linspace(0, 1, 201), []
    for run in report.runs:
        sent = counted(run.results, report.warmup)
        waits = [r.first_token - r.scheduled for r in sent if r.first_token is not None and not r.error]
        if waits:
            top = 100 * len(waits) / (len(waits) + run.summary.errors)
            lines.append((run, np.quantile(waits, shares).tolist(), (shares * top).tolist()))
    if not lines:
        return None
    least, most = min(waits[0] for _, waits, _ in lines), max(waits[-1] for _, waits, _ in lines)
    chart = Chart(
        "Time to first token",
        report.kind.capitalize(),
        log_axis("seconds", least, max(most, report.targets.ttft_s)),
        linear_axis("requests at least this quick", 100, "%"),
        _legend(report, (run for run, _, _ in lines)),
    )
    chart.upright(report.targets.ttft_s, "target")
    for run, waits, heights in lines:
        chart.line(list(zip(waits, heights, strict=True)), report.names.index(run.name))
    return chart


def hit_rate_over_time(report: Report) -> Chart | None:
    known = [
        (run, Results(r for r in counted(run.results, 0) if r.cached_tokens is not None))
        for run in report.runs
    ]
    known = [(run, results) for run, results in known if results]
    if not known:
        return None
    chart = Chart(
        "Hit rate over time",
        report.kind.capitalize(),
        linear_axis("seconds from the start", max(results[-1].scheduled for _, results in known)),
        linear_axis("prompt tokens from cache", 100, "%"),
        [*_legend(report, (run for run, _ in known)), ("ideal", None)],
    )
    chart.line(
        _windows(max((results for _, results in known), key=len), lambda r: r.ideal_cached_tokens), None
    )
    for run, results in known:
        chart.line(_windows(results, lambda r: r.cached_tokens or 0), report.names.index(run.name))
    return chart


def _windows(results: Results, hit: Callable[[Result], int]) -> list[tuple[float, float]]:
    count = min(len(results), max(2, min(_WINDOWS, len(results) // _LEAST_PER_WINDOW)))
    edges = (len(results) * n // count for n in range(count + 1))
    windows = ([results[n] for n in range(start, end)] for start, end in pairwise(edges))
    return [
        (w[len(w) // 2].scheduled, 100 * sum(map(hit, w)) / sum(r.prompt_tokens for r in w)) for w in windows
    ]


def requests_per_replica(report: Report) -> Chart | None:
    return _per_replica(report, "Load per replica: requests", "requests", lambda _: 1)


def prefill_per_replica(report: Report) -> Chart | None:
    def computed(result: Result) -> int:
        return 0 if result.cached_tokens is None else result.prompt_tokens - result.cached_tokens

    return _per_replica(report, "Load per replica: prefill", "prompt tokens computed", computed)


def _per_replica(report: Report, title: str, label: str, weight: Callable[[Result], int]) -> Chart | None:
    loads: list[tuple[Run, list[tuple[str, int]]]] = []
    for run in report.runs:
        totals = Counter(dict.fromkeys(run.replicas or run.summary.replica_requests, 0))
        for result in counted(run.results, report.warmup):
            if result.replica is not None:
                totals[result.replica] += weight(result)
        if totals.total():
            loads.append((run, list(totals.items())))
    if not loads:
        return None
    count = max(len(totals) for _, totals in loads)
    ticks = [(index + 0.5, str(index + 1)) for index in range(0, count, math.ceil(count / 16))]
    chart = Chart(
        title,
        report.kind.capitalize(),
        Axis("replica", 0, count, ticks),
        linear_axis(label, max(total for _, totals in loads for _, total in totals)),
        _legend(report, (run for run, _ in loads)),
    )
    width = 0.76 / len(loads)
    for place, (run, bars) in enumerate(loads):
        for index, (replica, total) in enumerate(bars):
            start, tip = index + 0.12 + place * width, f"{run.name}, {replica}: {total:,}"
            chart.bar(start, start + width, total, report.names.index(run.name), tip)
    return chart
