"""RAGPulse: a trace whose prompts are lists of chunks, beside five files of the chunks' lengths."""

import sqlite3
import tarfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Annotated, TypeAlias

import msgspec

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import listed, piece_id
from loadgen.workloads.traces.base import PositiveTokens, Recording, Time, Tokens, Trace
from loadgen.workloads.traces.rows import Row, read_rows, reading, unpacked
from replica.command.errors import UsageError

_TRACE = "0_trace.jsonl"
_CHUNK_FILES = {
    "1_sys_prompt.jsonl": "sys_prompt_id",
    "2_passages.jsonl": "passage_id",
    "3_history.jsonl": "history_id",
    "4_user_input.jsonl": "user_input_id",
    "5_web_search.jsonl": "web_search_id",
}
_PARTS = ("sys_prompt", "passages_ids", "history", "web_search", "user_input")

_Id = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_Open: TypeAlias = Callable[[str], Iterator[Row]]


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


def read_folder(folder: Path) -> Trace:
    return read_beside(folder / _TRACE, _file_rows(folder / _TRACE))


def read_beside(path: Path, rows: Iterator[Row]) -> Trace:
    return Trace(_recordings(rows, lambda name: _file_rows(path.parent / name)), timed=True)


def read_archive(path: Path) -> Trace:
    def member_rows(name: str) -> Iterator[Row]:
        with reading(path), tarfile.open(path) as archive:
            member = next((m for m in archive if m.isfile() and PurePosixPath(m.name).name == name), None)
            if member is None or (stream := archive.extractfile(member)) is None:
                raise UsageError(f"{path} has no {name}; only RAGPulse is read from a tar file")
            yield from read_rows(f"{path}:{member.name}", stream)

    return Trace(_recordings(member_rows(_TRACE), member_rows), timed=True)


def _file_rows(path: Path) -> Iterator[Row]:
    with unpacked(path) as stream:
        yield from read_rows(str(path), stream)


def _recordings(rows: Iterator[Row], rows_of: _Open) -> Iterator[Recording]:
    with closing(sqlite3.connect("")) as lengths:
        lengths.execute("CREATE TABLE chunks (id INTEGER PRIMARY KEY, tokens INTEGER)")
        for name, key in _CHUNK_FILES.items():
            shape = msgspec.defstruct("Chunk", [(key, _Id), ("token_length", Tokens)])
            chunks = (msgspec.structs.astuple(row.decode(shape)) for row in rows_of(name))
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
