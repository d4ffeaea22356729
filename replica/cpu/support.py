"""What the CPU engine cannot do. Each is refused by name, since ignoring it would give a wrong answer."""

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


def unsupported_model(config: Any) -> str | None:
    """How a Hugging Face configuration departs from the Llama that we compute."""
    if config.model_type != "llama":
        return f"is a {config.model_type} model"
    if getattr(config, "quantization_config", None):
        return "is quantized"
    if (rope := config.rope_parameters.get("rope_type", "default")) != "default":
        return f"scales its positions ({rope})"
    if config.attention_bias or config.mlp_bias:
        return "has biases"
    if config.hidden_act != "silu":
        return f"uses {config.hidden_act} activations"
    return None
