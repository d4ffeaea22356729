"""The worker that vLLM 0.36's engine drives: it follows the scheduler's plan, one step at a time."""

import os
from typing import Any

import psutil
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from replica.cpu import LAYOUT, NO_MODEL, sampling
from replica.cpu.llama import Llama, load_weights
from replica.cpu.no_model import NoModel
from replica.cpu.sequence import Model, Sequence

CONTEXTS_CACHED = 4


class CpuWorker(WorkerBase):  # type: ignore[misc]
    def init_device(self) -> None:
        self._sequences: dict[str, Sequence] = {}
        self._batch: dict[str, Sequence] = {}

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config = self.model_config
        self._model: Model
        if timing := os.environ.get(NO_MODEL):
            self._model = NoModel(timing, config.get_vocab_size())
        else:
            self._model = Llama(config.hf_config, load_weights(config.model, config.revision), config.dtype)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """vLLM insists on one. The cache is ours alone, so which does not matter."""
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        page = self._page()
        kinds = (FullAttentionManager.layer_config(page), _second_kind(page))
        return {f"layers.{layer}.attn": kinds[layer % 2] for layer in range(self._layer_count())}

    def determine_available_memory(self) -> int:
        page = self._page()
        block_bytes: int = page.page_size_bytes * self._layer_count()
        if blocks := self.cache_config.num_gpu_blocks_override:
            return int(blocks * block_bytes)
        wanted: int = CONTEXTS_CACHED * -(-self.model_config.max_model_len // page.block_size) * block_bytes
        return self.cache_config.kv_cache_memory_bytes or min(wanted, psutil.virtual_memory().total // 4)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._model.allocate(kv_cache_config.num_blocks, self.cache_config.block_size)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def reset_encoder_cache(self) -> None:
        """There is no encoder."""

    def execute_dummy_batch(self) -> None:
        """There are no other ranks to keep in step with."""

    def probe_forward(self) -> None:
        """A worker that gets here is alive."""

    def shutdown(self) -> None:
        # vLLM empties these next, on every platform but its own CPU one, and with no accelerator they raise.
        torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None

    def execute_model(self, scheduler_output: Any) -> Any:
        """Returns None to have vLLM call `sample_tokens`, once it has the grammars' masks."""
        self._follow(scheduler_output)
        if not self._batch:
            return ModelRunnerOutput(req_ids=[])
        with torch.inference_mode():
            self._logits = self._model.forward(list(self._batch.values()))
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        grammars = {}
        if grammar_output:
            names, masks = grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask
            grammars = dict(zip(names, masks, strict=True))
        sampled = []
        for (name, sequence), logits in zip(self._batch.items(), self._logits, strict=True):
            new = [sampling.choose(logits, sequence, grammars.get(name))] if sequence.wants_token else []
            sequence.tokens += new
            sampled.append(new)
        return ModelRunnerOutput(
            req_ids=list(self._batch), sampled_token_ids=sampled, logprobs=self._logprobs()
        )

    def _follow(self, plan: Any) -> None:
        for name in plan.finished_req_ids:
            self._sequences.pop(name, None)
        # A request that resumes after preemption comes as a new one.
        for new in plan.scheduled_new_reqs:
            self._sequences[new.req_id] = Sequence(
                list(new.prefill_token_ids),
                len(new.prompt_token_ids),
                list(new.block_ids[0]),
                new.sampling_params,
                start=new.num_computed_tokens,
            )
        known = plan.scheduled_cached_reqs
        for name, blocks, done in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            self._sequences[name].start = done
            if blocks:
                self._sequences[name].blocks += blocks[0]
        self._batch = {name: self._sequences[name] for name in plan.num_scheduled_tokens}
        for name, sequence in self._batch.items():
            sequence.end = sequence.start + plan.num_scheduled_tokens[name]

    def _logprobs(self) -> Any:
        batch = self._batch.values()
        counts = [each.params.logprobs for each in batch if each.params.logprobs is not None]
        if not counts:
            return None
        most = self._logits.shape[1] if -1 in counts else max(counts)
        return LogprobsLists(*sampling.logprobs(self._logits, [each.tokens[-1] for each in batch], most))

    def _layer_count(self) -> int:
        return int(self.model_config.get_num_layers(self.parallel_config))

    def _page(self) -> Any:
        return AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.model_config.get_total_num_kv_heads(),
            head_size=self.model_config.get_head_size(),
            dtype=self.model_config.dtype,
        )


def _second_kind(page: Any) -> Any:
    """A hybrid layout puts vLLM's real window or Mamba cache manager in charge of every second layer."""
    kind, _, window = os.environ.get(LAYOUT, "").partition(":")
    if not kind:
        return FullAttentionManager.layer_config(page)
    if not os.environ.get(NO_MODEL):
        raise ValueError(f"{LAYOUT} needs {NO_MODEL}")
    if kind == "swa" and window.isdecimal():
        return SlidingWindowManager.layer_config(page, sliding_window=int(window))
    if kind == "mamba":
        # Groups share one pool, so a state must be the size of a page.
        state = MambaSpec(
            block_size=page.block_size, shapes=((page.page_size_bytes,),), dtypes=(torch.uint8,)
        )
        return MambaManager.layer_config(state, enable_prefix_caching=True, num_speculative_blocks=0)
    raise ValueError(f"{LAYOUT} should be mamba or swa:WINDOW")
