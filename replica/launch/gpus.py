"""Finds the box's NVIDIA GPUs and deals them out to replicas."""

import logging
import os
import shutil
import subprocess
from itertools import takewhile

from replica.command.errors import UsageError
from replica.launch.arguments import VllmArguments

log = logging.getLogger(__name__)

_SPANNING = ("--tensor-parallel-size", "--pipeline-parallel-size", "--prefill-context-parallel-size")


def find_gpus() -> list[str]:
    """The GPUs that we may use, named as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(installed())
    # CUDA reads the list up to the first entry that cannot be a device, so "" and "-1" hide all.
    names = [name.strip() for name in visible.split(",")]
    names = list(takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names))
    if not names or not (present := installed()):
        return []
    for name in names:
        if not (
            name in present or name.startswith("MIG-") or any(u.startswith(name) for u in present.values())
        ):
            raise UsageError(
                f"CUDA_VISIBLE_DEVICES names GPU {name}, but nvidia-smi lists {', '.join(present)}"
            )
    return list(dict.fromkeys(names))


def installed() -> dict[str, str]:
    """Each GPU's UUID, by index."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        raise UsageError("nvidia-smi gave no answer in 60 s; check the driver, or use --cpu") from None
    if listing.returncode:
        log.warning(
            "using no GPU, since nvidia-smi says: %s", " ".join((listing.stdout + listing.stderr).split())
        )
        return {}
    rows = (line.partition(", ") for line in listing.stdout.splitlines())
    return {index: uuid for index, _, uuid in rows if index.isdecimal()}


def deal(gpus: list[str], replicas: int | None, arguments: VllmArguments) -> list[tuple[str, ...]]:
    """One group of GPUs for each replica. By default there are as many replicas as fit."""
    size = 1
    for flag in _SPANNING:
        size *= arguments.count(flag)
    groups = [tuple(gpus[first : first + size]) for first in range(0, len(gpus) - size + 1, size)]
    if not groups:
        raise UsageError(f"each replica needs {size} GPUs with these arguments, and there are {len(gpus)}")
    if replicas is None and (spare := gpus[len(groups) * size :]):
        log.warning("leaving GPU %s idle: each replica takes %d", ", ".join(spare), size)
    replicas = replicas or len(groups)
    if replicas > len(groups) and "--gpu-memory-utilization" not in arguments:
        share = 0.9 / -(-replicas // len(groups))
        raise UsageError(
            f"{replicas} replicas need {replicas * size} GPUs, and there are {len(gpus)}; "
            f"to share them, add -- --gpu-memory-utilization {share:.2f}"
        )
    return [groups[number % len(groups)] for number in range(replicas)]
