"""Recognises a trace's format from its first row."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import msgspec

from loadgen.workloads.traces import claude_code, mooncake, ragpulse, texts
from loadgen.workloads.traces.base import Settings, Trace
from loadgen.workloads.traces.rows import Row, read_rows, unpacked
from replica.command.errors import UsageError

# Any one of a format's fields is enough, so that a row that lacks another is told which.
_FORMATS: list[tuple[set[str], Callable[[Row, Iterator[Row], Settings], Trace]]] = [
    ({"hash_ids", "input_length", "output_length"}, mooncake.read),
    ({"requests"}, claude_code.read),
    ({"conversations"}, texts.read_sharegpt),
    ({"messages", "prompt", "body", "model"}, texts.read_bodies),
    ({"input", "output"}, texts.read_swe_agent),
]


def read_trace(path: Path, settings: Settings) -> Trace:
    if path.is_dir():
        return ragpulse.read_folder(path)
    rows = _rows(path)
    try:
        first = next(rows)
    except _Archive:
        return ragpulse.read_archive(path)
    except StopIteration:
        raise UsageError(f"{path} holds no requests") from None
    fields = first.decode(dict[str, msgspec.Raw])
    if bytes(fields.get("hash_ids", b"")).startswith(b"{"):
        return ragpulse.read_beside(path, chain([first], rows))
    for marks, read in _FORMATS:
        if not marks.isdisjoint(fields):
            return read(first, chain([first], rows), settings)
    raise first.error(
        "not a known trace format; expected the field hash_ids (Mooncake, RAGPulse), requests (Claude Code), "
        "conversations (ShareGPT), messages or prompt (OpenAI), or input (mini-swe-agent)"
    )


class _Archive(Exception):
    pass


def _rows(path: Path) -> Iterator[Row]:
    with unpacked(path) as stream:
        if stream.peek(512)[257:263] in (b"ustar\0", b"ustar ") and b"\0" in stream.peek(512)[:257]:
            raise _Archive
        yield from read_rows(str(path), stream)
