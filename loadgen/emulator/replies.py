"""Replies in the shapes of vLLM's four APIs."""

import time
from abc import ABC, abstractmethod
from array import array
from typing import Any, ClassVar

from msgspec.json import encode

from loadgen.emulator.body import Body, StreamOptions
from loadgen.emulator.errors import ApiError
from loadgen.emulator.generation import Generation
from loadgen.emulator.language import Word

Json = dict[str, Any]


def _data(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


def _text(generation: Generation) -> str:
    return "".join([word.text for word in generation.words[: generation.sent]])


class Reply(ABC):
    """A stream is `opening`, then `first` and `words` for each choice, then `closing` or `error_events`."""

    id_prefix: ClassVar[str] = "chatcmpl-"
    default_limit: ClassVar[int | None] = None

    def __init__(self, request_id: str, model: str, body: Body, choices: list[Generation]) -> None:
        self.id = self.id_prefix + request_id
        self.model = model
        self.body = body
        self.choices = choices
        self.created = int(time.time())

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. A prompt counts once, however many choices it has."""
        prompts = self.choices[:: self.body.n or 1]
        return (
            sum(choice.prompt_tokens for choice in prompts),
            sum(choice.cached_tokens for choice in prompts),
            sum(choice.sent for choice in self.choices),
        )

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()

    def opening(self) -> bytes:
        """Sent before the engine has done anything."""
        return b""

    def first(self, index: int) -> bytes:
        return b""

    @abstractmethod
    def word(self, index: int, word: Word | None, finish_reason: str | None) -> bytes:
        """An abort has a reason and no word."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...


class _OpenAi(Reply):
    chunk_object: ClassVar[str]

    def _usage(self) -> Json:
        prompt, cached, output = self.counts()
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _frame(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _chunk(self, choice: Json, **more: Any) -> bytes:
        options = self.body.stream_options
        if options and options.include_usage and options.continuous_usage_stats:
            more["usage"] = self._usage()
        return _data(self._frame(self.chunk_object, [choice]) | more)

    def _ids(self, words: list[Word]) -> list[int] | None:
        return [word.id for word in words] if self.body.return_token_ids else None

    def _prompt_ids(self, index: int) -> list[int] | None:
        return array("I", self.choices[index].prompt).tolist() if self.body.return_token_ids else None

    def closing(self) -> bytes:
        wanted = (self.body.stream_options or StreamOptions()).include_usage
        usage = _data(self._frame(self.chunk_object, []) | {"usage": self._usage()}) if wanted else b""
        return usage + b"data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> bytes:
        return _data(error.body()) + b"data: [DONE]\n\n"


class Chat(_OpenAi):
    chunk_object = "chat.completion.chunk"

    def first(self, index: int) -> bytes:
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(choice, prompt_token_ids=self._prompt_ids(index))

    def word(self, index: int, word: Word | None, finish_reason: str | None) -> bytes:
        return self._chunk(
            {
                "index": index,
                "delta": {"content": word.text if word else ""},
                "logprobs": None,
                "finish_reason": finish_reason,
                "token_ids": self._ids([word] if word else []),
            }
        )

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": _text(choice)},
                "logprobs": None,
                "finish_reason": choice.finish_reason,
                "stop_reason": None,
                "token_ids": self._ids(choice.words[: choice.sent]),
            }
            for index, choice in enumerate(self.choices)
        ]
        more = {"usage": self._usage(), "prompt_token_ids": self._prompt_ids(0)}
        return self._frame("chat.completion", choices) | more


class Completion(_OpenAi):
    id_prefix = "cmpl-"
    default_limit = 16
    chunk_object = "text_completion"

    def _choice(self, index: int, words: list[Word], finish_reason: str | None, *, first: bool) -> Json:
        return {
            "index": index,
            "text": "".join([word.text for word in words]),
            "logprobs": None,
            "finish_reason": finish_reason,
            "stop_reason": None,
            "prompt_token_ids": self._prompt_ids(index) if first else None,
            "token_ids": self._ids(words),
        }

    def word(self, index: int, word: Word | None, finish_reason: str | None) -> bytes:
        first = word is not None and self.choices[index].sent == 1
        return self._chunk(self._choice(index, [word] if word else [], finish_reason, first=first))

    def whole(self) -> Json:
        choices = [
            self._choice(index, choice.words[: choice.sent], choice.finish_reason, first=True)
            for index, choice in enumerate(self.choices)
        ]
        return self._frame(self.chunk_object, choices) | {"usage": self._usage()}


class Message(Reply):
    _ERRORS: ClassVar = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}
    _STOPS: ClassVar = {"length": "max_tokens", "stop": "end_turn"}

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = Message._ERRORS.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def _usage(self) -> Json:
        prompt, cached, output = self.counts()
        return {
            "input_tokens": prompt - cached,
            "output_tokens": output,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
        }

    def first(self, index: int) -> bytes:
        message: Json = self.whole() | {"content": [], "stop_reason": None}
        block = _named("content_block_start", content_block={"type": "text", "text": ""}, index=0)
        return _named("message_start", message=message) + block

    def word(self, index: int, word: Word | None, finish_reason: str | None) -> bytes:
        return (
            _named("content_block_delta", delta={"type": "text_delta", "text": word.text}, index=0)
            if word
            else b""
        )

    def closing(self) -> bytes:
        delta = {"stop_reason": self._STOPS.get(self.choices[0].finish_reason), "stop_sequence": None}
        ending = _named("message_delta", delta=delta, usage=self._usage())
        return _named("content_block_stop", index=0) + ending + _named("message_stop")

    def error_events(self, error: ApiError) -> bytes:
        return _named("error", error=self.error_body(error)["error"])

    def whole(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": _text(self.choices[0])}],
            "model": self.model,
            "stop_reason": self._STOPS.get(self.choices[0].finish_reason),
            "stop_sequence": None,
            "usage": self._usage(),
        }


class Response(Reply):
    id_prefix = "resp_"
    _events = 0

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._events += 1
        return _named(f"response.{kind}", **fields, sequence_number=self._events - 1)

    def _part_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=f"msg_{self.id[5:]}", output_index=0, content_index=0, **fields)

    def _part(self) -> Json:
        return {"type": "output_text", "text": _text(self.choices[0]), "annotations": []}

    def _item(self, status: str, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.id[5:]}",
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _response(self, status: str, **more: Any) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "model": self.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "status": status,
            "usage": None,
        } | more

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def first(self, index: int) -> bytes:
        item = self._event("output_item.added", output_index=0, item=self._item("in_progress", []))
        return item + self._part_event("content_part.added", part=self._part())

    def word(self, index: int, word: Word | None, finish_reason: str | None) -> bytes:
        return self._part_event("output_text.delta", delta=word.text, logprobs=[]) if word else b""

    def closing(self) -> bytes:
        response, part = self.whole(), self._part()
        return (
            self._part_event("output_text.done", text=part["text"], logprobs=[])
            + self._part_event("content_part.done", part=part)
            + self._event("output_item.done", output_index=0, item=response["output"][0])
            + self._event("completed", response=response)
        )

    def error_events(self, error: ApiError) -> bytes:
        problem = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message,
        }
        return self._event("failed", response=self._response("failed", error=problem))

    def whole(self) -> Json:
        prompt, cached, output = self.counts()
        cut = self.choices[0].finish_reason == "length"
        status = "incomplete" if cut else "completed"
        return self._response(
            "cancelled" if self.choices[0].finish_reason == "abort" else status,
            output=[self._item(status, [self._part()])],
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            usage={
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": prompt + output,
            },
        )


REPLIES: dict[str, type[Reply]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Message,
    "/v1/responses": Response,
}
