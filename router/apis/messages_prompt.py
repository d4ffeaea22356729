"""A Messages request as the chat that vLLM makes of it."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from router.apis.fields import NULL, ChatFields
from router.prompts.call import InexactError
from router.prompts.conversation import BILLING_LINE, Conversation, Json, Style
from router.prompts.items import Items


class _Setting(msgspec.Struct, gc=False):
    type: str | None = None
    effort: str | None = None


class _System(NamedTuple):
    """System text, which may have to join the rest at the front, and its changes to the tools."""

    text: str
    message: Json
    changes: list[Json]


class MessagesFields(ChatFields, gc=False):
    system: Raw = NULL
    messages: list[Raw] | None = None
    thinking: _Setting | None = None
    output_config: _Setting | None = None

    def token_limit(self) -> None:
        return None

    async def read_prompt(self, items: Items) -> Conversation:
        if self.messages is None:
            raise InexactError("unreadable")
        style = items.style
        tools = None if self.tools == NULL else await items.each([self.tools], _tools)
        leading = await items.each([self.system], _system)
        turns = await items.each(self.messages, _turn, turns=True)
        if style.text:
            return Conversation(leading + turns, tools)

        inline = [turn for turn in turns if type(turn) is _System]
        if changes := [change for system in inline for change in system.changes]:
            tools = _changed(tools or [], changes, style)
        if inline and style.system_first:
            leading = _system("".join(system.text for system in leading + inline), style)
            turns = [turn for turn in turns if type(turn) is not _System]
        elif inline:
            turns = [
                t.message if type(t) is _System else t for t in turns if type(t) is not _System or t.text
            ]
        effort = self.output_config.effort if self.output_config else None
        if self.thinking and self.thinking.type in ("disabled", "between_tools"):
            effort = style.least_effort
        arguments = await self.template_arguments(items) | {"add_generation_prompt": True}
        return Conversation([system.message for system in leading] + turns, tools, arguments, effort)


def _system(content: str | list[Json] | None, style: Style) -> list[Any]:
    blocks = content if isinstance(content, list) else []
    texts = [block["text"] for block in blocks if block["type"] == "text" and block.get("text")]
    text = (
        content if isinstance(content, str) else "".join(t for t in texts if not t.startswith(BILLING_LINE))
    )
    changes = [block for block in blocks if block["type"] in ("tool_addition", "tool_removal")]
    message = style.message({"role": "system", "content": text})
    if style.text:
        return [message] if text else []
    return [_System(text, message, changes)] if text or changes else []


def _turn(turn: Json, style: Style) -> list[Any]:
    role, content = turn["role"], turn["content"]
    if role == "system":
        return (
            [] if isinstance(content, str) and content.startswith(BILLING_LINE) else _system(content, style)
        )
    if isinstance(content, str):
        return [style.message({"role": role, "content": content})]
    results: list[Json] = []
    parts: list[Json] = []
    message: Json = {"role": role}
    for block in content:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image" if block.get("source"):
                parts.append(_image(block["source"]))
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                function = {"name": block.get("name") or "", "arguments": block.get("input")}
                call = {"id": block.get("id") or "", "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                results += _tool_result(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts or role != "user":
        results.append({**message, "content": parts})
    return [style.message(result) for result in results]


def _image(source: Json) -> Json:
    if source.get("type") == "url":
        return {"type": "image_url", "image_url": source.get("url", "")}
    media_type = source.get("media_type", "image/jpeg")
    return {"type": "image_url", "image_url": f"data:{media_type};base64,{source.get('data', '')}"}


def _tool_result(block: Json) -> list[Json]:
    content = block.get("content") or ""
    images = []
    if isinstance(content, list):
        text = "\n".join(part.get("text", "") for part in content if part.get("type") == "text")
        images = [_image(part.get("source", {})) for part in content if part.get("type") == "image"]
        references = [part for part in content if part.get("type") == "tool_reference"]
        names = filter(None, (part.get("tool_name") or part.get("name") for part in references))
        parts: list[Any] = [{"type": "tool_reference", "name": name} for name in names]
        content = [*parts, text] if parts and text else parts or text
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": content}
    return [result, {"role": "user", "content": images}] if images else [result]


def _tools(tools: list[Json], style: Style) -> list[Any]:
    schemas = [{**tool["input_schema"], "type": tool["input_schema"].get("type", "object")} for tool in tools]
    return [style.tool({**tool, "parameters": schema}) for tool, schema in zip(tools, schemas, strict=True)]


def _changed(tools: list[Json], changes: list[Json], style: Style) -> list[Json]:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    removed = set()
    for change in changes:
        definition = change["tool"].get("definition")
        name = (definition or change["tool"])["name"]
        if change["type"] == "tool_removal":
            removed.add(name)
            continue
        removed.discard(name)
        if definition:
            by_name[name] = _tools([definition], style)[0]
        else:
            by_name[name] = style.tool({**by_name[name]["function"], "defer_loading": None})
    return [tool for name, tool in by_name.items() if name not in removed]
