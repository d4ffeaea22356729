"""Starts the emulated replicas and the routers of a comparison, and stops them whatever happens."""

import asyncio
import json
import os
import re
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx

from loadgen.compare.options import CompareOptions, Contender
from loadgen.engine.options import ProfileOptions
from replica.command.errors import UsageError
from replica.command.options import flag
from replica.launch.child import PYTHON, Child
from replica.launch.ports import reserve

_START_SECS = 120
_LOG_BYTES = 1 << 18
_SECRETS = ("KVROUTE_REDIS_PASSWORD", "KVROUTE_SALT_SECRET", "KVROUTE_WORKER_API_KEY")
_ANNOUNCEMENT = re.compile(r'^\{"model".*\n', re.MULTILINE)


class Replicas(NamedTuple):
    urls: Sequence[str]
    event_sources: Sequence[str] = ()
    """As `URL=ENDPOINT`."""


@asynccontextmanager
async def _running(
    name: str, command: Sequence[str], is_ready: Callable[[str], Awaitable[bool]], **variables: str
) -> AsyncIterator[str]:
    """`is_ready` is asked with what the process has printed so far, and that is what this gives."""
    with tempfile.TemporaryFile() as log:

        def printed() -> str:
            size = os.fstat(log.fileno()).st_size
            return os.pread(log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace")

        def failure(what: str) -> UsageError:
            return UsageError(f"{name} {what}\n{printed()[-1500:]}".strip())

        try:
            child = Child(command, _environment() | variables, stdout=log, stderr=log)
        except OSError as error:
            raise UsageError(f"cannot start {name} ({command[0]}): {error.strerror}") from None
        try:
            deadline = time.monotonic() + _START_SECS
            while not await is_ready(printed()):
                if child.ending or time.monotonic() > deadline:
                    raise failure(child.ending or f"was not ready after {_START_SECS} s")
                await asyncio.sleep(0.1)
            yield printed()
            if child.ending:
                raise failure(f"{child.ending} during its run")
        finally:
            await child.stop()


def _environment() -> dict[str, str]:
    """Without this machine's router settings, which could join a trial router to a fleet in service."""
    return {k: v for k, v in os.environ.items() if not k.startswith("KVROUTE_") or k in _SECRETS}


def _flags(**values: object) -> list[str]:
    return [f"{flag(name)}={value}" for name, value in values.items() if value is not None]


@asynccontextmanager
async def replicas_for(options: CompareOptions) -> AsyncIterator[Replicas]:
    """The given ones, or a new emulated fleet."""
    if options.worker_urls:
        yield Replicas(options.worker_urls)
        return
    shared = options.model_dump(include={*ProfileOptions.model_fields, "replicas", "tokenizer", "model"})
    # vllm-router gets its tokens from the render endpoint, and has no affinity without them.
    command = [*PYTHON, "loadgen", "emulate", "--json", "--render", *_flags(port=0, **shared)]

    async def has_announced(printed: str) -> bool:
        return bool(_ANNOUNCEMENT.search(printed))

    async with _running("the emulator", command, has_announced) as printed:
        replicas = json.loads(_ANNOUNCEMENT.findall(printed)[0])["replicas"]
        yield Replicas(
            [r["url"] for r in replicas], [f"{r['url']}={','.join(r['events'])}" for r in replicas]
        )


@asynccontextmanager
async def router_for(contender: Contender, replicas: Replicas, options: CompareOptions) -> AsyncIterator[str]:
    """A new router, so that it has learned nothing from the run before. Gives its URL."""
    with reserve() as main, reserve() as admin:
        port, admin_port = main.getsockname()[1], admin.getsockname()[1]
        if contender.policy:
            command = _our_command(contender.policy, port, admin_port, replicas, options)
            variables = {"KVROUTE_WORKER_API_KEY": options.api_key} if options.api_key else {}
        else:
            command, variables = _filled(contender.command, port, admin_port, replicas), {}
            # Not every program can bind a port that is being held for it.
            main.close()
            admin.close()
        url = f"http://127.0.0.1:{port}"
        async with _running(contender.name, command, lambda _: _is_ready(url), **variables):
            yield url


def _our_command(
    policy: str, port: int, admin_port: int, replicas: Replicas, options: CompareOptions
) -> list[str]:
    settings = _flags(
        policy=policy,
        host="127.0.0.1",
        port=port,
        admin_host="127.0.0.1",
        admin_port=admin_port,
        tokenizer=options.tokenizer,
        ttft_target_secs=options.ttft_target,
        tpot_target_secs=options.tpot_target,
        shutdown_grace_period_secs=0,
    )
    return [*PYTHON, "router", "serve", *settings, "--worker-urls", *replicas.urls, *options.serve_args]


def _filled(command: Sequence[str], port: int, admin_port: int, replicas: Replicas) -> list[str]:
    """A word with a list in it is repeated for each item, so `--flag={worker_urls}` works too."""
    lists = {"{worker_urls}": replicas.urls, "{event_sources}": replicas.event_sources}
    words = []
    for word in command:
        word = word.replace("{port}", str(port)).replace("{admin_port}", str(admin_port))
        name = next((name for name in lists if name in word), None)
        words += [word.replace(name, item) for item in lists[name]] if name else [word]
    return words


async def _is_ready(url: str) -> bool:
    async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as client:
        try:
            reply = await client.get("/readiness")
            return (await client.get("/health") if reply.is_client_error else reply).is_success
        except httpx.TransportError:
            return False
