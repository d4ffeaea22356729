"""A JSON object as its members, with each value's bytes untouched."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

import msgspec
from msgspec import UNSET, Raw

_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_skip_value = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
_MARK = re.compile(r"[ \t\n\r]*(.?)[ \t\n\r]*", re.DOTALL)
_END_BYTES = 4096


def scan(data: bytes) -> list[tuple[str, bytes]]:
    """Reads all that Python's json does, as vLLM would (NaN, lone surrogates, UTF-16), and keeps duplicates.

    Values come back in UTF-8. Raises ValueError for anything but an object.
    """
    text = data.decode(json.detect_encoding(data), "surrogatepass")

    def after(at: int, *marks: str) -> tuple[str, int]:
        found = _MARK.match(text, at)
        if found is None or found[1] not in marks:
            raise ValueError("not a JSON object")
        return found[1], found.end()

    members = []
    mark, at = after(0, "{")
    if text.startswith("}", at):
        mark, at = after(at, "}")
    while mark != "}":
        if not text.startswith('"', at):
            raise ValueError("not a JSON object")
        key, at = _skip_value(text, at)
        _, start = after(at, ":")
        _, at = _skip_value(text, start)
        members.append((key, text[start:at].encode(errors="surrogatepass")))
        mark, at = after(at, ",", "}")
    after(at, "")
    return members


def join(members: Iterable[tuple[str, bytes | Raw]]) -> bytes:
    parts: list[bytes | Raw] = []
    for key, value in members:
        parts += [b"," if parts else b"{", json.dumps(key).encode(), b":", value]
    return b"".join([*parts, b"}"]) if parts else b"{}"


def edit(body: list[bytes], fields: Mapping[str, Any]) -> list[bytes]:
    """Sets top-level fields, and removes those given as `msgspec.UNSET`. Takes about 1 ms for each MB.

    Other members keep their bytes and order. Raises ValueError unless the body is a JSON object.
    """
    data = b"".join(body)
    members: dict[str, bytes | Raw]
    try:
        members = dict(_decode_members(data))
    except msgspec.DecodeError, ValueError:
        members = dict(scan(data))
    for key, value in fields.items():
        if value is UNSET:
            members.pop(key, None)
        else:
            members[key] = msgspec.json.encode(value)
    return [join(members.items())]


def append(body: list[bytes], key: str, value: Any) -> list[bytes]:
    """Adds a last member, which for vLLM wins over an earlier one. It reads and copies only the body's end.

    Raises ValueError unless that is the end of a JSON object. UTF-16 and UTF-32 come back as UTF-8.
    """
    kept, end = list(body), b""
    encoding = json.detect_encoding(b"".join(piece[:4] for piece in body[:4]))
    if not encoding.startswith("utf-8"):
        kept = [b"".join(body).decode(encoding, "surrogatepass").encode(errors="surrogatepass")]
    while kept and len(end) < _END_BYTES:
        piece = memoryview(kept.pop())
        end = (bytes(piece[-_END_BYTES:]) + end).rstrip()
        if len(piece) > _END_BYTES:
            kept.append(cast(bytes, piece[:-_END_BYTES]))
    if not end.endswith(b"}"):
        raise ValueError("not a JSON object")
    comma = b"" if end[:-1].rstrip().endswith(b"{") else b","
    return [*kept, end[:-1] + comma + msgspec.json.encode({key: value})[1:]]
