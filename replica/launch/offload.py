"""Host memory as a second cache tier, through vLLM's own offloading connector."""

import json
import logging
import os
import shutil
from pathlib import Path

from replica.launch import host
from replica.launch.arguments import VllmArguments

log = logging.getLogger(__name__)

GIB = 1 << 30
SHARED_MEMORY = Path("/dev/shm")


def bytes_per_replica(replicas: int, arguments: VllmArguments) -> int:
    """0 for no offloading. vLLM touches its whole pool at start-up, so all of it must really be there."""
    if reason := _conflict(arguments):
        log.info("not adding host offloading, since %s", reason)
        return 0
    shared = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    memory = host.available_memory()
    size = min(shared, memory) // 2 // replicas
    if size < GIB:
        log.warning(
            "no host offloading: with %.1f GiB free in /dev/shm and %.1f GiB of memory available, "
            "each replica would get under 1 GiB (in Docker, add --ipc=host)",
            shared / GIB,
            memory / GIB,
        )
        return 0
    log.info("each replica also caches up to %.1f GiB in host memory", size / GIB)
    return size


def _conflict(arguments: VllmArguments) -> str | None:
    for flag in ("--kv-transfer-config", "--kv-offloading-size", "--kv-offloading-backend"):
        if flag in arguments:
            return f"you set {flag}"
    if "--no-enable-prefix-caching" in arguments:
        return "prefix caching is off"
    for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(variable, "").replace(" ", ""):
            return f"vLLM's connectors refuse the expandable segments that {variable} sets"
    return None


def flags(size: int, engine_id: str) -> list[str]:
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "engine_id": engine_id,
        # Otherwise a host block's event carries no tokens, and the router cannot tell what it is.
        "kv_connector_extra_config": {"cpu_bytes_to_use": size, "self_describing_kv_events": True},
    }
    return ["--kv-transfer-config", json.dumps(connector)]


def pool_files(engine_id: str) -> str:
    """A pattern for the pool, which stays in memory if vLLM is killed at the wrong moment."""
    return f"{SHARED_MEMORY}/vllm_offload_{engine_id}*"
