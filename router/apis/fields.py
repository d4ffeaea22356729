"""The top-level fields that all APIs share. Large values stay undecoded, as `Raw`."""

from typing import Any, ClassVar, Self

import msgspec
from msgspec import UNSET, Raw, UnsetType

from router.prompts.bodies.unsafe import ExtraArgs, TransferParams
from router.prompts.call import InexactError
from router.prompts.conversation import Conversation, Json, Texts
from router.prompts.items import Items

NULL = Raw(b"null")


class SamplingParams(msgspec.Struct, gc=False):
    extra_args: ExtraArgs | None = None
    n: int | None = None
    max_tokens: int | None = None
    max_new_tokens: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprob_token_ids: Raw = NULL
    skip_reading_prefix_cache: bool | None = None


class Fields(msgspec.Struct, gc=False):
    has_tokens: ClassVar[bool] = False
    """Whether we can tell the engine's own tokens. If not, the prompt is matched as text."""
    is_chat: ClassVar[bool] = False
    turns: ClassVar[str | None] = None
    """The field that lists a chat's messages."""

    model: str | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    n: int | None = None
    priority: int | None = None
    cache_salt: str | UnsetType | None = UNSET
    session_id: str | None = None
    prompt_cache_key: str | None = None
    previous_response_id: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    # Decoding fails if one of these holds an unsafe option.
    vllm_xargs: ExtraArgs | None = None
    kv_transfer_params: TransferParams | None = None
    sampling_params: SamplingParams | None = None

    @classmethod
    def of_form(cls, values: dict[str, bytes]) -> Self:
        model = values.get("model", b"")[:1024].decode(errors="replace")
        return cls(model=model or None, stream=values.get("stream", b"").lower() in (b"true", b"1"))

    def output_limit(self) -> int | None:
        return self.max_tokens

    def sequences(self) -> int:
        """For each prompt."""
        return self.n or 1

    def token_limit(self) -> int | None:
        """How many of the prompt's tokens are kept; -1 for as many as fit."""
        return self.truncate_prompt_tokens

    def may_slice(self) -> bool:
        """vLLM computes all of a prompt whose log probabilities are asked for."""
        return self.prompt_logprobs is None and not self.echo

    def has_tools(self) -> bool:
        return False

    async def read_prompt(self, items: Items) -> Conversation | Texts | None:
        return None


class NoPromptFields(Fields, gc=False):
    def output_limit(self) -> int:
        return 1


class ChatFields(Fields, gc=False):
    """Of the APIs whose prompts go through the chat template."""

    has_tokens = True
    is_chat = True
    turns = "messages"

    tools: Raw = NULL
    chat_template_kwargs: Raw = NULL

    def has_tools(self) -> bool:
        return self.tools is not NULL and len(self.tools) > len(NULL)

    async def template_arguments(self, items: Items, keep_unset: bool = False) -> Json:
        if self.chat_template_kwargs is NULL or items.style.text:
            return {}
        given = await items.each([self.chat_template_kwargs], _pairs)
        arguments = {key: value for key, value in given if keep_unset or value not in (None, "auto")}
        if "chat_template" in arguments:
            raise InexactError("unsupported")
        return arguments


def _pairs(arguments: Json | None, _: Any) -> list[Any]:
    return list((arguments or {}).items())
