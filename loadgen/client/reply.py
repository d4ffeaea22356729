"""Reads a chat or completion reply, streamed or whole, as its bytes arrive."""

from typing import Any

import msgspec

_LONGEST_EVENT = 64 << 20


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Reply:
    __slots__ = ("_error", "_finished", "_rest", "outputs", "usage")

    def __init__(self) -> None:
        self.outputs = 0
        """Events that carried output. One with only the role does not: some servers send it at once."""
        self.usage = Usage()
        self._rest = b""
        self._finished = False
        self._error: str | None = None

    @property
    def error(self) -> str | None:
        """Once all has been read. A 200 and even `[DONE]` do not mean success."""
        return self._error or (None if self._finished else "cut_short")

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _LONGEST_EVENT:
            self._rest, self._error = b"", "bad_reply"
        for line in lines:
            if line.startswith(b"data:"):
                self._take(line[5:])

    def feed_whole(self, body: bytes) -> None:
        self._take(body)
        self._finished = True

    def _take(self, payload: bytes) -> None:
        try:
            event = _decode(payload)
        except msgspec.DecodeError:
            if payload.strip() == b"[DONE]":
                self._finished = True
            elif payload.strip():
                self._error = "bad_reply"
            return
        if event.error:
            self._error = "stream_error"
        if event.usage:
            self.usage = event.usage
        for choice in event.choices or ():
            delta = choice.delta
            if choice.text or (
                delta and (delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)
            ):
                self.outputs += 1
            if choice.finish_reason:
                self._finished = True
                self.outputs = self.outputs or 1
                if choice.finish_reason in ("abort", "error"):
                    self._error = "aborted"
