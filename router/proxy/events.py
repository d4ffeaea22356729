"""Cuts a stream of bytes into whole server-sent events, so that we never leave a client inside one."""

import re

_BOUNDARY = re.compile(rb"\r?\n\r?\n")
_LONGEST_BOUNDARY = 4


class EventSplitter:
    __slots__ = ("rest",)

    def __init__(self) -> None:
        self.rest = bytearray()
        """The start of an event that has not ended yet."""

    def feed(self, data: bytes) -> list[bytes]:
        """Each event comes with its closing blank line: joined, they are the bytes that were fed."""
        searched = max(0, len(self.rest) - _LONGEST_BOUNDARY + 1)
        self.rest += data
        ends = [found.end() for found in _BOUNDARY.finditer(self.rest, searched)]
        if not ends:
            return []
        whole = bytes(self.rest[: ends[-1]])
        del self.rest[: ends[-1]]
        return [whole[start:end] for start, end in zip((0, *ends), ends, strict=False)]
