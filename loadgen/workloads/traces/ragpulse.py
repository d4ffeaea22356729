"""RAGPulse: a trace whose prompts are lists of chunks, beside five files of the chunks' lengths."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import msgspec

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import listed, piece_id
from loadgen.workloads.traces.base import PositiveTokens, Recording, Time, Tokens, Trace
from loadgen.workloads.traces.packing import Bundle
from loadgen.workloads.traces.rows import Row, rows_in
from replica.command.errors import UsageError

TRACE = "0_trace.jsonl"
_CHUNK_FILES = {
    "1_sys_prompt.jsonl": "sys_prompt_id",
    "2_passages.jsonl": "passage_id",
    "3_history.jsonl": "history_id",
    "4_user_input.jsonl": "user_input_id",
    "5_web_search.jsonl": "web_search_id",
}
_PARTS = ("sys_prompt", "passages_ids", "history", "web_search", "user_input")

_Id = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class _Chunks(msgspec.Struct):
    sys_prompt: list[_Id] = []
    passages_ids: list[_Id] = []
    history: list[_Id] = []
    web_search: list[_Id] = []
    user_input: list[_Id] = []


class _Row(msgspec.Struct):
    timestamp: Time
    input_length: PositiveTokens
    output_length: Tokens
    hash_ids: _Chunks
    session_id: str | int | None = None


def read(rows: Iterator[Row], chunk_files: Bundle) -> Trace:
    return Trace(_recordings(rows, chunk_files), timed=True)


def _recordings(rows: Iterator[Row], bundle: Bundle) -> Iterator[Recording]:
    with closing(sqlite3.connect("")) as lengths:
        lengths.execute("CREATE TABLE chunks (id INTEGER PRIMARY KEY, tokens INTEGER)")
        for last_name, key in _CHUNK_FILES.items():
            if (name := bundle.find(last_name)) is None:
                raise UsageError(f"{bundle.path} has no {last_name}, which a RAGPulse trace needs beside it")
            shape = msgspec.defstruct("Chunk", [(key, _Id), ("token_length", Tokens)])
            chunks = (msgspec.structs.astuple(row.decode(shape)) for row in rows_in(bundle, name))
            lengths.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?)", chunks)
        for number, row in enumerate(rows):
            yield Recording([_request(row, number, lengths)])


def _request(row: Row, number: int, lengths: sqlite3.Connection) -> Request:
    entry, pieces = row.decode(_Row), []
    left = entry.input_length
    for part in _PARTS:
        for chunk in getattr(entry.hash_ids, part):
            found = lengths.execute("SELECT tokens FROM chunks WHERE id = ?", (chunk,)).fetchone()
            if found is None:
                raise row.error(f"hash_ids.{part}: none of the five chunk files has the id {chunk}")
            pieces.append((chunk, min(found[0], left)))
            left -= pieces[-1][1]
    return Request(
        *listed([*pieces, (piece_id("tail", number), left)]),
        output_tokens=max(1, entry.output_length),
        time=entry.timestamp,
        session=None if entry.session_id is None else str(entry.session_id),
    )
