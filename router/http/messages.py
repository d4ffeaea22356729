"""What both sides of the relay share: headers, and replies that are whole in memory."""

from http import HTTPStatus

import msgspec

type Headers = dict[bytes, bytes]
"""By lower-case name."""

MAX_HEAD_BYTES = 64 << 10
JOINED_BYTES = 16 << 10
"""A smaller body is joined to its head, as the copy costs less than a write of two pieces."""

# These describe one connection (RFC 9110, 7.6.1), or framing that we write anew.
HOP_HEADERS = frozenset(
    {
        b"connection",
        b"content-length",
        b"expect",
        b"host",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
JSON = b"content-type: application/json\r\n"

STATUS_LINES = {status: b"HTTP/1.1 %d \r\n" % status for status in range(1000)} | {
    status.value: b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode()) for status in HTTPStatus
}


class Reply(msgspec.Struct, gc=False):
    status: int
    body: bytes = b""
    lines: bytes = b""
    """Header lines, each ending in CRLF."""


def header_lines(headers: Headers, dropped: frozenset[bytes]) -> bytes:
    """The headers to pass on: all but `dropped` and those that `Connection` names."""
    named = headers.get(b"connection")
    if named is not None and named != b"keep-alive":
        dropped = dropped.union(name.strip() for name in named.lower().split(b","))
    parts: list[bytes] = []
    for name in headers:
        if name not in dropped:
            parts += name, b": ", headers[name], b"\r\n"
    return b"".join(parts)


def is_framed(headers: Headers) -> bool:
    """If not, the reply ends with its connection, and HTTP cannot tell whether it was cut."""
    return b"content-length" in headers or b"transfer-encoding" in headers


def bearer_line(key: str | None) -> bytes:
    return b"authorization: Bearer %b\r\n" % key.encode() if key else b""
