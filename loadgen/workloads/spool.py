"""Holds a parsed trace in order without holding it in memory: SQLite sorts it in a temporary file."""

import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.traces.base import Recording

_WINDOW = "FROM rows ORDER BY position, number LIMIT ? OFFSET ?"


class Spool:
    def __init__(self, keep: bool) -> None:
        """With `keep`, everything stays in memory, unpacked."""
        self._kept: list[Recording] | None = [] if keep else None
        self._count = 0
        self._database = sqlite3.connect(":memory:" if keep else "", check_same_thread=False)
        self._database.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, position REAL, packed BLOB)")
        self._database.execute("CREATE INDEX in_order ON rows (position)")
        weakref.finalize(self, self._database.close)

    def __len__(self) -> int:
        return self._count

    def add(self, position: float, recording: Recording) -> None:
        if self._kept is not None:
            self._kept.append(recording)
        packed = _pack(recording) if self._kept is None else None
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?)", (self._count, position, packed))
        self._count += 1

    def get(self, number: int) -> Recording:
        """By order of adding."""
        found = self._database.execute("SELECT number, packed FROM rows WHERE number = ?", (number,))
        return self._unpack(*found.fetchone())

    def in_order(self, skip: int, limit: int | None) -> Iterator[Recording]:
        """By position, then by order of adding."""
        for row in self._database.execute(f"SELECT number, packed {_WINDOW}", (limit or -1, skip)):
            yield self._unpack(*row)

    def span(self, skip: int, limit: int | None) -> tuple[int, float, float]:
        """How many `in_order` gives, and their first and last positions."""
        query = f"SELECT count(*), min(position), max(position) FROM (SELECT position {_WINDOW})"
        count, first, last = self._database.execute(query, (limit or -1, skip)).fetchone()
        return count, first, last

    def _unpack(self, number: int, packed: bytes) -> Recording:
        if self._kept is not None:
            return self._kept[number]
        rows, common = msgspec.msgpack.decode(packed)
        return Recording([_request(*row) for row in rows], common)


def _pack(recording: Recording) -> bytes:
    rows = [
        # A body goes as JSON, which, unlike msgpack, takes whole numbers of any size.
        (
            msgspec.json.encode(r.body),
            r.piece_ids.tobytes(),
            r.piece_tokens.tobytes(),
            (r.output_tokens, r.time, r.tenant, r.session, r.streamed),
        )
        for r in recording.requests
    ]
    return msgspec.msgpack.encode((rows, recording.common))


def _request(body: bytes, ids: bytes, tokens: bytes, rest: list[Any]) -> Request:
    output_tokens, time, tenant, session, streamed = rest
    pieces = np.frombuffer(ids, np.uint64), np.frombuffer(tokens, np.int64)
    return Request(*pieces, output_tokens, time, tenant, session, streamed, msgspec.json.decode(body))
