"""vLLM's real scheduler and cache managers, stepped by hand with no model. Importing this loads vLLM."""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import msgspec

# vLLM picks its platform once, on first use, so the switch need not leak into other tests' processes.
with patch.dict(os.environ, KVROUTE_CPU_ENGINE="1", VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR"):
    import torch
    from vllm.config import CacheConfig, KVEventsConfig, ModelConfig, SchedulerConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

OUTPUT_TOKEN = 7


def _group(index, kind, block_size):
    """`kind` is `full`, `mamba` or `window:TOKENS`."""
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if kind == "full":
        layer = managers.FullAttentionManager.layer_config(spec)
    elif kind == "mamba":
        state = MambaSpec(
            block_size=block_size, shapes=((spec.page_size_bytes // 4,),), dtypes=(torch.float32,)
        )
        layer = managers.MambaManager.layer_config(
            state, enable_prefix_caching=True, num_speculative_blocks=0
        )
    else:
        layer = managers.SlidingWindowManager.layer_config(spec, sliding_window=int(kind.split(":")[1]))
    return KVCacheGroup.from_layers({f"layer{index}": layer})


class SchedulerOracle:
    """`blocks` includes the one that vLLM reserves. Every generated token is `OUTPUT_TOKEN`.

    `retention` 0 keeps states at checkpoints only, as a server does; None keeps one at each chunk's end.
    """

    def __init__(
        self,
        blocks,
        block_size=16,
        groups=("full",),
        budget=2048,
        sequences=256,
        max_length=8192,
        lookahead=0,
        match_unit=None,
        retention=0,
    ):
        with tempfile.TemporaryDirectory() as folder:
            shape = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
            Path(folder, "config.json").write_text(
                json.dumps(shape | {"max_position_embeddings": max_length})
            )
            config = VllmConfig(
                model_config=ModelConfig(
                    model=folder, skip_tokenizer_init=True, enforce_eager=True, dtype="float32"
                ),
                cache_config=CacheConfig(block_size=block_size, enable_prefix_caching=True),
                scheduler_config=SchedulerConfig(
                    max_num_batched_tokens=budget,
                    max_num_seqs=min(sequences, budget),
                    max_model_len=max_length,
                    is_encoder_decoder=False,
                    async_scheduling=False,
                ),
                kv_events_config=KVEventsConfig(enable_kv_cache_events=True, publisher="null"),
            )
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.prefix_match_unit = match_unit
        config.num_hash_lookahead_tokens = lookahead
        cache_groups = [_group(index, kind, block_size) for index, kind in enumerate(groups)]
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(
                num_blocks=blocks,
                kv_cache_tensors=[],
                kv_cache_groups=cache_groups,
                prefix_cache_retention_interval=retention,
            ),
            structured_output_manager=StructuredOutputManager(config),
            block_size=block_size,
            hash_block_size=match_unit,
        )
        self.cached_tokens = {}
        """By request name, as first admitted."""
        self.requests = {}
        self._payloads = []
        self.scheduler.kv_event_publisher.publish = lambda batch: self._payloads.append(
            msgspec.msgpack.encode(batch)
        )
        init_none_hash(sha256)
        self._hasher = get_request_block_hasher(match_unit or block_size, sha256, lookahead)
        self._adapters = {}

    @property
    def busy(self):
        return self.scheduler.has_requests()

    def add(self, name, tokens, max_tokens=1, salt=None, adapter=None):
        self.requests[name] = self._request(name, tokens, max_tokens, salt, adapter)
        self.scheduler.add_request(self.requests[name])

    def lookup(self, tokens, salt=None, adapter=None):
        """The hit that this prompt would get now. Changes nothing."""
        request = self._request("lookup", tokens, 1, salt, adapter)
        return self.scheduler.kv_cache_manager.get_computed_blocks(request)[1]

    def step(self):
        """Run one engine step, and return its `SchedulerOutput`."""
        plan = self.scheduler.schedule()
        for admitted in plan.scheduled_new_reqs:
            self.cached_tokens.setdefault(admitted.req_id, admitted.num_computed_tokens)
        running = [self.scheduler.requests[name] for name in plan.num_scheduled_tokens]
        sampled = [[OUTPUT_TOKEN] if r.num_computed_tokens >= r.num_tokens else [] for r in running]
        output = ModelRunnerOutput(req_ids=list(plan.num_scheduled_tokens), sampled_token_ids=sampled)
        self.scheduler.update_from_output(plan, output)
        return plan

    def take_payloads(self):
        """The event batches since the last call, as they go on the wire."""
        payloads = self._payloads.copy()
        self._payloads.clear()
        return payloads

    def _request(self, name, tokens, max_tokens, salt, adapter):
        number = self._adapters.setdefault(adapter, len(self._adapters) + 1)
        return Request(
            request_id=name,
            prompt_token_ids=list(tokens),
            sampling_params=SamplingParams(max_tokens=max_tokens, ignore_eos=True),
            pooling_params=None,
            block_hasher=self._hasher,
            cache_salt=salt,
            lora_request=LoRARequest(adapter, number, f"/adapters/{adapter}") if adapter else None,
        )
