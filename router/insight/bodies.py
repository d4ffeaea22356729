"""What can be told from a request's bytes, quickly enough for the event loop."""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from policies.misses.changes import UNKNOWN, Change, find_change, find_reply
from policies.misses.memory import MOST_BODY_BYTES

_MOST_VALUES = 16_000
_USER = b'"user"'
_HOPS = range(6)
_SEARCHED_BYTES = 1 << 14
_QUESTION_BYTES = 2048
_DIGEST_BYTES = 128
_PROMPT_PLACE = 4096


def whole(body: list[bytes]) -> bytes:
    """Nothing, if it is too large to keep."""
    return b"".join(body) if sum(map(len, body)) <= MOST_BODY_BYTES else b""


def change_between(earlier: bytes, later: bytes, parted: int) -> Change:
    try:
        return find_change(_decode(earlier), _decode(later), parted)
    except msgspec.DecodeError, ValueError, RecursionError:
        return UNKNOWN


def reply_between(earlier: bytes, later: bytes) -> tuple[Change, float]:
    try:
        return find_reply(_decode(earlier), _decode(later))
    except msgspec.DecodeError, ValueError, RecursionError:
        return UNKNOWN, 0


def _decode(body: bytes) -> Any:
    return msgspec.json.decode(body) if body.count(b",") <= _MOST_VALUES else None


def conversation_digest(body: bytes, tokens: bytes) -> int:
    """The same for each turn of a chat, whatever happens to its system prompt and tools.

    It is taken from the end of the first user message. With no such message, a fixed place has to do.
    """
    start = _first_question(body)
    if start < 0:
        return xxh3_64_intdigest(
            tokens[_PROMPT_PLACE : _PROMPT_PLACE + _DIGEST_BYTES] or tokens[-_DIGEST_BYTES:]
        )
    end = body.find(b"}", start, start + _QUESTION_BYTES)
    if end < 0:
        end = start + _QUESTION_BYTES
    elif end - start < 16:  # the role came after the content
        start = 0
    return xxh3_64_intdigest(body[start if start > end - _DIGEST_BYTES else end - _DIGEST_BYTES : end])


def _first_question(body: bytes) -> int:
    """Looking for one byte is far quicker than for a word, and a role is named next to a brace."""
    at = 0
    for _ in _HOPS:
        if (found := body.find(_USER, at, at + 256)) >= 0:
            return found
        if (at := body.find(b"}", at + 128) - 16) < 0:
            return -1
    return body.find(_USER, at, at + _SEARCHED_BYTES)
