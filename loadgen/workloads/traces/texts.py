"""Traces of real text: OpenAI request bodies, ShareGPT and mini-swe-agent. A live run sends the text."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import Encode, Pieces, from_text, joined
from loadgen.workloads.traces.base import PositiveTokens, Recording, Settings, Time, Trace
from loadgen.workloads.traces.rows import Row

DEFAULT_OUTPUT_TOKENS = 256
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user", "observation", "tool"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
}


class _Body(msgspec.Struct):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)] | None = None
    prompt: str | list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]] | None = None
    tools: list[Any] | None = None
    max_tokens: PositiveTokens | None = None
    max_completion_tokens: PositiveTokens | None = None


class _Line(_Body):
    timestamp: Time | None = None
    body: _Body | None = None
    """As in a file for the Batch API."""


class _Turn(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn]


class _Step(msgspec.Struct):
    timestamp: Time
    input: Annotated[str, msgspec.Meta(min_length=1)]
    output: str
    session_id: str | int | None = None


def read_bodies(first: Row, rows: Iterator[Row], settings: Settings) -> Trace:
    timed = first.decode(_Line).timestamp is not None
    return Trace((Recording([_body(row, timed, settings.encode)]) for row in rows), timed)


def read_sharegpt(first: Row, rows: Iterator[Row], settings: Settings) -> Trace:
    return Trace((Recording(list(_turns(row, settings.encode))) for row in rows), timed=False)


def read_swe_agent(first: Row, rows: Iterator[Row], settings: Settings) -> Trace:
    return Trace((Recording([_step(row.decode(_Step), settings.encode)]) for row in rows), timed=True)


def _message(message: dict[str, Any], encode: Encode | None) -> Pieces:
    """Stands in for the chat template, which we do not have."""
    parts = (message[key] for key in ("role", *sorted(message.keys() - {"role"})) if message.get(key))
    return from_text("\n".join(map(_text, parts)), encode)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text, value))
    if isinstance(value, dict) and value.get("type") == "text":
        return str(value.get("text"))
    if isinstance(value, dict) and value.get("type") in ("image_url", "input_audio", "video_url", "file"):
        # Media takes far fewer tokens than its encoding has bytes.
        return f"<{from_text(str(value), None).ids.sum()}>"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _length(text: str, encode: Encode | None) -> int:
    return max(1, int(from_text(text, encode).tokens.sum()))


def _body(row: Row, timed: bool, encode: Encode | None) -> Request:
    line, sent = row.decode(_Line), row.decode(dict[str, Any])
    if timed != (line.timestamp is not None):
        raise row.error(
            f"timestamp: the first row has {'one' if timed else 'none'}; give it in all or in none"
        )
    body, sent = (line.body, sent["body"]) if line.body else (line, sent)
    sent.pop("timestamp", None)
    if body.messages:
        if not all(isinstance(message.get("role"), str) for message in body.messages):
            raise row.error("messages: each needs a role")
        tools = [{"role": "tools", "content": body.tools}] if body.tools else []
        pieces = joined(*(_message(message, encode) for message in (*tools, *body.messages)))
    elif not body.prompt:
        raise row.error("messages or prompt is required")
    elif isinstance(body.prompt, str):
        pieces = from_text(body.prompt, encode)
    else:
        ids = np.array(body.prompt, np.uint32).tolist()
        pieces = from_text("", lambda _: ids)
    output = body.max_completion_tokens or body.max_tokens or DEFAULT_OUTPUT_TOKENS
    return Request(*pieces, output, (line.timestamp or 0) / 1000, body=sent)


def _chat(messages: list[dict[str, str]]) -> dict[str, Any]:
    """The reply is to be as long as the recorded one."""
    return {"messages": list(messages), "ignore_eos": True}


def _turns(row: Row, encode: Encode | None) -> Iterator[Request]:
    """One request for each reply to the user, with the recorded replies as its history."""
    messages: list[dict[str, str]] = []
    pieces: list[Pieces] = []
    for index, turn in enumerate(row.decode(_Conversation).conversations):
        role = _ROLES.get(turn.speaker.strip().lower())
        if role is None:
            raise row.error(f"conversations[{index}].from: {turn.speaker!r} is not human, gpt or system")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            yield Request(*joined(*pieces), _length(turn.value, encode), body=_chat(messages))
        messages.append({"role": role, "content": turn.value})
        pieces.append(_message(messages[-1], encode))


def _step(step: _Step, encode: Encode | None) -> Request:
    message = {"role": "user", "content": step.input}
    request = Request(*_message(message, encode), _length(step.output, encode), step.timestamp / 1e6)
    session = None if step.session_id is None else str(step.session_id)
    return replace(request, session=session, body=_chat([message]))
