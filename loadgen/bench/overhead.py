"""CPU for each request and chunk, added latency and memory: kvroute beside its peers, on the same mocks."""

import asyncio
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Generator, Iterator, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np
import uvloop
from pydantic import Field
from rich.console import Console
from rich.table import Table

from loadgen.bench import corpus
from loadgen.bench.contenders import OURS, PEERS, Running, command_for, running
from loadgen.bench.mocks import Mocks, mock_replicas
from loadgen.bench.traffic import closed_loop, open_streams
from replica.command.errors import UsageError
from replica.command.options import Options, parse
from router.http.upstream import Upstream

CLIENTS = 16
STREAMS = 200
SPELLS = 4
CHATS = {"1 KB": (1_000, 3), "32 KB": (32_000, 16), "400 KB": (400_000, 190)}
NEW = "CPU µs, 400 KB never seen"
RENDERS = "Render calls a request"

Figures = dict[str, float]


class OverheadOptions(Options):
    """Run kvroute, with its default settings, beside other routers from PyPI. Lower is better throughout."""

    peers: list[Literal["vllm-router", "smg", "sglang-router"]] = Field(
        ["vllm-router", "smg", "sglang-router"], title="NAME", description=f"default: {', '.join(PEERS)}"
    )
    peers_folder: Path = Field(
        Path("~/.cache/kvroute/peers"), description="where to install them (default ~/.cache/kvroute/peers)"
    )
    rounds: int = Field(3, ge=1, title="N", description="each router is started anew; the median is shown")
    seconds: float = Field(2.5, gt=0, title="SECS", description="length of one measurement")
    seed: int = Field(0, description="picks the texts")
    as_json: bool = Field(False, description="print JSON")


class _Trial:
    """One start of one router, with mocks of its own. Each step adds to `figures`."""

    def __init__(self, router: Running, mocks: Mocks, seconds: float, seed: int) -> None:
        self._router, self._mocks, self._seconds, self._rng = router, mocks, seconds, random.Random(seed)
        self.figures = {"MB idle": router.megabytes(), "Start-up, ms": router.start_secs * 1000}

    def steps(self) -> Iterator[Awaitable[object]]:
        router, seconds = self._router, self._seconds
        for name, shape in CHATS.items():
            clients = [corpus.later_turns(self._rng, *shape) for _ in range(CLIENTS)]
            yield closed_loop(router.upstream, clients, seconds / 3)
            yield from self._cpu_per_request(f"CPU µs, {name} later turn", clients)
            yield self._latency(name, clients[:1])
        renders = self._mocks.renders
        requests = yield from self._cpu_per_request(NEW, [corpus.new_chats(self._rng, *CHATS["400 KB"])] * 4)
        self.figures[RENDERS] = (self._mocks.renders - renders) / requests
        yield self._chunks("streamed chunk", singly=False)
        yield self._chunks("chunk that comes alone", singly=True)

    def _cpu_per_request(
        self, figure: str, clients: Sequence[Iterator[bytes]]
    ) -> Generator[Awaitable[None], None, int]:
        router, spent, requests = self._router, 0.0, 0

        async def spell() -> None:
            nonlocal spent, requests
            before = router.cpu_seconds()
            requests += len(await closed_loop(router.upstream, clients, self._seconds / SPELLS))
            spent += router.cpu_seconds() - before

        for _ in range(SPELLS):
            yield spell()
        self.figures[figure] = spent / requests * 1e6
        return requests

    async def _latency(self, name: str, client: Sequence[Iterator[bytes]]) -> None:
        through, direct = [
            await closed_loop(upstream, client, self._seconds / 3)
            for upstream in (self._router.upstream, Upstream(self._mocks.urls[0], 2))
        ]
        for rank in (50, 99):
            added = np.percentile(through, rank) - np.percentile(direct, rank)
            self.figures[f"Added µs, {name}, p{rank}"] = float(added) * 1e6

    async def _chunks(self, name: str, *, singly: bool) -> None:
        router, figures = self._router, self.figures
        async with open_streams(router.upstream, self._mocks, STREAMS, 0.02, singly=singly) as streams:
            before, events = router.cpu_seconds(), streams.events
            await asyncio.sleep(self._seconds * 1.6)
            figures[f"CPU µs, {name}"] = (router.cpu_seconds() - before) / (streams.events - events) * 1e6
            streams.delays = []
            while not (streams.delays or streams.ended):
                await asyncio.sleep(self._seconds / 3)
            for rank in (50, 99):
                figures[f"Delay µs, {name}, p{rank}"] = float(np.percentile(streams.delays, rank)) * 1e6
            figures["MB after load"] = router.megabytes()


async def _round(commands: dict[str, list[str]], seconds: float, seed: int) -> dict[str, Figures]:
    """The routers take each step in turn, so that a machine whose speed drifts slows them all alike."""
    async with AsyncExitStack() as stack:
        routers, trials = {}, {}
        for name, command in commands.items():
            mocks = await stack.enter_async_context(mock_replicas(4))
            routers[name] = await stack.enter_async_context(running(name, command, mocks.urls))
            trials[name] = _Trial(routers[name], mocks, seconds, seed)
        for steps in zip(*(trial.steps() for trial in trials.values()), strict=True):
            for step in steps:
                await step
        if await routers[OURS].inexact_prompts():
            raise UsageError("kvroute did not tokenize every prompt, so the comparison is void")
    return {name: trial.figures for name, trial in trials.items()}


def _render_micros(seed: int) -> float:
    """What one render call costs a real replica at the least: its tokenizer, on a new 400 KB chat."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(corpus.MODEL, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    rng, costs = random.Random(seed), []
    for _ in range(3):
        text = "".join(message["content"] for message in corpus.history(rng, *CHATS["400 KB"]))
        before = time.process_time()
        tokenizer.encode(text)
        costs.append(time.process_time() - before)
    return median(costs) * 1e6


async def _contest(options: OverheadOptions) -> dict[str, Figures]:
    commands = {name: command_for(name, options.peers_folder) for name in (OURS, *options.peers)}
    render = _render_micros(options.seed)
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in commands}
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        for name, figures in (await _round(commands, options.seconds, options.seed * 1000 + number)).items():
            figures[f"{NEW}, with replicas' tokenizing"] = figures[NEW] + figures[RENDERS] * render
            for figure, value in figures.items():
                runs[name][figure].append(value)
    return {
        name: {figure: median(values) for figure, values in sorted(run.items())} for name, run in runs.items()
    }


def _table(results: dict[str, Figures]) -> Table:
    peers = [name for name in results if name != OURS]
    table = Table(
        "", *results, *(["Ours to the best peer"] if peers else []), caption="Real routers, mock replicas"
    )
    for figure, ours in results[OURS].items():
        cells = [f"{each[figure]:,.{0 if each[figure] >= 100 else 1}f}" for each in results.values()]
        best = min((results[peer][figure] for peer in peers), default=0)
        table.add_row(figure, *cells, *([f"{ours / best:.2f}"] if best > 0 else []))
    return table


def main(argv: list[str], prog: str) -> None:
    options = parse(OverheadOptions, argv, prog)
    results = uvloop.run(_contest(options))
    if options.as_json:
        print(json.dumps(results))
    else:
        Console(width=120).print(_table(results))
