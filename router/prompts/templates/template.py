"""One chat template, and what vLLM does to a conversation on the way into it."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from operator import itemgetter
from typing import Any, Literal

from router.prompts.cache import Cache, Value
from router.prompts.conversation import Conversation, Json, Style
from router.prompts.pace import TooHeavyError
from router.prompts.templates.compiler import compile_template
from router.prompts.templates.sandbox import Sandbox
from router.prompts.templates.survey import is_tame, loops_over_content
from router.prompts.tokens.incremental import Piece

type ContentFormat = Literal["auto", "string", "openai"]

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_END_TAG = "CONTINUE_FINAL_MESSAGE_TAG "
_role = itemgetter("role")


class Template:
    def __init__(self, source: str, style: Style, defaults: Json, memo: Cache[Value]) -> None:
        """`defaults` are the special tokens and the server's own template arguments."""
        self.style = style
        self._defaults = {"documents": None, "add_generation_prompt": False, **defaults}
        self._knows_developer = '"developer"' in source or "'developer'" in source
        self._render = (
            compile_template(source, memo) if is_tame(Sandbox().parse(source)) else _untamed(source)
        )

    def render(self, conversation: Conversation, on_loop: bool) -> list[Piece]:
        messages = conversation.messages
        if not messages:
            raise ValueError("there are no messages")
        if not self._knows_developer and "developer" in map(_role, messages):
            messages = _developer_as_system(messages)
        variables = {**self._defaults, "tools": conversation.tools, **conversation.arguments}
        if conversation.effort is not None:
            variables["reasoning_effort"] = conversation.effort
            if "enable_thinking" not in conversation.arguments:
                variables["enable_thinking"] = conversation.effort != "none"
        if not conversation.continues:
            variables["messages"] = messages
            return self._render(variables, on_loop)
        variables["messages"] = [*messages[:-1], _tagged(messages[-1])]
        text = joined(self._render(variables, on_loop))
        end = text.rindex(_END_TAG.strip())
        # A template that trims the tag's space would have trimmed the message too.
        return [text[:end] if text.startswith(_END_TAG, end) else text[:end].rstrip()]


def joined(pieces: list[Piece]) -> str:
    return "".join(["".join(piece) if isinstance(piece, tuple) else piece for piece in pieces])


def find_style(source: str, content_format: ContentFormat, defaults: Json) -> Style:
    """Asks the template what vLLM asks it at start-up. It runs with no limits, so not in the router."""
    sandbox = Sandbox()
    parts = (
        loops_over_content(sandbox.parse(source)) if content_format == "auto" else content_format == "openai"
    )
    plain = sandbox.from_string(source)
    system_first = True
    with suppress(Exception):
        messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        # vLLM's probe has no extras, so a template that needs one counts as refusing.
        extras = dict.fromkeys(("raise_exception", "strftime_now"), sandbox.undefined())
        plain.render(messages=messages, add_generation_prompt=False, **extras)
        system_first = "endgeneration" in source

    style = Style(parts)
    template = Template(source, style, defaults, Cache(0))
    greeting = [style.message({"role": "user", "content": "Hi"})]

    def rendered(effort: str) -> str | None:
        try:
            return joined(
                template.render(Conversation(greeting, None, {"add_generation_prompt": True}, effort), False)
            )
        except Exception:
            return None

    unthinking = rendered("none")
    return Style(parts, system_first, "low" if unthinking in (None, *map(rendered, _EFFORTS)) else "none")


def _untamed(source: str) -> Callable[[Json, bool], list[Piece]]:
    def render(variables: Json, on_loop: bool) -> list[Piece]:
        if on_loop:
            raise TooHeavyError
        if not compiled:  # Jinja works out constants as it compiles, so even that waits for the helper
            compiled.append(Sandbox().from_string(source))
        return list(compiled[0].generate(deepcopy(variables)))

    compiled: list[Any] = []
    return render


def _developer_as_system(messages: list[Json]) -> list[Json]:
    leaders = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(leaders) == 1 and leaders[0] is messages[0]:
        return [
            {key: value for key, value in leaders[0].items() if key != "tools"} | {"role": "system"},
            *others,
        ]
    contents = [message["content"] for message in leaders]
    texts = [
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)
        for content in contents
    ]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _tagged(message: Json) -> Json:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + _END_TAG}
    last = max(index for index, part in enumerate(content) if "text" in part)
    tagged = {**content[last], "text": content[last]["text"] + _END_TAG}
    return {**message, "content": [*content[:last], tagged, *content[last + 1 :]]}
