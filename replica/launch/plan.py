"""From the user's options to the engines to start. Whatever can be refused is refused here, first."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import Field, PositiveFloat

from replica import cpu
from replica.command.errors import UsageError
from replica.command.options import Options
from replica.launch import gpus, host, models, offload
from replica.launch.arguments import VllmArguments
from replica.launch.engine import CPU_MODEL, EVENTS, Engine, find_vllm

CPU_REPLICAS = 2
MOST_THREADS = 8
# vLLM will not start with more sequences than a hybrid has cache blocks. On an H100 its default is
# 1,024, and Qwen3.6-27B-FP8 has 882 blocks, of which each running sequence takes at least four.
HYBRID_SEQUENCES = 256

_OURS = {
    "--model": "name the model before --",
    "--host": "put it before --",
    "--port": "put it before --",
    "--uds": "replicas listen on TCP",
    "--ssl-certfile": "the router serves TLS, with --tls-cert-path",
    "--ssl-keyfile": "the router serves TLS, with --tls-key-path",
    "--device-ids": "choose the GPUs with CUDA_VISIBLE_DEVICES",
}


class EngineOptions(Options, title="engine"):
    model: str = Field(CPU_MODEL, description="a name on Hugging Face, or a folder")
    cpu: bool = Field(False, description="use the CPU engine even if there are GPUs")
    host_offloading: bool = Field(True, description="on GPUs, also cache in host memory")
    start_timeout_secs: PositiveFloat = Field(
        1800, description="give up on a replica that takes longer to start"
    )
    hung_timeout_secs: PositiveFloat = Field(
        120, description="restart a replica that is unhealthy, or finishes no step, for this long"
    )
    vllm_args: list[str] = Field([], description="arguments for `vllm serve`, which win over our defaults")

    positional: ClassVar[tuple[str, ...]] = ("model",)
    passed_on: ClassVar[str | None] = "vllm_args"


@dataclass(frozen=True)
class Plan:
    program: Path
    model: str
    other_tokenizer: str | None
    arguments: VllmArguments
    gpu_groups: list[tuple[str, ...]]
    """One for each replica; on the CPU they are empty."""
    offload_bytes: int
    max_sequences: int | None = None

    @property
    def served_name(self) -> str:
        """What clients call the model."""
        return self.arguments.text("--served-model-name") or self.model

    def engine(
        self,
        number: int,
        folder: Path,
        address: tuple[str, int],
        api_key: str | None = None,
        drain_secs: int = 0,
    ) -> Engine:
        return Engine(
            self.program,
            self.model,
            self.arguments,
            host=address[0],
            port=address[1],
            sockets=folder / str(number),
            gpus=self.gpu_groups[number],
            # One core is left for the router and vLLM's API servers.
            threads=min(max(1, (host.cores() - 1) // len(self.gpu_groups)), MOST_THREADS),
            offload_bytes=self.offload_bytes,
            max_sequences=self.max_sequences,
            drain_secs=drain_secs,
            api_key=api_key,
        )


def prepare(options: EngineOptions, replicas: int | None, *, has_neighbours: bool = False) -> Plan:
    """Finds the devices and vLLM, and downloads the model.

    With `has_neighbours`, host memory is left for replicas that others may launch on the other GPUs.
    """
    arguments = VllmArguments(options.vllm_args)
    found = [] if options.cpu or os.environ.get(cpu.ENGINE) else gpus.find_gpus()
    groups: list[tuple[str, ...]] = [()] * (replicas or CPU_REPLICAS)
    if found:
        groups = gpus.deal(found, replicas, arguments)
    _check(arguments, len(groups))
    program = find_vllm(on_cpu=not found)
    config = models.fetch(options.model, arguments, on_cpu=not found)
    offload_bytes = 0
    if found and options.host_offloading:
        places = len(gpus.installed()) // len(groups[0]) if has_neighbours else 0
        offload_bytes = offload.bytes_per_replica(max(len(groups), places), arguments)
    tokenizer = models.other_tokenizer(options.model, arguments)
    max_sequences = HYBRID_SEQUENCES if models.keeps_states(config) else None
    return Plan(program, options.model, tokenizer, arguments, groups, offload_bytes, max_sequences)


def _check(arguments: VllmArguments, replicas: int) -> None:
    for flag, advice in _OURS.items():
        if arguments.on_command_line(flag):
            raise UsageError(f"{flag} cannot go to vLLM: {advice}")
    if arguments.count("--data-parallel-size") > 1:
        raise UsageError(
            "--data-parallel-size cannot go to vLLM: use separate replicas, or start vLLM yourself "
            "and put `kvroute serve` in front of it"
        )
    events = arguments.json(EVENTS)
    if replicas > 1 and (events.get("endpoint") or events.get("replay_endpoint")):
        raise UsageError(f"{replicas} replicas cannot share the endpoints in {EVENTS}; leave those out")
