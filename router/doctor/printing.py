"""A report for a terminal."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from router.doctor.findings import Check, Finding, Report, Status
from router.insight.layout import printable

MOST_NAMED = 6
_STYLES = {Status.FAULT: "bold red", Status.WARNING: "yellow", Status.OK: "green", Status.SKIPPED: "dim"}
_TROUBLE = (Status.FAULT, Status.WARNING)


def show(report: Report, subject: str) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text(f"{_count(report.replicas, 'replica')}, {subject}\n"))
    for check in report.checks:
        for line in _lines(check):
            console.print(line)
    counts = Counter(finding.status for check in report.checks for finding in check.findings)
    verdict = ", ".join(_count(counts[status], status.value) for status in _TROUBLE if counts[status])
    console.print(Text(f"\n{verdict or 'No faults'}.", "bold"))


def _lines(check: Check) -> list[Text]:
    """Lines are never broken, so that a fix can be copied. Trouble hides what is well."""
    shown = [each for each in check.findings if each.status in _TROUBLE or check.status not in _TROUBLE]
    lines = []
    for finding in shown:
        label = (f"{finding.status:<8}", _STYLES[finding.status])
        lines.append(Text.assemble(label, (f"{check.name:<15}", "bold"), printable(finding.message)))
        if finding.replicas and (finding.fix or len(shown) > 1):
            lines.append(Text.assemble((f"{'on':>21}  ", "dim"), printable(_names(finding))))
        if finding.fix:
            lines.append(Text.assemble((f"{'fix':>21}  ", "dim"), printable(finding.fix)))
    return lines


def _names(finding: Finding) -> str:
    more = len(finding.replicas) - MOST_NAMED
    return ", ".join(finding.replicas[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
