"""Images, audio and video as pseudo-tokens: the same for the same content, and plausibly many.

A part becomes a marker in its message's text. The marker passes through the template, is packed as an escape
among the tokens or text, and is expanded last. URLs are hashed, never fetched.
"""

import json
import re
import secrets
import struct
from binascii import a2b_base64
from typing import Any

from xxhash import xxh3_64_intdigest

from policies.keys import TOKEN_BYTES

# Unknown to clients, so that their text is never taken for a marker.
MARK = f"@media{secrets.token_hex(8)}:"
MARKER = re.compile(f"({MARK}[0-9a-f]{{24}})")

_ESCAPE = b"\xff" * 4  # neither UTF-8 nor a token id
_ESCAPE_BYTES = 16
_FEWEST, _MOST, _MOST_IN_ALL = 16, 16384, 1 << 20
_USUAL = {"image": 1024, "audio": 750, "video": 4096}
_PIXELS_PER_TOKEN = 32 * 32
_AUDIO_BYTES_PER_TOKEN = 1280  # 25 tokens a second, of 16-bit samples at 16 kHz
_HEADER_CHARS = 1 << 17


def marker(modality: str, content: Any) -> str:
    """`content` is a URL, base64, raw bytes, or any JSON that stands for the item."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content, sort_keys=True)
    data = content.encode(errors="replace") if isinstance(content, str) else content
    length = min(max(_length(modality, data), _FEWEST), _MOST)
    return f"{MARK}{xxh3_64_intdigest(data):016x}{length:08x}"


def escape(marker: str) -> bytes:
    return _ESCAPE + bytes.fromhex(marker[len(MARK) :])


def pack_text(text: str) -> bytes:
    if MARK not in text:
        return text.encode(errors="replace")
    parts = enumerate(MARKER.split(text))
    return b"".join([escape(part) if odd % 2 else part.encode(errors="replace") for odd, part in parts])


def expand(packed: bytes) -> tuple[bytes, int]:
    """Replaces the escapes. Also returns how many tokens come before the first."""
    parts, start, left = [], 0, _MOST_IN_ALL
    while (at := packed.find(_ESCAPE, start)) >= 0:
        digest, length = struct.unpack_from(">8sI", packed, at + len(_ESCAPE))
        length = max(min(length, left), _FEWEST)
        left -= length
        parts += [packed[start:at], digest * (length * TOKEN_BYTES // len(digest))]
        start = at + _ESCAPE_BYTES
    parts.append(packed[start:])
    return b"".join(parts), len(parts[0]) // TOKEN_BYTES


def _length(modality: str, data: bytes) -> int:
    if modality == "audio" and not data.startswith(b"http"):
        return len(data) // _AUDIO_BYTES_PER_TOKEN
    if modality == "image" and data.startswith(b"data:"):
        start = data.find(b",", 0, 256) + 1
        try:
            return _pixels(a2b_base64(data[start : start + _HEADER_CHARS])) // _PIXELS_PER_TOKEN
        except ValueError, struct.error:
            pass
    return _USUAL.get(modality, _USUAL["image"])


def _pixels(head: bytes) -> int:
    if head.startswith(b"\x89PNG"):
        width, height = struct.unpack_from(">II", head, 16)
        return int(width * height)
    at = 2
    for _ in range(64 if head.startswith(b"\xff\xd8") else 0):
        kind, size, height, width = struct.unpack_from(">xBHxHH", head, at)
        if kind in (0xC0, 0xC1, 0xC2):  # JPEG's frame headers
            return int(width * height)
        at += 2 + size
    raise ValueError("no size in the header")
