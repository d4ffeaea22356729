"""Content encodings. vLLM reads none, so we expand the body for it."""

import zlib
from collections.abc import Callable
from compression import zstd
from typing import Any

from router.prompts.call import UnsafeBodyError
from router.prompts.pace import Pace

_MOST_ON_LOOP = 1 << 19
_MOST_FRAMES = 64
_GZIP_OR_ZLIB, _BARE_DEFLATE = 32 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_ZLIB = (lambda: zlib.decompressobj(_GZIP_OR_ZLIB), lambda: zlib.decompressobj(_BARE_DEFLATE))
_CODECS: dict[bytes, tuple[Callable[[], Any], ...]] = {
    b"gzip": _ZLIB,
    b"x-gzip": _ZLIB,
    b"deflate": _ZLIB,
    b"zstd": (zstd.ZstdDecompressor,),
}


def expand(data: bytes, encoding: bytes, max_bytes: int, pace: Pace) -> bytes | None:
    """None unless we can expand it. The engine will then take the body for plain, and so must we."""
    most = min(max_bytes, _MOST_ON_LOOP) if pace.on_loop else max_bytes
    for codec in _CODECS.get(encoding.strip().lower(), ()):
        try:
            expanded = _expand(data, codec, most + 1)
        except zlib.error, zstd.ZstdError, EOFError:
            continue
        if len(expanded) > max_bytes:
            raise UnsafeBodyError(413, f"The request body expands to more than {max_bytes} bytes.")
        pace.limit(len(expanded), most)
        return expanded
    return None


def _expand(data: bytes, codec: Callable[[], Any], room: int) -> bytes:
    frames = []
    for _ in range(_MOST_FRAMES):
        decompressor = codec()
        frames.append(decompressor.decompress(data, room))
        room -= len(frames[-1])
        data = decompressor.unused_data
        if not room or (decompressor.eof and not data):
            return b"".join(frames)
        if not decompressor.eof:
            break
    raise EOFError
