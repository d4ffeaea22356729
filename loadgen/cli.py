"""The `kvroute-loadgen` command."""

import sys

from replica.command.dispatch import Command, dispatch

COMMANDS = {
    "run": Command("loadgen.client.command", "send a workload to any OpenAI-style server"),
    "compare": Command(
        "loadgen.compare.command", "run one workload through several policies; write a report"
    ),
    "simulate": Command("loadgen.sim.command", "the same in simulation, with no servers"),
    "plan": Command("loadgen.plan.command", "find how many replicas a workload needs"),
    "emulate": Command("loadgen.emulator.command", "serve emulated vLLM replicas"),
    "fit": Command("loadgen.engine.fit", "measure a live replica and write its profile"),
    "suite": Command("loadgen.suite.command", "simulate the benchmark suite against other routers' rules"),
    "resize": Command(
        "loadgen.sim.resize", "simulate adding and removing a replica, with and without warming"
    ),
    "bench": Command("loadgen.bench.command", "measure what the router itself costs, beside other routers"),
}


def main() -> None:
    dispatch("kvroute-loadgen", "Load, compare and size fleets of vLLM replicas.", COMMANDS, sys.argv[1:])
