"""The APIs whose tokens we do not work out. Their input is matched as text, and sizes their load."""

from typing import Any, Self

from msgspec import Raw

from router.apis.base import Signal, Usage
from router.apis.fields import NULL, Fields, NoPromptFields
from router.apis.openai import OpenAiStyle
from router.prompts import media
from router.prompts.conversation import Conversation, Style, json_text
from router.prompts.items import Items

# What many requests share comes first.
_INPUTS: tuple[str, ...] = (
    "tools",
    "query",
    "queries",
    "text_1",
    "data_1",
    "state",
    "messages",
    "prompt",
    "input",
    "inputs",
)
_INPUTS += ("texts", "documents", "items", "text_2", "data_2")


class _Fields(Fields, gc=False):
    tools: Raw = NULL
    query: Raw = NULL
    queries: Raw = NULL
    text_1: Raw = NULL
    data_1: Raw = NULL
    state: Raw = NULL
    messages: Raw = NULL
    prompt: Raw = NULL
    input: Raw = NULL
    inputs: Raw = NULL
    texts: Raw = NULL
    documents: Raw = NULL
    items: Raw = NULL
    text_2: Raw = NULL
    data_2: Raw = NULL

    async def read_prompt(self, items: Items) -> Conversation:
        given = [raw for name in _INPUTS if (raw := getattr(self, name)) is not NULL]
        return Conversation(await items.each(given, _text))


class _PoolingFields(_Fields, gc=False):
    def output_limit(self) -> int:
        return 1


def _text(value: Any, style: Style) -> list[bytes]:
    if not isinstance(value, list):
        return [json_text(value)]
    if value and isinstance(value[0], int):
        return [b"%04x" % (token & 0xFFFF) for token in value]  # four bytes pass for one token
    return [text for one in value for text in _one_text(one, style)]


def _one_text(value: Any, style: Style) -> list[bytes]:
    return [style.message(value)] if isinstance(value, dict) and "role" in value else _text(value, style)


class _UploadFields(Fields, gc=False):
    audio: bytes = b""

    @classmethod
    def of_form(cls, values: dict[str, bytes]) -> Self:
        fields = super().of_form(values)
        fields.audio = media.escape(media.marker("audio", values.get("file", b"")))
        return fields

    async def read_prompt(self, items: Items) -> Conversation:
        return Conversation([self.audio])


class Opaque(OpenAiStyle):
    fields: type[Fields] = _Fields

    def __init__(self, name: str, *, salted: bool = True, salted_since: tuple[int, int] = (0, 0)) -> None:
        self.name = name
        self.salted_since = salted_since
        if not salted:
            self.salt_fields = ()


class Pooling(Opaque):
    """One pass over the input, and no generated tokens."""

    fields: type[Fields] = _PoolingFields

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        return Signal.END, None  # it cannot be cut short, and is often megabytes of numbers


class Upload(Opaque):
    fields = _UploadFields
    upload = True


class Utility(Pooling):
    """Answered by the API server alone."""

    fields = NoPromptFields
    uses_cache = False

    def __init__(self, name: str) -> None:
        super().__init__(name, salted=False)
