"""OpenAI's chat completions."""

from typing import Any

from msgspec import Raw

from router.apis.fields import NULL, ChatFields
from router.apis.openai import OpenAiStyle
from router.prompts.call import InexactError
from router.prompts.conversation import Conversation, Json, Style, json_text
from router.prompts.items import Items


class _Fields(ChatFields, gc=False):
    messages: list[Raw] | None = None
    max_completion_tokens: int | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    documents: Raw = NULL
    chat_template: str | None = None

    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    async def read_prompt(self, items: Items) -> Conversation:
        if self.messages is None:
            raise InexactError("unreadable")
        if self.chat_template and not items.style.text:
            raise InexactError("unsupported")  # we run no client's template
        tools = await items.each([self.tools], _tools) if self.has_tools() else None
        documents = None if self.documents is NULL else await items.each([self.documents], _documents)
        messages = await items.each(self.messages, _message, turns=True)
        if items.style.text:
            return Conversation(messages, (tools or []) + (documents or []))
        arguments = {} if self.chat_template_kwargs is NULL else await self.template_arguments(items)
        arguments["add_generation_prompt"] = self.add_generation_prompt
        if documents:
            arguments["documents"] = documents
        continues = self.continue_final_message
        return Conversation(
            messages, tools or None, arguments, self.reasoning_effort, continues, self.add_special_tokens
        )


def _message(message: Json, style: Style) -> list[Any]:
    return [style.message(message)]


def _tools(tools: list[Json], style: Style) -> list[Any]:
    return [style.tool(tool["function"], tool.get("defer_loading")) for tool in tools]


def _documents(documents: list[Json] | None, style: Style) -> list[Any]:
    return [json_text(document) if style.text else document for document in documents or ()]


class Chat(OpenAiStyle):
    name = "chat"
    fields = _Fields
