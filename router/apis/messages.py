"""Anthropic's Messages."""

import msgspec

from router.apis.base import Api, Count, Signal, Usage
from router.apis.fields import Fields, NoPromptFields
from router.apis.messages_prompt import MessagesFields
from router.apis.sse import data_of, named_event, parse

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ENGINE_ERRORS = ("api_error", "overloaded_error", "rate_limit_error", "internal_error")


class _Usage(msgspec.Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None

    def read(self) -> Usage:
        cached, prompt = self.cache_read_input_tokens, self.input_tokens
        if prompt is not None:  # it leaves out both what was read from the cache and what was written to it
            prompt += (cached or 0) + (self.cache_creation_input_tokens or 0)
        return Usage(prompt, cached, self.output_tokens)


class _Part(msgspec.Struct):
    """A message, a delta or an error."""

    type: str | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None


class _Event(_Part):
    message: _Part | None = None
    delta: _Part | None = None
    error: _Part | None = None


_EVENT = msgspec.json.Decoder(_Event)


class Messages(Api):
    name = "messages"
    fields: type[Fields] = MessagesFields
    salted_since = (0, 36)  # 0.26 accepts the field and ignores it

    def is_plain(self, events: bytes) -> bool:
        # Text cannot hold a line end, so each match is a real event's name.
        return 0 < events.count(b"event: content_block_delta\n") == events.count(b"\ndata:")

    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        data = data_of(event)
        read = parse(_EVENT, data)
        if read is None:
            return Signal.OUTPUT if data else Signal.QUIET, None
        usage = read.usage or (read.message and read.message.usage)
        match read.type:
            case "ping":
                return Signal.QUIET, None
            case "message_stop":
                return Signal.END, None
            case "error":
                own = read.error is not None and read.error.type not in _ENGINE_ERRORS
                return Signal.REJECTED if own else Signal.FAILED, None
            case "message_delta" if read.delta is None or read.delta.stop_reason is None:
                return Signal.ABORTED, None  # vLLM has no stop reason for an abort
        return Signal.OUTPUT, usage.read() if usage else None

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        reply = parse(_EVENT, body)
        if reply is None:
            return Signal.END, None
        if reply.type == "error" or (reply.type == "message" and reply.stop_reason is None):
            return Signal.FAILED if reply.type == "error" else Signal.ABORTED, None
        return Signal.END, reply.usage.read() if reply.usage else None

    def error_body(self, status: int, message: str) -> bytes:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message}})

    def error_event(self, status: int, message: str) -> bytes:
        return named_event("error", self.error_body(status, message))


class MessagesUtility(Messages):
    """Counting and rendering, which the API server answers alone."""

    fields = NoPromptFields
    uses_cache = False
    salt_fields = ()

    def __init__(self, name: str) -> None:
        self.name = name
