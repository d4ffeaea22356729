"""A recorded trace: its rows, and the file that they go to. All of this runs off the event loop."""

import os
import secrets
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from policies.index.recent import Recent
from policies.keys import SPAN_BLOCKS, TokenPrompt

VERSION = 1
BLOCK_SIZE = 16
_ID_BYTES = 6  # any JSON reader keeps these whole


class Served(NamedTuple):
    secs: float
    """From the start of the recording to the request's arrival."""
    model: str
    prompt: TokenPrompt
    output_tokens: int
    tenant: str
    session: str | None
    streamed: bool


class Rows:
    """Block keys can be worked out from a guess at the text, so each is hashed again under a secret.

    The secret is never stored: not even we can test a guess once the recording has ended.
    """

    def __init__(self) -> None:
        self._secret = secrets.token_bytes(32)
        self._spans: Recent[tuple[str, int], bytes] = Recent(4096)

    def line(self, served: Served) -> bytes:
        keys = served.prompt.keys(BLOCK_SIZE)
        spans = []
        for start in range(0, len(keys), SPAN_BLOCKS):
            span = keys[start : start + SPAN_BLOCKS]
            ids = self._spans.get((served.model, span[-1])) or self._ids(served.model, span.tobytes())
            if len(span) == SPAN_BLOCKS:
                self._spans.put((served.model, span[-1]), ids)
            spans.append(ids)
        row = {
            "version": VERSION,
            "timestamp": round(served.secs * 1000, 1),
            "model": served.model or None,
            "input_length": served.prompt.length,
            "output_length": served.output_tokens,
            "stream": served.streamed,
            "tenant": self._alias("tenant", served.tenant) if served.tenant else None,
            "session_id": self._alias("session", served.tenant, served.session) if served.session else None,
            "block_size": BLOCK_SIZE,
            "hash_ids": msgspec.Raw(b"[%b]" % b",".join(spans)),
        }
        return msgspec.json.encode({key: value for key, value in row.items() if value is not None}) + b"\n"

    def _ids(self, model: str, keys: bytes) -> bytes:
        start, ids = blake2b(ascii(model).encode(), key=self._secret, digest_size=_ID_BYTES), []
        for at in range(0, len(keys), 8):
            digest = start.copy()
            digest.update(keys[at : at + 8])
            ids.append(b"%d" % int.from_bytes(digest.digest()))
        return b",".join(ids)

    def _alias(self, *names: str) -> str:
        digest = blake2b(ascii(names).encode(), key=self._secret, digest_size=_ID_BYTES)
        return f"{names[0]}-{digest.hexdigest()}"


class TraceFile:
    def __init__(self, path: Path) -> None:
        """Where `path` exists, the file is `NAME-2.jsonl`, `NAME-3.jsonl` and so on."""
        for number in count(1):
            self.path = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
            with suppress(FileExistsError):
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                break
        self.size = self.rows = 0

    def append(self, line: bytes) -> None:
        """Whole or not at all, so that a trace cut short by a full disk still plays."""
        try:
            done = 0
            while done < len(line):
                done += os.write(self._descriptor, line[done:])
        except OSError:
            os.ftruncate(self._descriptor, self.size)
            raise
        self.size += len(line)
        self.rows += 1

    def close(self) -> None:
        os.close(self._descriptor)
