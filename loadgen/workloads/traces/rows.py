"""Streams the JSON objects of a file, one per line or in one list, and says where a bad one is."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import msgspec

from loadgen.workloads.traces.packing import Bundle, reading
from replica.command.errors import UsageError

_LONGEST_ROW = 1 << 28
_CHUNK = 1 << 16
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class Row(NamedTuple):
    file: str
    line: int
    text: str

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.file}, line {self.line}: {problem}")

    def decode[T](self, shape: type[T]) -> T:
        """Numbers may come as strings."""
        try:
            return msgspec.json.decode(self.text, type=shape, strict=False)
        except msgspec.ValidationError as error:
            problem, _, field = str(error).replace("`", "").partition(" - at $")
            problem = problem[0].lower() + problem[1:]
            raise self.error(f"{field.lstrip('.')}: {problem}" if field else problem) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise self.error(f"not one whole JSON object{self._field_before(error)} ({error})") from None

    def _field_before(self, error: Exception) -> str:
        place = re.search(r"\(byte (\d+)\)", str(error))
        fields = re.findall(rb'"(\w{1,64})"\s*:', self.text.encode()[: int(place[1])]) if place else []
        return f", at or after the field {fields[-1].decode()}" if fields else ""


def rows_in(bundle: Bundle, name: str) -> Iterator[Row]:
    with bundle.open(name) as stream:
        yield from read_rows(bundle.place(name), stream)


def read_rows(name: str, stream: IO[bytes]) -> Iterator[Row]:
    with reading(name):
        text, line = io.TextIOWrapper(stream, encoding="utf-8-sig"), 1
        while (first := text.read(1)).isspace():
            line += first == "\n"
        if first == "[":
            yield from _list_items(name, text, line)
            return
        while row := first + text.readline(_LONGEST_ROW):
            if len(row) >= _LONGEST_ROW:
                raise Row(name, line, "").error(f"longer than {_LONGEST_ROW >> 20} MiB")
            # Files joined with `cat` keep each one's byte-order mark.
            if (row := row.removeprefix("\ufeff")) and not row.isspace():
                yield Row(name, line, row)
            first, line = "", line + 1


def _list_items(name: str, text: IO[str], line: int) -> Iterator[Row]:
    decoder, buffer, at = json.JSONDecoder(), "", 0
    while True:
        start = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]", at):
            if (buffer[at + 1 :] + text.read(_CHUNK)).strip():
                raise Row(name, line, "").error("text follows the end of the list; expected objects, {...}")
            return
        try:
            end = decoder.raw_decode(buffer, at)[1]
        except RecursionError:
            raise Row(name, line, "").error("nested too deeply") from None
        except json.JSONDecodeError as error:
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            more = cut_short and len(buffer) - at < _LONGEST_ROW and text.read(max(_CHUNK, len(buffer) - at))
            if not more:
                where = Row(name, line + buffer.count("\n", at, error.pos), "")
                raise where.error(f"not valid JSON ({error.msg.lower()})") from None
            buffer, at = buffer[at:] + more, 0
        else:
            yield Row(name, line, buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end
