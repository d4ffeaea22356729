"""The command line and environment of one `vllm serve`."""

import json
import os
import shutil
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from replica import cpu
from replica.command.errors import UsageError
from replica.launch import offload
from replica.launch.arguments import VllmArguments

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_VLLM = "0.36."
EVENTS = "--kv-events-config"
_MIDDLEWARE = Path(__file__).with_name("middleware")


def find_vllm(*, on_cpu: bool) -> Path:
    """On GPUs, any vLLM will do. The CPU engine is a plugin, so it needs the one installed beside us."""
    beside = shutil.which("vllm", path=sysconfig.get_path("scripts"))
    if not on_cpu and (program := shutil.which("vllm") or beside):
        return Path(program)
    if not on_cpu:
        raise UsageError("vLLM is not installed; `pip install vllm` installs it")
    if not (beside and metadata.version("vllm").startswith(CPU_VLLM)):
        raise UsageError(
            f"with no GPU, vLLM {CPU_VLLM}x must be installed beside kvroute; "
            "`make run` in a clone of kvroute sets that up"
        )
    return Path(beside)


def cpu_environment(threads: int) -> dict[str, str]:
    return {
        cpu.ENGINE: "1",
        "OMP_NUM_THREADS": str(threads),
        # Threads that spin while they wait for each other are many times slower on a busy machine.
        "OMP_WAIT_POLICY": "PASSIVE",
        # Only CUDA needs a fresh process, which would import all of vLLM a second time.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }


@dataclass(frozen=True)
class Engine:
    program: Path
    model: str
    arguments: VllmArguments
    port: int
    sockets: Path
    """The start of its sockets' names, in a private folder: events carry prompts."""
    host: str = "127.0.0.1"
    gpus: tuple[str, ...] = ()
    threads: int = 1
    """Used if it has no GPUs."""
    offload_bytes: int = 0
    max_sequences: int | None = None
    drain_secs: int = 0
    api_key: str | None = field(default=None, repr=False)

    @property
    def url(self) -> str:
        return local_url(self.host, self.port)

    @property
    def event_endpoint(self) -> str | None:
        return self._endpoint("endpoint")

    @property
    def replay_endpoint(self) -> str | None:
        return self._endpoint("replay_endpoint")

    @property
    def leftovers(self) -> list[str]:
        return [offload.pool_files(self._id)] if self.offload_bytes else []

    def command(self) -> list[str]:
        defaults: dict[str, list[str]] = {
            "--enable-prefix-caching": [],
            "--enable-prompt-tokens-details": [],
            # Probes and scrapes would fill the log.
            "--disable-uvicorn-access-log": [],
        }
        if not self.gpus:
            # Small blocks let the short prompts that a CPU can afford hit the cache.
            defaults |= {"--enforce-eager": [], "--block-size": ["16"]}
        if self.model == CPU_MODEL:
            defaults |= {"--enable-auto-tool-choice": [], "--tool-call-parser": ["hermes"]}
        if self.max_sequences:
            defaults["--max-num-seqs"] = [str(self.max_sequences)]
        if self.drain_secs:
            defaults["--shutdown-timeout"] = [str(self.drain_secs)]
        return [
            *(str(self.program), "serve", self.model, "--host", self.host, "--port", str(self.port)),
            *(
                word
                for flag, values in defaults.items()
                if flag not in self.arguments
                for word in (flag, *values)
            ),
            *(offload.flags(self.offload_bytes, self._id) if self.offload_bytes else ()),
            *(("--middleware", "kvroute_lock.Lock") if self._is_locked else ()),
            *(EVENTS, json.dumps(self._events())),
            *self.arguments.words(without=EVENTS),
        ]

    def environment(self) -> dict[str, str]:
        defaults = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_RPC_BASE_PATH": str(self.sockets.parent),
            "PYTHONUNBUFFERED": "1",
        }
        # vLLM compiles kernels with tools that are installed beside it.
        ours = {"PATH": os.pathsep.join([*os.get_exec_path(), str(self.program.parent)])}
        if self.api_key:
            ours["VLLM_API_KEY"] = self.api_key
        if self._is_locked:
            ours["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getenv("PYTHONPATH"), str(_MIDDLEWARE))))
        if not self.gpus:
            defaults |= cpu_environment(self.threads)
        else:
            ours["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
            if "CUDA_VISIBLE_DEVICES" not in os.environ:
                # The numbers came from nvidia-smi, which counts in this order.
                ours["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        return defaults | dict(os.environ) | ours

    @property
    def _is_locked(self) -> bool:
        has_middleware = os.environ.get("VLLM_USE_RUST_FRONTEND", "0") == "0"
        return has_middleware and bool(self.api_key or self.arguments.api_keys())

    @property
    def _id(self) -> str:
        return f"{self.sockets.parent.name}-{self.sockets.name}-pool"

    def _events(self) -> dict[str, Any]:
        ours = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": f"ipc://{self.sockets}-events",
            "replay_endpoint": f"ipc://{self.sockets}-replay",
        }
        return ours | self.arguments.json(EVENTS)

    def _endpoint(self, key: str) -> str | None:
        events = self._events()
        if not (events["enable_kv_cache_events"] and events[key]):
            return None
        return str(events[key]).replace("//*:", "//127.0.0.1:")


def local_url(host: str, port: int, scheme: str = "http") -> str:
    """How this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
