"""Streams, replies and errors in the shape that OpenAI's chat and completions share."""

from http import HTTPStatus

import msgspec

from router.apis.base import CUT, END, Api, Count, Signal, Usage
from router.apis.sse import data_of, parse

# vLLM reports a shutdown as "abort", and a failed KV load as "error", in a reply that otherwise looks whole.
CUT_SHORT = ("abort", "error")


class CachedTokens(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: CachedTokens | None = None


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None


class ErrorInfo(msgspec.Struct, gc=False):
    code: int | str | None = None
    type: str | None = None

    def signal(self) -> Signal:
        code = str(self.code)
        if code.isdigit():
            own = code.startswith("4") and code not in ("408", "429")
        else:
            own = self.type in ("invalid_request_error", "BadRequestError")
        return Signal.REJECTED if own else Signal.FAILED


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: ErrorInfo | str | None = None

    def read(self, otherwise: Signal) -> tuple[Signal, Usage | None]:
        if self.error is not None:
            return Signal.FAILED if isinstance(self.error, str) else self.error.signal(), None
        for choice in self.choices or ():
            if choice.finish_reason in CUT_SHORT:
                aborted = "abort" in [other.finish_reason for other in self.choices or ()]
                return Signal.ABORTED if aborted else Signal.FAILED, None
        usage = self.usage
        if usage is None:
            return otherwise, None
        details = usage.prompt_tokens_details
        cached = details.cached_tokens if details else None
        return otherwise, Usage(usage.prompt_tokens, cached, usage.completion_tokens)


_REPLY = msgspec.json.Decoder(_Reply)
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class OpenAiStyle(Api):
    def is_plain(self, events: bytes) -> bool:
        # Quotes in generated text are escaped, so text can only make a chunk look less plain than it is.
        unfinished = events.count(b'"finish_reason":null')
        return 0 < unfinished == events.count(b"data:") and events.find(b'_tokens"') < 0

    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        data = data_of(event)
        if not data:
            return Signal.QUIET, None
        if data == b"[DONE]":
            return Signal.END, None
        chunk = parse(_REPLY, data)
        return (Signal.OUTPUT, None) if chunk is None else chunk.read(Signal.OUTPUT)

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        reply = parse(_REPLY, body)
        signal, usage = (END, None) if reply is None else reply.read(END)
        return signal if signal in CUT else END, usage

    def error_body(self, status: int, message: str) -> bytes:
        kind = _ERROR_TYPES.get(status) or _PHRASES.get(status, "Error")
        return msgspec.json.encode(
            {"error": {"message": message, "type": kind, "param": None, "code": status}}
        )

    def error_event(self, status: int, message: str) -> bytes:
        return b"data: %s\n\ndata: [DONE]\n\n" % self.error_body(status, message)
