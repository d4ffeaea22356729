"""Writes a report's files. They hold lengths and times, never a prompt or a key."""

import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import msgspec

from loadgen.report.page import render_page
from loadgen.report.plots import goodput_against_load
from loadgen.report.runs import Report
from replica.command.errors import UsageError


def prepare_folder(folder: Path) -> None:
    """Before the run, so that no results are lost to a folder that cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out: cannot write to the folder {folder}: {error.strerror}") from None


def _pretty(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: object) -> None:
    sys.stdout.write(_pretty(value).decode())


def write_report(report: Report, folder: Path) -> None:
    (folder / "results.json").write_bytes(_pretty(report.to_json()))
    with (folder / "requests.jsonl").open("wb") as file:
        for run in report.runs:
            file.writelines(
                msgspec.json.encode({"policy": run.name} | asdict(r)) + b"\n" for r in run.results
            )
    (folder / "report.html").write_text(render_page(report), encoding="utf-8")
    fleet = f" on {report.setup['Replicas']}" if "Replicas" in report.setup else ""
    if chart := goodput_against_load(report, f"Goodput against load: {report.workload}{fleet}", width=860):
        (folder / "goodput.svg").write_text(chart.svg(alone=True), encoding="utf-8")
    print(f"The report is in {folder / 'report.html'}", file=sys.stderr)
