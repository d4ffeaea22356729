"""Prompts before they are tokens, and chat messages and tools as vLLM hands them to a template."""

import json
from typing import Any, NamedTuple

import msgspec

from router.prompts import media
from router.prompts.call import InexactError

type Json = dict[str, Any]

BILLING_LINE = "x-anthropic-billing-header"  # Claude Code changes it on every request, so vLLM drops it

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
_MODALITIES = {
    "image_url": "image",
    "input_image": "image",
    "image_embeds": "image",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio_embeds": "audio",
    "video_url": "video",
    "video_embeds": "video",
    "prompt_embeds": "embeds",
}
# Any other key of a part reaches the template.
_PART_KEYS = {"type", "uuid", "name", "data", "file", "closed", "image_pil", *_TEXT_KEYS.values()}
_PART_KEYS |= _MODALITIES.keys() - {"input_image", "prompt_embeds"}


class Conversation(msgspec.Struct, gc=False):
    messages: list[Any]
    """As `Style.message` made them."""
    tools: list[Any] | None = None
    arguments: Json = {}
    """The request's own variables for the template."""
    effort: str | None = None
    continues: bool = False
    """The reply continues the last message."""
    add_special_tokens: bool = False


class Texts(NamedTuple):
    prompts: list[str | bytes]
    """Each is text, or token ids already packed."""
    add_special_tokens: bool = True


class Style(msgspec.Struct, frozen=True, cache_hash=True):
    """What a template expects of messages. With `text` there is no template, and they become bytes."""

    parts: bool = False
    """Content is a list of parts, not a string."""
    system_first: bool = False
    """The template refuses a system message in mid-conversation."""
    least_effort: str = "none"
    """The reasoning effort that stands for "do not think"."""
    text: bool = False

    def message(self, message: Json) -> Any:
        shaped = _shape(message, self.parts)
        return _message_text(shaped) if self.text else shaped

    def tool(self, function: Json, deferred: bool | None = None) -> Any:
        shaped = {
            "name": function["name"],
            **{key: function.get(key) for key in ("description", "parameters")},
        }
        if function.get("strict") is not None:
            shaped["strict"] = function["strict"]
        if (own := function.get("defer_loading")) is not None or deferred is not None:
            shaped["defer_loading"] = deferred if own is None else own
        if self.text:
            return json_text(shaped)
        tool: Json = {"type": "function", "function": shaped}
        return tool if deferred is None else {**tool, "defer_loading": deferred}


TEXT = Style(text=True)


def json_text(value: Any) -> bytes:
    """The same for the same value, however it was spelled."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
    return text.encode(errors="replace")


def _message_text(message: Json) -> bytes:
    # Nothing closes a message, so one that grows still extends its earlier text. Reasoning is left out:
    # many clients and templates drop it from later turns.
    text = media.pack_text(f"\n<{message['role']}>\n{message['content']}")
    for call in message.get("tool_calls", ()):
        text += b"\n" + json_text(call["function"])
    return text


def _shape(message: Json, parts: bool) -> Json:
    role, content = message["role"], message.get("content")
    if len(message) == 2 and type(content) is str and role in ("user", "assistant"):
        return {"role": role, "content": [{"type": "text", "text": content}] if parts else content}
    if not isinstance(role, str):
        raise TypeError("a role is a string")
    if role == "assistant" and not content and message.get("refusal"):
        content = message["refusal"]
    shaped: Json = {"role": role, "content": _content(role, content, parts)}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = [_tool_call(call) for call in calls]
        if (reasoning := message.get("reasoning")) is None:
            reasoning = message.get("reasoning_content")
        if reasoning is not None:
            shaped = {"thinking": reasoning, **shaped, "reasoning": reasoning, "reasoning_content": reasoning}
    elif role == "tool" and message.get("tool_call_id") is not None:
        shaped["tool_call_id"] = message["tool_call_id"]
    for key in ("name", "task"):
        if isinstance(message.get(key), str):
            shaped[key] = message[key]
    if role == "developer" and message.get("tools") is not None:
        shaped["tools"] = message["tools"]
    return shaped


def _tool_call(call: Json) -> Json:
    function = call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    # vLLM's validation puts the keys that it knows first, in this order.
    function = {"arguments": None, "name": function["name"], **function}
    function["arguments"] = arguments if isinstance(arguments, dict) else {}
    return {
        **{key: call[key] for key in ("id", "function", "type") if key in call},
        **call,
        "function": function,
    }


def _content(role: str, content: Any, as_parts: bool) -> str | list[Json]:
    if isinstance(content, dict):
        raise TypeError("content is a string or a list")
    parts: list[Json] = []
    for given in [content] if isinstance(content, str) else content or ():
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        if (
            role == "system"
            and part.get("type") == "text"
            and (part.get("text") or "").startswith(BILLING_LINE)
        ):
            part = {**part, "text": part["text"].partition("\n")[2] or None}
        parts += _part(part)
    if as_parts and (role != "tool" or any(part["type"] != "text" for part in parts)):
        return parts
    texts = [
        part.get("text", part.get("name")) for part in parts if part["type"] in ("text", "tool_reference")
    ]
    if as_parts:
        return "\n".join(texts)  # type: ignore[arg-type]
    # In a string, vLLM puts the placeholders of media ahead of the text.
    return "\n".join(sorted(filter(None, texts), key=lambda text: not text.startswith(media.MARK)))


def _part(part: Json) -> list[Json]:
    kind = part.get("type") or next(key for key in _MODALITIES if key in part)
    extras = {key: value for key, value in part.items() if key not in _PART_KEYS}
    if kind in _TEXT_KEYS:
        text = part.get(_TEXT_KEYS[kind])
        return [] if text is None else [{"type": "text", "text": text, **extras}]
    if kind == "tool_reference":
        return [{"type": kind, "name": part["name"]}]
    if kind not in _MODALITIES:
        raise InexactError("unsupported")
    modality = _MODALITIES[kind]
    content = part.get(kind) or part.get("image_url") or part.get("data")
    if isinstance(content, dict):
        content = content.get("url") or content.get("data") or content
    marked = {"type": "text", "text": media.marker(modality, content or part.get("uuid"))}
    return [marked] if modality == "embeds" else [marked, {"type": modality, **extras}]
