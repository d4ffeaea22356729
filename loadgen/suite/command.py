"""`kvroute-loadgen suite`."""

import sys
from fnmatch import fnmatch
from pathlib import Path

import msgspec
from pydantic import Field

from loadgen.suite.cases import HOLD_OUTS, ROWS, TRACES, Case
from loadgen.suite.contest import PEERS, Contest, Standing
from loadgen.suite.flood import FLOODS, Flooded, measure
from loadgen.suite.runs import Runs
from loadgen.suite.tables import print_suite
from loadgen.suite.verdicts import verdicts
from replica.command.errors import UsageError, suggest
from replica.command.options import Options, parse


class SuiteOptions(Options):
    """Simulate cache_aware beside other routers' rules: at light load, at the knee and past it.

    The exit status is 1 if a claim does not hold.
    """

    traces: Path | None = Field(
        default=None, title="FOLDER", description=f"holds {', '.join(TRACES.values())}"
    )
    hold_outs: bool = Field(default=False, description="run the variations and floods, not the 16 rows")
    only: list[str] = Field(default=[], title="PATTERN", description="only these cases, such as '*/agents'")
    peers: list[str] = Field(
        default=list(PEERS), title="POLICY", description="the rules to beat (default: all)"
    )
    seeds: int = Field(default=3, gt=0, le=100, title="N", description="each figure is a median over these")
    cache: Path | None = Field(default=None, title="FOLDER", description="keep runs here, and reuse them")
    as_json: bool = Field(default=False, description="print JSON, not tables")


def main(argv: list[str], prog: str) -> int:
    options = parse(SuiteOptions, argv, prog)
    names = _chosen(options)
    cases = [case for case in (*ROWS, *HOLD_OUTS) if case.name in names]
    runs = _open_runs(options, cases)
    standings: list[Standing] = []
    floods: list[Flooded] = []
    interrupted = False
    try:
        for case in cases:
            print(f"running {case.name}", file=sys.stderr, flush=True)
            standings.append(Contest(case, runs, options.seeds, options.peers).standing())
        for flood in (flood for flood in FLOODS if flood.name in names):
            print(f"running {flood.name}", file=sys.stderr, flush=True)
            floods.append(measure(flood, options.seeds))
    except KeyboardInterrupt:
        interrupted = True
    found = verdicts(standings, floods)
    if options.as_json:
        document = {"version": 1, "kind": "simulated", "seeds": options.seeds, "peers": options.peers}
        print(
            msgspec.json.encode(document | {"cases": standings, "floods": floods, "verdicts": found}).decode()
        )
    else:
        print_suite(standings, floods, found)
    return 130 if interrupted else int(not all(verdict.holds for verdict in found))


def _chosen(options: SuiteOptions) -> list[str]:
    for peer in options.peers:
        if peer not in PEERS:
            raise UsageError(f"--peers: {peer!r} is not one of {', '.join(PEERS)}{suggest(peer, PEERS)}")
    names = [case.name for case in (HOLD_OUTS if options.hold_outs else ROWS)]
    names += [flood.name for flood in FLOODS if options.hold_outs]
    for pattern in options.only:
        if not any(fnmatch(name, pattern) for name in names):
            raise UsageError(f"--only: no case matches {pattern!r}{suggest(pattern, names)}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in options.only or "*")]


def _open_runs(options: SuiteOptions, cases: list[Case]) -> Runs:
    for file in sorted({TRACES[case.workload] for case in cases if case.workload in TRACES}):
        if options.traces is None:
            raise UsageError(f"--traces is required: a folder that holds {file}")
        if not (options.traces / file).is_file():
            raise UsageError(f"--traces: {options.traces} has no {file}")
    try:
        if options.cache:
            options.cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--cache: cannot make {options.cache}: {error.strerror}") from None
    return Runs(options.traces or Path(), options.cache)
