"""Stands in for a model in tests: takes a set time, and favours a token that depends on the context."""

import time

import torch

from replica.cpu import NO_MODEL
from replica.cpu.sequence import Sequence


class NoModel:
    def __init__(self, timing: str, vocabulary: int) -> None:
        try:
            self._step_secs, self._token_secs = (float(part) / 1000 for part in timing.split(","))
        except ValueError:
            raise ValueError(f"{NO_MODEL} should be STEP_MS,TOKEN_MS, such as 2,0.01") from None
        self._vocabulary = vocabulary

    def allocate(self, blocks: int, block_size: int) -> None:
        """There is nothing to store."""

    def forward(self, batch: list[Sequence]) -> torch.Tensor:
        time.sleep(self._step_secs + self._token_secs * sum(each.end - each.start for each in batch))
        logits = torch.zeros(len(batch), self._vocabulary)
        # Special tokens and broken characters lie at the ends of a vocabulary.
        eighth = self._vocabulary // 8
        for row, sequence in zip(logits, batch, strict=True):
            row[eighth + hash((sequence.tokens[sequence.end - 1], sequence.end)) % eighth] = 50
        return logits
