"""Tells vLLM to use our worker, and refuses what that worker cannot do.

Everything else (the API server, the scheduler, the prefix cache, events, metrics) stays vLLM's own.
"""

import os
from typing import Any

import psutil
import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from replica.cpu import NO_MODEL
from replica.cpu.support import unsupported_engine, unsupported_model, unsupported_parameter


class CpuPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """Without bfloat16 instructions, float32 is several times faster than emulating them."""
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return [torch.bfloat16, torch.float32] if native else [torch.float32]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "replica.cpu.worker.CpuWorker"
        if feature := unsupported_engine(vllm_config):
            raise ValueError(f"the CPU engine does not support {feature}")
        model = vllm_config.model_config
        if model is None or os.environ.get(NO_MODEL):
            return
        if complaint := unsupported_model(model.model, model.hf_config.to_dict()):
            raise ValueError(complaint)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        if name := unsupported_parameter(params):
            raise VLLMValidationError(f"the CPU engine does not support {name}", parameter=name)

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's kernels are for GPUs."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.inference_mode()
