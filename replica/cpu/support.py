"""What the CPU engine cannot do. Each is refused by name, since ignoring it would give a wrong answer."""

from collections.abc import Mapping
from typing import Any

_PARAMETERS = (
    "prompt_logprobs",
    "prompt_logprob_token_ids",
    "logprob_token_ids",
    "thinking_token_budget",
    "trace_decode_token_ids",
)


def unsupported_parameter(params: Any) -> str | None:
    """The first of a request's sampling parameters that we cannot honour."""
    return next((name for name in _PARAMETERS if getattr(params, name, None) is not None), None)


def unsupported_engine(config: Any) -> str | None:
    """The first feature in vLLM's configuration that needs more of a worker than ours gives."""
    model, parallel = config.model_config, config.parallel_config
    wanted = {
        "tensor or pipeline parallelism": parallel.world_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "LoRA adapters": config.lora_config,
        "speculative decoding": config.speculative_config,
        "KV connectors or offloading": config.kv_transfer_config or config.cache_config.kv_offloading_size,
        "a quantized KV cache": config.cache_config.cache_dtype != "auto",
        "prompt embeddings": model and model.enable_prompt_embeds,
        "custom logits processors": model and model.logits_processors,
        "--logprobs-mode": model and model.logprobs_mode != "raw_logprobs",
        "pooling models": model and model.runner_type != "generate",
    }
    return next((feature for feature, is_wanted in wanted.items() if is_wanted), None)


def unsupported_model(name: str, config: Mapping[str, Any]) -> str | None:
    """Why we cannot run the model with this Hugging Face `config.json`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    departures = {
        f"its type is {config.get('model_type')}": config.get("model_type") != "llama",
        "it is quantized": config.get("quantization_config"),
        "it scales its positions": rope.get("rope_type", rope.get("type", "default")) != "default",
        "it has biases": config.get("attention_bias") or config.get("mlp_bias"),
        "its activation is not SiLU": config.get("hidden_act", "silu") != "silu",
    }
    if departure := next((text for text, applies in departures.items() if applies), None):
        return (
            f"the CPU engine cannot run {name}: {departure}. "
            "Anything but a plain Llama, such as SmolLM2, needs a GPU"
        )
    return None
