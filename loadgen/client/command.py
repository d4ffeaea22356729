"""`kvroute-loadgen run`."""

from pathlib import Path
from typing import Literal

import uvloop
from pydantic import Field

from loadgen.client.live import Interruption, LiveTest
from loadgen.client.options import ClientOptions
from loadgen.report.files import prepare_folder, print_json, write_report
from loadgen.report.runs import Report, describe_traffic
from loadgen.report.summary import TargetOptions
from loadgen.report.table import print_report, progress_bars
from loadgen.workloads.options import WorkloadOptions, open_traffic
from replica.command.options import parse
from replica.command.urls import ServerUrl


class RunOptions(TargetOptions, ClientOptions, WorkloadOptions, title=None):
    """Sends a workload to an OpenAI-style server. Ctrl-C keeps the results so far."""

    url: ServerUrl = Field(description="the server, or a router")
    out: Path | None = Field(None, title="FOLDER", description="also write a report and every result there")
    as_json: bool = Field(False, description="print the figures as JSON")
    salt: str | None = Field(
        None,
        title="TEXT",
        description="runs with one salt send the same prompts; by default each starts cold",
    )
    kind: Literal["real", "emulated"] | None = Field(None, description="the mark on the results")


def main(argv: list[str], prog: str) -> int:
    options = parse(RunOptions, argv, prog)
    traffic = open_traffic(options, read_ahead=True)
    if options.out:
        prepare_folder(options.out)
    test = LiveTest(traffic, options, options.targets(), options.warmup, progress_bars(), options.encode())
    interruption = Interruption()

    async def run() -> None:
        with test.progress, interruption.watch():
            await test.run(options.url, options.url, traffic.load, options.kind, options.salt)

    try:
        uvloop.run(run())
    finally:
        if test.runs:
            _publish(test, options)
    return 130 if interruption.happened else 0 if test.runs[0].summary.completed else 1


def _publish(test: LiveTest, options: RunOptions) -> None:
    traffic = test.traffic
    setup = describe_traffic(options, test.targets, options.warmup)
    report = Report(traffic.name, traffic.unit, test.targets, options.warmup, setup, test.runs)
    if options.as_json:
        print_json(test.runs[0].to_json())
    else:
        print_report(report)
    if options.out:
        write_report(report, options.out)
