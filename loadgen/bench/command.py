"""`kvroute-loadgen bench`: what the router itself costs."""

from replica.command.dispatch import Command, dispatch

BENCHMARKS = {
    "overhead": Command("loadgen.bench.overhead", "CPU, latency and memory, beside other routers"),
    "stress": Command("loadgen.bench.stress", "huge requests, many streams and start-up"),
    "index": Command("loadgen.bench.index", "decisions, events and memory of the prefix index"),
    "publisher": Command("loadgen.bench.publisher", "events on their way through Redis"),
}


def main(argv: list[str], prog: str) -> None:
    dispatch(prog, "Measure what the router itself costs.", BENCHMARKS, argv)
