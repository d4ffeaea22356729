"""What a report is made of: runs at one load, and curves over many."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loadgen.report.knee import Knee
from loadgen.report.summary import Kind, Summary, Targets
from loadgen.results import Result, Results
from loadgen.workloads.options import WorkloadOptions
from replica.command.options import flag

VERSION = 1
_HARMLESS_LAG_SECS = 0.025


class ClientLoad(NamedTuple):
    lag_p99_s: float
    """How late the client's own timers fired."""
    cpu_share: float

    def is_bottleneck(self, summary: Summary) -> bool:
        latency = summary.ttft_s.p90 or summary.e2e_s.p90 or 0.0
        return self.cpu_share > 0.9 or self.lag_p99_s > max(_HARMLESS_LAG_SECS, latency / 10)


@dataclass
class Run:
    name: str
    kind: Kind
    load: float
    summary: Summary
    results: Results | list[Result]
    client: ClientLoad | None = None
    whole: bool = True
    notes: list[str] = field(default_factory=list)
    replicas: list[str] = field(default_factory=list)
    """The fleet, where it is known; else only those that answered can be shown."""

    def to_json(self) -> dict[str, Any]:
        head = {"policy": self.name, "kind": self.kind, "load": self.load, "interrupted": not self.whole}
        client = self.client and self.client._asdict() | {
            "bottleneck": self.client.is_bottleneck(self.summary)
        }
        return head | self.summary.to_json() | {"client": client, "notes": self.notes}


class Curve(NamedTuple):
    name: str
    kind: Kind
    knee: Knee

    def to_json(self) -> dict[str, Any]:
        knee = self.knee
        return {
            "policy": self.name,
            "kind": self.kind,
            "knee": {"load": knee.load, "goodput": knee.goodput, "found": knee.found},
            "points": [{"load": load} | summary.to_json() for load, summary in knee.points.items()],
        }


@dataclass
class Report:
    workload: str
    unit: str
    targets: Targets
    warmup: float
    setup: dict[str, str]
    runs: list[Run]
    """All at the same load."""
    curves: list[Curve] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """Each keeps one colour in every plot."""
        return list(dict.fromkeys([*(curve.name for curve in self.curves), *(run.name for run in self.runs)]))

    @property
    def kind(self) -> str:
        return kinds(self.runs)

    @property
    def at_load(self) -> str:
        return f"{self.workload} at {float(f'{self.runs[0].load:.3g}'):g} {self.unit}"

    @property
    def searched(self) -> list[Curve]:
        """The curves with enough points to say something about a knee."""
        return [curve for curve in self.curves if len(curve.knee.points) > 1]

    @property
    def notes(self) -> list[str]:
        several = len(self.names) > 1
        own = (f"{run.name}: {note}" if several else note for run in self.runs for note in run.notes)
        return [*self.remarks, *own]

    def to_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "workload": self.workload,
            "unit": self.unit,
            "targets": self.targets._asdict(),
            "warmup": self.warmup,
            "setup": self.setup,
            "notes": self.remarks,
            "runs": [run.to_json() for run in self.runs],
            "curves": [curve.to_json() for curve in self.curves],
        }


def kinds(parts: Iterable[Run | Curve]) -> str:
    return " and ".join(dict.fromkeys(part.kind for part in parts))


def describe_traffic(options: WorkloadOptions, targets: Targets, warmup: float) -> dict[str, str]:
    """Enough to play the same traffic again."""
    given = options.model_dump(include=set(WorkloadOptions.model_fields), exclude_defaults=True)
    given |= {"trace": options.trace.name} if options.trace else {}
    flags = (f"{flag(name)} {str(value).removesuffix('.0')}" for name, value in given.items())
    return {
        "Traffic": " ".join(flags) or "the defaults",
        "Good means": f"first token within {targets.ttft_s:g} s, then {targets.tpot_s * 1000:g} ms a token",
        "Rates": "goodput is per second of sending; throughput also counts the wait for the last replies",
        "Counted": f"all but the first {warmup:.0%} of requests" if warmup else "every request",
    }
