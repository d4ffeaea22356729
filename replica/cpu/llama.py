"""Llama's forward pass in plain PyTorch, over a paged cache that follows the scheduler's block tables."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn import functional

from replica.cpu.sequence import Sequence


def load_weights(model: str, revision: str | None) -> dict[str, torch.Tensor]:
    is_local = Path(model).is_dir()
    folder = (
        model if is_local else snapshot_download(model, revision=revision, allow_patterns="*.safetensors")
    )
    files = sorted(Path(folder).glob("model*.safetensors"))
    if not files:
        raise ValueError(f"the CPU engine reads model*.safetensors, and {model} has none")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


class _Linear:
    """Decoding is bound by reading weights, so each is stored in the order that its product reads."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._packed = (
            weight.dtype == torch.bfloat16
            and torch.backends.mkldnn.is_available()
            and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight) if self._packed else weight.T.contiguous()
        )

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(rows, self._weight, None, "none", [], "")
        return rows @ self._weight


class _Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: _Linear
    attention_out: _Linear
    mlp_norm: torch.Tensor
    gate_and_up: _Linear
    down: _Linear


class _Span:
    """Where one sequence lies in this step's rows and in the cache."""

    def __init__(self, sequence: Sequence, first_row: int, block_size: int, dtype: torch.dtype) -> None:
        self.start, self.end = sequence.start, sequence.end
        count = self.end - self.start
        self.rows = slice(first_row, first_row + count)
        self.blocks = torch.tensor(sequence.blocks[: -(-self.end // block_size)])
        self.positions = torch.arange(self.start, self.end)
        self.slots = self.blocks[self.positions // block_size] * block_size + self.positions % block_size
        self.mask = None
        if self.start and count > 1:
            self.mask = torch.full((count, self.end), -torch.inf, dtype=dtype).triu_(self.start + 1)


class Llama:
    def __init__(self, config: Any, weights: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        def joined(layer: int, *names: str) -> torch.Tensor:
            return torch.cat([weights[f"model.layers.{layer}.{name}.weight"] for name in names]).to(dtype)

        self._dtype, self._epsilon = dtype, config.rms_norm_eps
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size = config.head_dim
        self._frequencies = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, self._head_size, 2) / self._head_size
        )
        self._embeddings = weights["model.embed_tokens.weight"]
        self._layers = [
            _Layer(
                joined(layer, "input_layernorm"),
                _Linear(joined(layer, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
                _Linear(joined(layer, "self_attn.o_proj")),
                joined(layer, "post_attention_layernorm"),
                _Linear(joined(layer, "mlp.gate_proj", "mlp.up_proj")),
                _Linear(joined(layer, "mlp.down_proj")),
            )
            for layer in range(config.num_hidden_layers)
        ]
        self._final_norm = weights["model.norm.weight"].to(dtype)
        self._head = _Linear(weights.get("lm_head.weight", self._embeddings).to(dtype))

    def allocate(self, blocks: int, block_size: int) -> None:
        self._block_size = block_size
        # A slot holds a token's key heads, then its value heads. Pages cost memory only once used.
        shape = (len(self._layers), blocks, block_size, 2 * self._kv_heads, self._head_size)
        self._cache = torch.empty(shape, dtype=self._dtype)

    def forward(self, batch: list[Sequence]) -> torch.Tensor:
        tokens: list[int] = []
        spans = []
        for sequence in batch:
            spans.append(_Span(sequence, len(tokens), self._block_size, self._dtype))
            tokens += sequence.tokens[sequence.start : sequence.end]
        slots = torch.cat([span.slots for span in spans])
        angles = torch.cat([span.positions for span in spans])[:, None, None] * self._frequencies
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(self._dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self._dtype)

        hidden = self._embeddings[tokens].to(self._dtype)
        for layer, cache in zip(self._layers, self._cache, strict=True):
            qkv = layer.qkv(self._norm(hidden, layer.attention_norm)).unflatten(1, (-1, self._head_size))
            rotating = qkv[:, : self._heads + self._kv_heads]
            turned = rotating.roll(self._head_size // 2, -1)
            rotating.mul_(cos).addcmul_(turned, sin)
            # All writes come first: a sequence may hit blocks that another fills in this same step.
            cache.flatten(0, 1).index_copy_(0, slots, qkv[:, self._heads :])
            attended = [self._attend(qkv[span.rows, : self._heads], cache, span) for span in spans]
            hidden += layer.attention_out(torch.cat(attended))
            gate, up = layer.gate_and_up(self._norm(hidden, layer.mlp_norm)).chunk(2, -1)
            hidden += layer.down(functional.silu(gate).mul_(up))
        last_rows = hidden[[span.rows.stop - 1 for span in spans]]
        return self._head(self._norm(last_rows, self._final_norm)).float()

    def _norm(self, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(rows, weight.shape, weight, self._epsilon)

    def _attend(self, queries: torch.Tensor, cache: torch.Tensor, span: _Span) -> torch.Tensor:
        held = cache.index_select(0, span.blocks).flatten(0, 1)[: span.end]
        keys, values = held.transpose(0, 1)[None].chunk(2, 1)
        if len(queries) == 1:
            # Heads that share keys go as the rows of one product, so the keys are read once.
            grouped = queries.view(1, self._kv_heads, -1, self._head_size)
            return functional.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, span.mask, is_causal=not span.start, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)
