"""OpenAI's Responses."""

import msgspec

from router.apis.base import Count, Signal, Usage
from router.apis.openai import CachedTokens, ErrorInfo, OpenAiStyle
from router.apis.responses_prompt import ResponsesFields
from router.apis.sse import data_of, named_event, parse

_BEFORE_ANY_WORK = ("response.created", "response.in_progress", "response.queued")
_FINAL = ("response.completed", "response.incomplete", "response.failed")


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: CachedTokens | None = None


class _Response(msgspec.Struct):
    status: str | None = None
    usage: _Usage | None = None

    def read(self) -> tuple[Signal, Usage | None]:
        usage = self.usage
        # vLLM marks an abort as "cancelled" only for gpt-oss. For other models it says "completed", and we
        # can tell only if no token came: a reply that ended by itself has at least the token that ended it.
        empty = self.status == "completed" and usage is not None and usage.output_tokens == 0
        if empty or self.status in ("cancelled", "failed"):
            return Signal.FAILED if self.status == "failed" else Signal.ABORTED, None
        if usage is None:
            return Signal.END, None
        details = usage.input_tokens_details
        return Signal.END, Usage(
            usage.input_tokens, details.cached_tokens if details else None, usage.output_tokens
        )


class _Event(ErrorInfo):
    response: _Response | None = None
    error: ErrorInfo | None = None


_EVENT = msgspec.json.Decoder(_Event)
_RESPONSE = msgspec.json.Decoder(_Response)


class Responses(OpenAiStyle):
    name = "responses"
    fields = ResponsesFields

    def is_plain(self, events: bytes) -> bool:
        # Text cannot hold a line end, so each match is the end of a real event's name.
        return 0 < events.count(b".delta\ndata:") == events.count(b"data:")

    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        data = data_of(event)
        read = parse(_EVENT, data)
        if read is None:
            return Signal.END if data == b"[DONE]" else Signal.OUTPUT if data else Signal.QUIET, None
        if read.error is not None or read.type == "error":
            return (read.error or read).signal(), None
        if read.type in _FINAL:
            return (
                (Signal.FAILED, None)
                if read.type == "response.failed"
                else (read.response or _Response()).read()
            )
        return Signal.QUIET if read.type in _BEFORE_ANY_WORK else Signal.OUTPUT, None

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        return (parse(_RESPONSE, body) or _Response()).read()

    def error_event(self, status: int, message: str) -> bytes:
        # The flat fields are the documented event. The official client raises only on a nested `error`.
        flat = {"type": "error", "code": str(status), "message": message, "param": None, "sequence_number": 0}
        return named_event(
            "error", msgspec.json.encode(flat | msgspec.json.decode(self.error_body(status, message)))
        )
