"""Chooses a sequence's next token from its logits, in the order that vLLM's own sampler uses."""

import numpy as np
import torch
from numpy.typing import NDArray

from replica.cpu.sequence import Sequence


def choose(logits: torch.Tensor, sequence: Sequence, grammar: NDArray[np.int32] | None = None) -> int:
    """`grammar` has one bit for each token that a structured output allows. `logits` is left as it is."""
    logits = logits.clone()
    _bias(logits, sequence)
    _forbid(logits, sequence, grammar)
    # Clients choose these numbers, and an infinity or a NaN must not take the engine down.
    if sequence.params.temperature == 0:
        return int(logits.nan_to_num_(-torch.inf, neginf=-torch.inf).argmax())
    logits = (logits / sequence.params.temperature).nan_to_num_(-torch.inf, neginf=-torch.inf)
    return _draw(logits.softmax(0), sequence)


def _bias(logits: torch.Tensor, sequence: Sequence) -> None:
    params = sequence.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(sequence.tokens).unique()
        scores, penalty = logits[seen], torch.tensor(params.repetition_penalty)
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if (params.frequency_penalty or params.presence_penalty) and sequence.output:
        said, times = torch.tensor(sequence.output).unique(return_counts=True)
        logits[said] -= params.frequency_penalty * times + params.presence_penalty


def _forbid(logits: torch.Tensor, sequence: Sequence, grammar: NDArray[np.int32] | None) -> None:
    params, output = sequence.params, sequence.output
    banned = list(params.all_stop_token_ids) if len(output) < params.min_tokens else []
    for *lead, last in params.bad_words_token_ids or ():
        if not lead or output[-len(lead) :] == lead:
            banned.append(last)
    logits[[token for token in banned if 0 <= token < len(logits)]] = -torch.inf
    if params.allowed_token_ids:
        logits[~torch.isin(torch.arange(len(logits)), torch.tensor(params.allowed_token_ids))] = -torch.inf
    if grammar is not None:
        allowed = np.unpackbits(grammar.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(allowed == 0)] = -torch.inf


def _draw(chances: torch.Tensor, sequence: Sequence) -> int:
    params = sequence.params
    if params.min_p:
        chances[chances < params.min_p * chances.max()] = 0
    if 0 < params.top_k < len(chances):
        chances[chances < chances.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ranked = torch.from_numpy(np.sort(chances.numpy())).flip(0)
        needed = int((ranked.cumsum(0) < params.top_p * ranked.sum()).sum())
        chances[chances < ranked[min(needed, len(ranked) - 1)]] = 0
    # Seeding by position leaves no state to lose when a request is preempted.
    seed = None if params.seed is None else (params.seed % 2**64, len(sequence.tokens))
    # Each token races on its own. One draw over the running sum would move with the batch's rounding errors.
    return int((chances.numpy() / np.random.default_rng(seed).standard_exponential(len(chances))).argmax())


def logprobs(
    logits: torch.Tensor, chosen: list[int], count: int
) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]]:
    """For each row: the chosen token, then the `count` likeliest, their log probabilities, and its rank."""
    scores = logits.log_softmax(1)
    tokens = torch.cat([torch.tensor(chosen)[:, None], scores.topk(count).indices], 1)
    values = scores.gather(1, tokens)
    return tokens.int().numpy(), values.numpy(), (scores >= values[:, :1]).sum(1).int().numpy()
