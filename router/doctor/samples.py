"""The prompts whose token ids are compared. Each adds one thing that can differ to those before it."""

from typing import Any, NamedTuple

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Sample(NamedTuple):
    name: str
    path: str
    bodies: tuple[dict[str, Any], ...]
    """The first that the engine accepts is used."""


_TEXT = "It's 21.5\u00b0C in Z\u00fcrich, \u4e16\u754c!\n\n\tdef f(x):  return x_1 >= 1234567 \U0001f642"
_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Hello."}, {"type": "text", "text": "Ready?"}]},
    {"role": "assistant", "content": "Yes.", "reasoning": "They ask.", "reasoning_content": "They ask."},
    {"role": "user", "content": "Go on."},
]
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
_CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": _PARAMETERS}}
    ],
    "messages": [
        {"role": "user", "content": "Is it cold?"},
        {"role": "assistant", "tool_calls": [{"id": "call12345", "type": "function", "function": _CALL}]},
        {"role": "tool", "tool_call_id": "call12345", "content": "-3"},
    ],
}

TEXT = Sample("plain text", COMPLETIONS, ({"prompt": _TEXT},))
SAMPLES = (
    TEXT,
    Sample("a first message", CHAT, ({"messages": [{"role": "user", "content": "Hello."}]},)),
    # Some templates have no system role.
    Sample(
        "a longer chat",
        CHAT,
        ({"messages": [{"role": "system", "content": "Be brief."}, *_TURNS]}, {"messages": _TURNS}),
    ),
    # With no tool parser, vLLM refuses the default choice, and still renders the tools under `none`.
    Sample("a chat with tools", CHAT, (_TOOLS, _TOOLS | {"tool_choice": "none"})),
)
