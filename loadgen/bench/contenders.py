"""The routers under test: how each is installed and started, and what its processes have used."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from replica.command.errors import UsageError
from replica.launch.child import PYTHON, Child
from replica.launch.ports import reserve
from router.http.upstream import Upstream

OURS = "kvroute"
_START_SECS = 120


class Peer(NamedTuple):
    version: str
    command: tuple[str, ...]


PEERS = {
    "vllm-router": Peer("0.1.17", ("vllm-router", "--log-level", "warning")),
    "smg": Peer("1.13.0", ("smg", "launch", "--disable-tokenizer-autoload", "--log-level", "warn")),
    "sglang-router": Peer("0.3.2", ("python", "-m", "sglang_router.launch_router", "--log-level", "warn")),
}


def command_for(name: str, folder: Path) -> list[str]:
    """A peer gets a virtual environment of its own under `folder`, from PyPI, the first time."""
    if name == OURS:
        return [*PYTHON, "router", "serve"]
    version, (program, *flags) = PEERS[name]
    home = folder.expanduser() / f"{name}-{version}"
    if not (home / "installed").exists():
        print(f"Installing {name} {version} in {home}", file=sys.stderr)
        pip = [home / "bin/python", "-m", "pip", "install", "--quiet", f"{name}=={version}"]
        for step in ([sys.executable, "-m", "venv", home], pip):
            if (ran := subprocess.run(list(map(str, step)), capture_output=True, text=True)).returncode:
                raise UsageError(f"cannot install {name}: {ran.stderr.strip().splitlines()[-1]}")
        (home / "installed").touch()
    return [str(home / "bin" / program), *flags, "--policy", "cache_aware"]


class Running(NamedTuple):
    upstream: Upstream
    process: psutil.Process
    start_secs: float
    metrics_url: str

    async def inexact_prompts(self) -> float:
        """How many prompts kvroute has routed without their exact tokens, which would be cheaper."""
        text = (await Upstream(self.metrics_url, 0).fetch(b"GET", b"/metrics", b"", 30)).body
        return sum(map(float, re.findall(rb"\nkvroute_prompt_fallbacks_total\S* (\S+)", text)))

    def cpu_seconds(self) -> float:
        """Of all its threads and helper processes."""
        return sum(sum(each.cpu_times()[:4]) for each in self._family())

    def megabytes(self) -> float:
        return sum(each.memory_info().rss for each in self._family()) / 1e6

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@asynccontextmanager
async def running(name: str, command: Sequence[str], worker_urls: Sequence[str]) -> AsyncIterator[Running]:
    with reserve() as main, reserve() as admin:
        port, admin_port = (str(sock.getsockname()[1]) for sock in (main, admin))
    listening = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        admin_port,
    ]
    upstream, began = Upstream(f"http://127.0.0.1:{port}", idle_secs=2), time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        child = Child(
            [*command, *listening, "--worker-urls", *worker_urls], os.environ, stdout=log, stderr=log
        )
        try:
            while not await _is_ready(upstream):
                if child.ending or time.monotonic() - began > _START_SECS:
                    log.seek(0)
                    raise UsageError(f"{name} did not start:\n{log.read()[-1500:]}")
                await asyncio.sleep(0.02)
            yield Running(
                upstream,
                psutil.Process(child.pid),
                time.monotonic() - began,
                f"http://127.0.0.1:{admin_port}",
            )
        finally:
            upstream.expire(everything=True)
            await child.stop()


async def _is_ready(upstream: Upstream) -> bool:
    with suppress(OSError):
        return (await upstream.fetch(b"GET", b"/readiness", b"", 5)).status == 200
    return False
