"""What the worker remembers of a request, and what a model is to the worker."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch


@dataclass
class Sequence:
    tokens: list[int]
    """The prompt, then the output so far."""
    prompt_length: int
    blocks: list[int]
    params: Any
    """vLLM's `SamplingParams`."""
    start: int = 0
    end: int = 0
    """This step computes `tokens[start:end]`; the cache holds those before."""

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def wants_token(self) -> bool:
        """False for every chunk of a prompt but the last."""
        return self.end >= len(self.tokens)


class Model(Protocol):
    def allocate(self, blocks: int, block_size: int) -> None: ...

    def forward(self, batch: list[Sequence]) -> torch.Tensor:
        """One row of float32 logits for each sequence, after its last scheduled token."""
