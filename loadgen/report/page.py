"""The report as one HTML page, with no scripts and nothing to fetch."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from loadgen.report import plots, svg, table
from loadgen.report.runs import Report, kinds

_MEANINGS = {
    "simulated": "the shipped policies and a model of the engine, on a virtual clock",
    "emulated": "real routers and real HTTP, in front of a model of the engine",
    "real": "measured on the servers that were given",
}
_SMALL_PLOTS = (
    plots.ttft_distribution,
    plots.hit_rate_over_time,
    plots.requests_per_replica,
    plots.prefill_per_replica,
)


def render_page(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("loadgen.report", "assets"), autoescape=True, undefined=StrictUndefined
    )
    used = {run.kind for run in report.runs} | {curve.kind for curve in report.curves}
    return environment.get_template("report.html").render(
        report=report,
        table=table,
        kinds=kinds,
        colours={name: index % svg.COLOURS for index, name in enumerate(report.names)},
        plot_style=svg.style(),
        goodput=plots.goodput_against_load(report) if len(report.names) > 1 or report.curves else None,
        tail=plots.tail_against_load(report),
        charts=[chart for plot in _SMALL_PLOTS if (chart := plot(report))],
        meanings={kind: meaning for kind, meaning in _MEANINGS.items() if kind in used},
    )
