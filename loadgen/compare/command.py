"""`kvroute-loadgen compare`."""

from loadgen.compare.experiment import Experiment
from loadgen.compare.options import CompareOptions
from loadgen.report.files import prepare_folder, print_json, write_report
from loadgen.report.table import print_report
from loadgen.workloads.options import open_traffic
from replica.command.options import parse

_WORKLOAD = "documents"
"""It fills a fleet with a third of the streamed tokens that `chat` takes, so two cores can emulate it."""
_LIVE_SECS = 40.0
_SIMULATED_SECS = 300.0


def main(argv: list[str], prog: str) -> int:
    options = parse(CompareOptions, argv, prog)
    if not (options.trace or options.workload):
        options.workload = _WORKLOAD
    if not (options.trace or options.requests or options.duration):
        options.duration = _SIMULATED_SECS if options.simulated else _LIVE_SECS
    # With no tokenizer, only ids let our router match the emulator's events, as it matches a real engine's.
    if options.modelled and not (
        options.router or options.tokenizer or "prompts" in options.model_fields_set
    ):
        options.prompts = "ids"
    known = options.modelled or "profile" in options.model_fields_set
    profile = options.engine_profile() if known else None
    experiment = Experiment(options, open_traffic(options, read_ahead=not options.simulated), profile)
    prepare_folder(options.out)
    try:
        experiment.run()
    finally:
        report = experiment.report()
        if report.runs or report.curves:
            write_report(report, options.out)
            if options.as_json:
                print_json(report.to_json())
            else:
                print_report(report)
    return 0 if all(run.summary.completed for run in report.runs) else 1
