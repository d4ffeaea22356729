"""CPU for each request and chunk, added latency and memory: kvroute beside its peers, on the same mocks."""

import asyncio
import json
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
CHATS = {"1 KB": (1_000, 3), "32 KB": (32_000, 16), "400 KB": (400_000, 190)}
NEW = "CPU µs, 400 KB never seen"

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


async def _cpu_per_request(
    router: Running, clients: Sequence[Iterator[bytes]], seconds: float
) -> tuple[float, int]:
    before = router.cpu_seconds()
    requests = len(await closed_loop(router.upstream, clients, seconds))
    return (router.cpu_seconds() - before) / requests * 1e6, requests


async def _measure(router: Running, mocks: Mocks, seconds: float, seed: int) -> Figures:
    rng, figures = random.Random(seed), {"MB idle": router.megabytes()}
    for name, shape in CHATS.items():
        clients = [corpus.later_turns(rng, *shape) for _ in range(CLIENTS)]
        await closed_loop(router.upstream, clients, seconds / 3)
        figures[f"CPU µs, {name} later turn"], _ = await _cpu_per_request(router, clients, seconds)
        through, direct = [
            await closed_loop(upstream, clients[:1], seconds / 3)
            for upstream in (router.upstream, Upstream(mocks.urls[0], 2))
        ]
        for rank in (50, 99):
            added = np.percentile(through, rank) - np.percentile(direct, rank)
            figures[f"Added µs, {name}, p{rank}"] = float(added) * 1e6
    renders = mocks.renders
    figures[NEW], requests = await _cpu_per_request(
        router, [corpus.new_chats(rng, *CHATS["400 KB"])] * 4, seconds
    )
    figures["Render calls a request"] = (mocks.renders - renders) / requests
    figures |= await _chunks(router, mocks, seconds, "streamed chunk", singly=False)
    return figures | await _chunks(router, mocks, seconds, "chunk that comes alone", singly=True)


async def _chunks(router: Running, mocks: Mocks, seconds: float, name: str, *, singly: bool) -> Figures:
    async with open_streams(router.upstream, mocks, STREAMS, 0.02, singly=singly) as streams:
        before, events = router.cpu_seconds(), streams.events
        await asyncio.sleep(seconds * 1.6)
        figures = {f"CPU µs, {name}": (router.cpu_seconds() - before) / (streams.events - events) * 1e6}
        streams.delays = []
        await asyncio.sleep(seconds / 3)
        for rank in (50, 99):
            figures[f"Delay µs, {name}, p{rank}"] = float(np.percentile(streams.delays, rank)) * 1e6
        return figures | {"MB after load": router.megabytes()}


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
        for name, command in commands.items():
            print(f"Round {number + 1} of {options.rounds}: {name}", file=sys.stderr)
            async with mock_replicas(4) as mocks, running(name, command, mocks.urls) as router:
                figures = await _measure(router, mocks, options.seconds, options.seed * 1000 + number)
                if name == OURS and await router.inexact_prompts():
                    raise UsageError("kvroute did not tokenize every prompt, so the comparison is void")
            figures[f"{NEW}, with replicas' tokenizing"] = (
                figures[NEW] + figures["Render calls a request"] * render
            )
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
