"""A Responses request as the chat that vLLM makes of it."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from router.apis.fields import NULL, ChatFields
from router.prompts.call import InexactError
from router.prompts.conversation import Conversation, Json, Style
from router.prompts.items import Items

_ASSISTANT_KEYS = ("thinking", "role", "content", "tool_calls", "reasoning", "reasoning_content")
# The model sees a custom tool as a function with this one parameter.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Reasoning(msgspec.Struct, gc=False):
    effort: str | None = None


class _Item(NamedTuple):
    message: Json
    fills: str | None
    """The one field of an assistant's message that this item holds. Neighbours share a message."""
    unfinished: bool


class ResponsesFields(ChatFields, gc=False):
    turns = "input"

    input: str | list[Raw] | None = None
    instructions: Raw = NULL
    max_output_tokens: int | None = None
    reasoning: _Reasoning | None = None
    truncation: str | None = "disabled"

    def output_limit(self) -> int | None:
        return self.max_output_tokens

    def token_limit(self) -> int | None:
        return None if self.truncation == "disabled" else -1

    async def read_prompt(self, items: Items) -> Conversation:
        if self.input is None:
            raise InexactError("unreadable")
        style = items.style
        if self.previous_response_id and not style.text:
            raise InexactError("unsupported")  # only the replica has the earlier turns
        tools = await items.each([self.tools], _tools) if self.has_tools() else None
        leading = await items.each([self.instructions], _instructions)
        if isinstance(self.input, str):
            turns = _item({"role": "user", "content": self.input}, style)
        else:
            turns = await items.each(self.input, _item, turns=True)
        if style.text:
            return Conversation(leading + turns, tools)
        continues = bool(turns) and turns[-1].unfinished
        arguments = await self.template_arguments(items, keep_unset=True)
        arguments["add_generation_prompt"] = not continues
        effort = self.reasoning.effort if self.reasoning else None
        # Unlike chat, this API has the tokenizer add its special tokens to the template's.
        return Conversation(
            leading + _merged(turns, items), tools, arguments, effort, continues, add_special_tokens=True
        )


def _instructions(text: str | None, style: Style) -> list[Any]:
    return [style.message({"role": "system", "content": text})] if text else []


def _item(item: Json, style: Style) -> list[Any]:
    kind = item.get("type", "message")
    fills = None
    value: Any = None
    if kind in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if kind == "function_call" else {"input": item.get("input") or ""}
        function = {"name": _flat_name(item.get("namespace"), item["name"]), "arguments": arguments}
        fills, value = "tool_calls", [{"id": item["call_id"], "function": function, "type": "function"}]
    elif kind in ("function_call_output", "custom_tool_call_output"):
        item = {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    elif kind == "reasoning":
        fills, value = "reasoning", _first_text(item.get("content") or item.get("summary"))
    elif kind != "message":
        raise InexactError("unsupported")
    elif item["role"] == "assistant":
        fills, value = "content", _first_text(item.get("content"))
    if style.text and fills == "reasoning":
        return []
    message = style.message(item if fills is None else {"role": "assistant", fills: value})
    if fills == "tool_calls" and not style.text:  # unlike chat's, these are not reordered by validation
        call = message["tool_calls"][0]
        call["function"] = {"name": None, **call["function"]}
    unfinished = kind in ("message", "reasoning") and item.get("status") in ("in_progress", "incomplete")
    return [message if style.text else _Item(message, fills, unfinished)]


def _first_text(content: Any) -> Any:
    return content[0].get("text", "") if content and isinstance(content, list) else content or ""


def _merged(turns: list[_Item], items: Items) -> list[Json]:
    groups: list[list[_Item]] = []
    filled: set[str] = set()
    for turn in turns:
        if turn.fills and filled and (turn.fills == "tool_calls" or turn.fills not in filled):
            groups[-1].append(turn)
            filled.add(turn.fills)
        else:
            groups.append([turn])
            filled = {turn.fills} if turn.fills else set()
    return [group[0].message if len(group) == 1 else items.derive(_one_message, *group) for group in groups]


def _one_message(*group: _Item) -> Json:
    merged = {key: value for turn in group for key, value in turn.message.items()}
    merged["content"] = next((turn for turn in group if turn.fills == "content"), group[0]).message["content"]
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for turn in group for call in turn.message.get("tool_calls", ())]
    return {key: merged[key] for key in _ASSISTANT_KEYS if key in merged}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tools(tools: list[Json], style: Style, namespace: str | None = None) -> list[Any]:
    shaped = []
    for tool in tools:
        match tool["type"]:
            case "namespace":
                shaped += _tools(tool["tools"], style, tool["name"])
            case "function" | "custom":
                function = tool if tool["type"] == "function" else _custom_function(tool)
                shaped.append(style.tool({**function, "name": _flat_name(namespace, tool["name"])}))
            case "tool_search" if tool.get("execution") == "client" and not style.text:
                raise InexactError("unsupported")
    return shaped


def _custom_function(tool: Json) -> Json:
    description, form = tool.get("description"), tool.get("format") or {}
    if form.get("type") == "grammar":
        grammar = f"The `input` argument must match this {form['syntax']} grammar:\n{form['definition']}"
        description = f"{description}\n\n{grammar}" if description else grammar
    return {
        "description": description,
        "parameters": _CUSTOM_PARAMETERS,
        "defer_loading": tool.get("defer_loading"),
    }
