"""What an overhead benchmark leaves out: heavy requests beside other streams, many streams, start-up."""

import asyncio
import json
import random
import resource
import subprocess
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import uvloop
from pydantic import Field
from rich.console import Console
from rich.table import Table

from loadgen.bench import corpus
from loadgen.bench.contenders import OURS, Running, command_for, running
from loadgen.bench.mocks import Mocks, mock_replicas
from loadgen.bench.traffic import open_streams, post
from replica.command.options import Options, parse

Figures = dict[str, float]


class StressOptions(Options):
    """Time heavy requests, and how much they delay other streams. The replicas are mocks."""

    passed_on = "serve_args"

    streams: int = Field(10_000, ge=1, title="N", description="open at once, as far as the file limit allows")
    seed: int = Field(0, description="picks the texts")
    as_json: bool = Field(False, description="print JSON")
    serve_args: list[str] = Field([], description="flags for `kvroute serve`, such as --chat-template FILE")


def _cases(rng: random.Random) -> dict[str, tuple[Iterator[bytes], int]]:
    return {
        "1 KB chat, for comparison": (corpus.later_turns(rng, 1_000, 3), 2000),
        "Agent, 30 tools, 240 KB, later turn": (corpus.agent_turns(rng), 300),
        "Agent, never seen": ((next(corpus.agent_turns(rng)) for _ in iter(int, 1)), 30),
        "100,000 token ids": (corpus.token_turns(rng, 100_000), 100),
        "Not English, 100 KB, never seen": (corpus.foreign_chats(rng, 45_000), 30),
        "A million tokens, never seen": (corpus.new_chats(rng, 3_600_000, 1000), 4),
        "A million tokens, later turn": (corpus.later_turns(rng, 3_600_000, 1000), 20),
        "50 MB of images": (corpus.image_chats(rng, 50_000_000), 4),
    }


async def _heavy(router: Running, mocks: Mocks, bodies: list[bytes]) -> Figures:
    await post(router.upstream, bodies.pop(0))
    before, inexact = router.cpu_seconds(), await router.inexact_prompts()
    latencies = [await post(router.upstream, data) for data in bodies[::2]]
    cpu = (router.cpu_seconds() - before) / len(latencies)
    async with open_streams(router.upstream, mocks, 4, 0.002) as streams:
        delays: list[float] = []
        streams.delays = delays
        for data in bodies[1::2]:
            await post(router.upstream, data)
    return {
        "CPU ms": cpu * 1e3,
        "Latency ms": float(np.median(latencies)) * 1e3,
        "Other streams' delay ms, p99": float(np.percentile(delays, 99)) * 1e3,
        "Longest ms": max(delays) * 1e3,
        "Share without exact tokens": (await router.inexact_prompts() - inexact) / len(bodies),
        "MB after": router.megabytes(),
    }


async def _many_streams(command: list[str], wanted: int) -> Figures:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    count = min(wanted, (limit - 400) // 2)
    # Holding is off, or the scheduler would rightly keep mocks this slow from getting so many.
    async with (
        mock_replicas(16) as mocks,
        running(OURS, [*command, "--max-hold-secs", "0"], mocks.urls) as router,
    ):
        figures = {"Start to ready, s": router.start_secs}
        async with open_streams(router.upstream, mocks, count, 1.0):
            before = router.cpu_seconds()
            await asyncio.sleep(4)
            cores = (router.cpu_seconds() - before) / 4
            return figures | {
                "Open streams": count,
                "MB with them": router.megabytes(),
                "Cores, at an event a second each": cores,
            }


async def _measure(options: StressOptions) -> tuple[dict[str, Figures], Figures]:
    command, heavy = command_for(OURS, Path()) + options.serve_args, {}
    async with mock_replicas(4) as mocks, running(OURS, command, mocks.urls) as router:
        for name, (bodies, count) in _cases(random.Random(options.seed)).items():
            heavy[name] = await _heavy(router, mocks, list(islice(bodies, 2 * count + 1)))
    began = time.perf_counter()
    subprocess.run([*command, "--help"], capture_output=True, check=True)
    return heavy, {"serve --help, s": time.perf_counter() - began} | await _many_streams(
        command, options.streams
    )


def main(argv: list[str], prog: str) -> None:
    options = parse(StressOptions, argv, prog)
    heavy, rest = uvloop.run(_measure(options))
    if options.as_json:
        print(json.dumps(heavy | rest))
        return
    table = Table("", *next(iter(heavy.values())), caption="A real router, mock replicas")
    for name, figures in heavy.items():
        table.add_row(name, *(f"{value:,.{0 if value >= 100 else 2}f}" for value in figures.values()))
    Console(width=120).print(table)
    for name, value in rest.items():
        print(f"{name:<36}{value:>10,.{0 if value >= 100 else 2}f}")
