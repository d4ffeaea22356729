"""Recognises a trace's format from its first row."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import msgspec

from loadgen.workloads.traces import claude_code, mooncake, ragpulse, texts
from loadgen.workloads.traces.base import Settings, Trace
from loadgen.workloads.traces.packing import Bundle, is_archive, unpacked
from loadgen.workloads.traces.rows import Row, read_rows, rows_in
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
    bundle = None
    try:
        first = next(rows := _file_rows(path), None)
    except _ManyFiles:
        bundle = Bundle(path)
        first = next(rows := rows_in(bundle, _trace_in(bundle)), None)
    if first is None:
        raise UsageError(f"{path} holds no requests")
    fields = first.decode(dict[str, msgspec.Raw])
    if bytes(fields.get("hash_ids", b"")).startswith(b"{"):
        return ragpulse.read(chain([first], rows), bundle or Bundle(path.parent))
    for marks, read in _FORMATS:
        if not marks.isdisjoint(fields):
            return read(first, chain([first], rows), settings)
    raise first.error(
        "not a known trace format; expected the field hash_ids (Mooncake, RAGPulse), requests (Claude Code), "
        "conversations (ShareGPT), messages or prompt (OpenAI), or input (mini-swe-agent)"
    )


class _ManyFiles(Exception):
    pass


def _file_rows(path: Path) -> Iterator[Row]:
    if path.is_dir():
        raise _ManyFiles
    with unpacked(path) as stream:
        if is_archive(stream):
            raise _ManyFiles
        yield from read_rows(str(path), stream)


def _trace_in(bundle: Bundle) -> str:
    names = bundle.names
    if found := bundle.find(ragpulse.TRACE) or (names[0] if len(names) == 1 else None):
        return found
    if not names:
        raise UsageError(f"{bundle.path} holds no files")
    raise UsageError(
        f"{bundle.path} holds {len(names):,} files, such as {names[0]}; give --trace one of them"
    )
