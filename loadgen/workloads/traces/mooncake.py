"""Mooncake's format, one request a line with an id for each block; also what the router records."""

from collections.abc import Iterator

import msgspec
import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import from_blocks, piece_id
from loadgen.workloads.traces.base import PositiveTokens, Recording, Settings, Time, Tokens, Trace
from loadgen.workloads.traces.rows import Row

VERSION = 1
_MASK = (1 << 64) - 1


class _Row(msgspec.Struct):
    timestamp: Time
    input_length: PositiveTokens
    output_length: Tokens
    hash_ids: list[int]
    version: int = VERSION
    model: str | None = None
    block_size: PositiveTokens | None = None
    tenant: str | int | None = None
    session_id: str | int | None = None
    stream: bool = True


def read(first: Row, rows: Iterator[Row], settings: Settings) -> Trace:
    model = settings.model or first.decode(_Row).model
    return Trace(_recordings(rows, model, settings), timed=True, model=model)


def _recordings(rows: Iterator[Row], model: str | None, settings: Settings) -> Iterator[Recording]:
    """Each model has replicas of its own, so traffic for two is never played as one's."""
    for number, row in enumerate(rows):
        entry = row.decode(_Row)
        if entry.model == model:
            yield Recording([_request(row, entry, number, settings)])
        elif not settings.model:
            raise row.error(f"model: {entry.model!r} follows {model!r}; choose one with --trace-model")


def _request(row: Row, entry: _Row, number: int, settings: Settings) -> Request:
    if entry.version > VERSION:
        raise row.error(f"version: {entry.version} is newer than this release reads ({VERSION})")
    length, block = entry.input_length, entry.block_size or settings.block_size
    if not length // block <= len(entry.hash_ids) <= -(-length // block):
        hint = "" if entry.block_size else "; for another block size, give --trace-block-size"
        raise row.error(
            f"hash_ids: found {len(entry.hash_ids)}, but an input_length of {length} makes "
            f"{-(-length // block)} blocks of {block}{hint}"
        )
    ids = np.array([block_id & _MASK for block_id in entry.hash_ids], np.uint64)
    return Request(
        *from_blocks(ids, block, length, piece_id("tail", number)),
        output_tokens=max(1, entry.output_length),
        time=entry.timestamp / 1000,
        tenant="" if entry.tenant is None else str(entry.tenant),
        session=None if entry.session_id is None else str(entry.session_id),
        streamed=entry.stream,
    )
