"""Real vLLM replicas on the CPU."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from replica.launch.engine import CPU_MODEL, cpu_environment
from tests.support.ports import free_port
from tests.support.processes import Process

MODEL = CPU_MODEL
BLOCK_SIZE = 16
TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
START_SECS = 500


@dataclass
class Replica:
    url: str
    event_endpoint: str
    replay_endpoint: str
    process: Process | None = None

    @property
    def event_flags(self):
        """Tells a router where this replica's events are."""
        return [
            *("--kv-event-source", f"{self.url}={self.event_endpoint}"),
            *("--kv-event-replay-source", f"{self.url}={self.replay_endpoint}"),
        ]


@contextmanager
def run_vllm(*flags, env=None, count=1):
    """Starts `count` replicas at once and gives the list. Later flags win.

    `env` can ask for no model or a hybrid layout: see docs/development.md.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvroute-vllm-"))
        replicas = [_start(stack, f"ipc://{folder}/{number}", flags, env or {}) for number in range(count)]
        for replica in replicas:
            replica.process.wait_for_200(f"{replica.url}/health", START_SECS)
        yield replicas


def _start(stack, sockets, flags, env):
    port = free_port()
    replica = Replica(f"http://127.0.0.1:{port}", f"{sockets}-events", f"{sockets}-replay")
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": replica.event_endpoint,
        "replay_endpoint": replica.replay_endpoint,
    }
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", MODEL, "--host", "127.0.0.1", "--port", port),
        *("--enforce-eager", "--block-size", BLOCK_SIZE, "--enable-prompt-tokens-details"),
        *("--kv-events-config", json.dumps(events), *flags),
    ]
    quiet = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    replica.process = stack.enter_context(Process(command, cpu_environment(threads=1) | quiet | env))
    return replica


def running_replicas():
    """Those that KVROUTE_TEST_REPLICAS names, which saves starting a pair for each run of pytest."""
    replicas = []
    for url in os.environ.get("KVROUTE_TEST_REPLICAS", "").replace(",", " ").split():
        sources = httpx.get(f"{url}/kv_event_sources", timeout=60, trust_env=False).raise_for_status().json()
        source = sources["0"]
        replicas.append(Replica(url, source["endpoint"], source["replay_endpoint"]))
    return replicas
