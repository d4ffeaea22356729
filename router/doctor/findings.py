"""What an examination says. This is also the JSON of `POST /doctor` and `kvroute doctor --json`."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct


class Status(StrEnum):
    """From the worst down."""

    FAULT = "fault"  # it costs hits or requests now
    WARNING = "warning"  # the router copes, and could do better
    OK = "ok"
    SKIPPED = "skipped"


class Finding(Struct):
    status: Status
    message: str
    fix: str | None = None
    replicas: list[str] = []


class Check(Struct):
    name: str
    status: Status
    findings: list[Finding]


class Report(Struct):
    ok: bool
    """No check found a fault."""
    replicas: int
    checks: list[Check]


def fault(message: str, fix: str, *replicas: str) -> Finding:
    return Finding(Status.FAULT, message, fix, list(replicas))


def warning(message: str, fix: str, *replicas: str) -> Finding:
    return Finding(Status.WARNING, message, fix, list(replicas))


def ok(message: str, *replicas: str) -> Finding:
    return Finding(Status.OK, message, None, list(replicas))


def skipped(message: str, *replicas: str) -> Finding:
    return Finding(Status.SKIPPED, message, None, list(replicas))


def sum_up(name: str, findings: Iterable[Finding]) -> Check:
    """What many replicas have in common is said once."""
    merged: dict[tuple[str, str | None], Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.message, finding.fix), finding)
        if first is not finding:
            first.replicas += finding.replicas
    ordered = sorted(merged.values(), key=lambda finding: list(Status).index(finding.status))
    ordered = ordered or [skipped("No replica could be tested.")]
    return Check(name, ordered[0].status, ordered)
