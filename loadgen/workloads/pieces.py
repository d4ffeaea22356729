"""Builds the pieces of a prompt from names, from a trace's block ids, or from real text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from loadgen.workloads.base import Request

type Encode = Callable[[str], Sequence[int]]

BYTES_PER_TOKEN = 4
"""The estimate for text with no tokenizer. A packed token id happens to be as long."""
_TEXT_BLOCK = 16


class Pieces(NamedTuple):
    ids: NDArray[np.uint64]
    tokens: NDArray[np.int64]


def piece_id(*name: object) -> int:
    return xxh3_64_intdigest(repr(name).encode())


def listed(pieces: Sequence[tuple[int, int]]) -> Pieces:
    """From (id, tokens) pairs; empty pieces are left out."""
    kept = [piece for piece in pieces if piece[1] > 0]
    return Pieces(np.array([p[0] for p in kept], np.uint64), np.array([p[1] for p in kept], np.int64))


def joined(*parts: Pieces) -> Pieces:
    return Pieces(np.concatenate([p.ids for p in parts]), np.concatenate([p.tokens for p in parts]))


def from_blocks(ids: NDArray[np.uint64], block_size: int, length: int, tail_id: int) -> Pieces:
    """A run of consecutive ids becomes one piece, which keeps all sharing and is far smaller.

    Tokens beyond the blocks are the piece `tail_id`; a last block beyond `length` is cut short.
    """
    if not len(ids):
        return listed([(tail_id, length)])
    edges = np.concatenate(([0], np.flatnonzero(ids[1:] - ids[:-1] != 1) + 1, [len(ids)]))
    runs = Pieces(ids[edges[:-1]], (edges[1:] - edges[:-1]) * block_size)
    rest = length - len(ids) * block_size
    if rest > 0:
        return joined(runs, listed([(tail_id, rest)]))
    runs.tokens[-1] += rest
    return runs


def from_text(text: str, encode: Encode | None) -> Pieces:
    data = np.array(encode(text), np.uint32).tobytes() if encode else text.encode(errors="replace")
    step = _TEXT_BLOCK * BYTES_PER_TOKEN
    blocks = [data[start : start + step] for start in range(0, len(data), step)]
    return listed([(xxh3_64_intdigest(block), -(-len(block) // BYTES_PER_TOKEN)) for block in blocks])


def scaled(request: Request, factor: float) -> Request:
    """The same sharing with other lengths. Real text cannot be scaled, so it is dropped."""
    if factor == 1:
        return request
    # Rounding the ends, not the lengths, keeps the error from adding up over many small pieces.
    tokens = np.diff(np.ceil(np.cumsum(request.piece_tokens) * factor).astype(np.int64), prepend=0)
    return replace(
        request,
        piece_ids=request.piece_ids[tokens > 0],
        piece_tokens=tokens[tokens > 0],
        output_tokens=max(1, round(request.output_tokens * factor)),
        body=None,
    )
