"""The `fit` command."""

import asyncio
import re
import sys
from pathlib import Path

import aiohttp
import msgspec
import yaml
from pydantic import Field
from rich.console import Console
from rich.progress import track

from loadgen.client.options import ServerOptions
from loadgen.client.probe import ask, served_by
from loadgen.engine.measure import Stopwatch, decode_sizes, prefill_sizes
from loadgen.engine.profile import VERSION, Profile, validated
from loadgen.engine.regression import fit_timing
from replica.command.errors import UsageError, suggest
from replica.command.options import parse
from replica.command.urls import ServerUrl
from router.fleet.scrape import EngineMetrics, read_metrics

_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=10)
_SPARSE_STATES_SINCE = (0, 36)


class FitOptions(ServerOptions):
    """Measure one idle vLLM replica and write its profile. This fills its cache with made-up prompts."""

    url: ServerUrl = Field(description="the replica itself, not a router")
    out: Path | None = Field(default=None, title="FILE", description="where to write it (default: stdout)")
    token_budget: int = Field(
        default=8192, gt=0, title="N", description="its --max-num-batched-tokens, which vLLM does not report"
    )
    max_sequences: int = Field(default=1024, gt=0, title="N", description="its --max-num-seqs, likewise")
    longest: int = Field(default=32_768, ge=64, title="TOKENS", description="the longest cold prompt to time")
    batch: int = Field(default=64, gt=1, le=1024, title="N", description="the largest decode batch to time")
    repeats: int = Field(default=2, gt=0, title="N", description="tries of each prompt size")


def main(argv: list[str], prog: str) -> None:
    options = parse(FitOptions, argv, prog)
    text = as_yaml(asyncio.run(fit(options)))
    if options.out is None:
        print(text, end="")
        return
    try:
        options.out.write_text(text, encoding="utf-8")
    except OSError as error:
        print(text, end="")
        raise UsageError(f"cannot write {options.out}: {error.strerror}; the profile is above") from None
    print(f"Wrote {options.out}. Use it with --profile {options.out}", file=sys.stderr)


def as_yaml(profile: Profile) -> str:
    fields = profile.model_dump()
    fields["timing"] = {name: float(f"{seconds:.3g}") for name, seconds in fields["timing"].items()}
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=200)


async def fit(options: FitOptions) -> Profile:
    # A data-parallel server would otherwise spread a batch over its engines.
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": "0"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT, connector=connector) as session:
            shape = await _shape(session, options)
            return await _timed(Stopwatch(session, options.url, shape.name, shape), shape, options)
    except (aiohttp.ClientError, OSError) as error:
        raise UsageError(f"cannot reach {options.url}: {str(error) or 'no answer in time'}") from None
    except msgspec.DecodeError as error:
        raise UsageError(f"{options.url} does not answer as vLLM does: {error}") from None


async def _timed(stopwatch: Stopwatch, shape: Profile, options: FitOptions) -> Profile:
    console = Console(stderr=True)
    await stopwatch.decode(2, min(options.longest, shape.longest) // 8 + 1)  # the first steps are slow
    prefills, decodes = [], []
    for cached, new in track(prefill_sizes(shape, options.longest), "Prefill", console=console):
        prefills.append(await stopwatch.prefill(cached, new, options.repeats))
    batch = min(options.batch, options.max_sequences)
    for size, context in track(list(decode_sizes(shape, options.longest, batch)), "Decode ", console=console):
        if decode := await stopwatch.decode(size, context):
            decodes.append(decode)
    if not decodes:
        raise UsageError(f"{options.url} sent each reply all at once, so its steps cannot be timed")
    timing, prefill_error, decode_error = fit_timing(shape, prefills, decodes)
    about = f"{shape.about}; mean error {prefill_error:.0%} on prefill and {decode_error:.0%} on decode"
    return shape.but(timing=timing, about=about)


async def _shape(session: aiohttp.ClientSession, options: FitOptions) -> Profile:
    """All of the profile but its timing."""

    async def get(path: str) -> bytes:
        return (await ask(session, options.url, path))[1]

    engines = read_metrics(await get("/metrics")).engines
    engine = engines.get(0, EngineMetrics())
    if not engine.capacity(max(len(engines), 1)):
        raise UsageError(
            f"{options.url}/metrics has no vllm:cache_config_info; --url should be a vLLM replica"
        )
    if engine.gauges and engine.gauges.running + engine.gauges.waiting:
        raise UsageError(f"{options.url} is serving requests; it has to be idle to be timed")
    models = (await served_by(session, options.url)).lengths
    name = options.model or next(iter(models), "")
    if name not in models:
        raise UsageError(f"{options.url} does not serve {name!r}{suggest(name, models)}")
    version = msgspec.json.decode(await get("/version"), type=dict[str, str]).get("version", "")
    sparse = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _SPARSE_STATES_SINCE
    blocks = engine.capacity(len(engines)) // engine.block_size
    max_length = models[name] or blocks * engine.block_size
    fields = {
        "version": VERSION,
        "name": name,
        "about": f"Fitted on vLLM {version}",
        "block_size": engine.block_size,
        "blocks": blocks,
        "state_blocks": state_blocks(engine, blocks, max_length),
        "states": "checkpoints" if sparse else "chunk_ends",
        "max_length": max_length,
        "token_budget": options.token_budget,
        "max_sequences": options.max_sequences,
        "timing": {"step": 1, "token": 0},
    }
    return validated(fields, options.url)


def state_blocks(engine: EngineMetrics, blocks: int, max_length: int) -> int:
    """vLLM reports its size as if filled with requests of the greatest length, each with two states."""
    if not engine.hybrid:
        return 0
    size = engine.config.get("kv_cache_size_tokens", "")
    if not size.isdecimal() or not int(size):
        return 1
    per_request = (blocks + 1) * max_length / int(size)
    return max(round((per_request + max_length // -engine.block_size) / 2), 1)
