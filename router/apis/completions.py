"""OpenAI's completions, and the two APIs that take token ids: vLLM's and SGLang's `generate`."""

import msgspec
from msgspec import Raw

from router.apis.base import CUT, Count, Signal, Usage
from router.apis.fields import NULL, Fields, SamplingParams
from router.apis.openai import OpenAiStyle
from router.apis.sse import data_of, parse
from router.prompts.call import InexactError
from router.prompts.conversation import Texts
from router.prompts.items import Items


class _Fields(Fields, gc=False):
    has_tokens = True

    prompt: Raw = NULL
    max_tokens: int | None = 16
    add_special_tokens: bool = True

    async def read_prompt(self, items: Items) -> Texts:
        if self.prompt == NULL:
            raise InexactError("unreadable")
        return Texts(await items.prompts(self.prompt), self.add_special_tokens)


class Completions(OpenAiStyle):
    name = "completions"
    fields = _Fields


class _GenerateFields(Fields, gc=False):
    has_tokens = True

    token_ids: Raw = NULL
    input_ids: Raw = NULL
    text: Raw = NULL

    def output_limit(self) -> int | None:
        sampling = self.sampling_params or SamplingParams()
        return sampling.max_tokens or sampling.max_new_tokens

    def sequences(self) -> int:
        return (self.sampling_params and self.sampling_params.n) or 1

    def may_slice(self) -> bool:
        sampling = self.sampling_params or SamplingParams()
        scores = sampling.prompt_logprobs is not None or sampling.prompt_logprob_token_ids != NULL
        return not (scores or sampling.skip_reading_prefix_cache)

    async def read_prompt(self, items: Items) -> Texts:
        for given in (self.token_ids, self.input_ids, self.text):
            if given != NULL:
                return Texts(await items.prompts(given))
        raise InexactError("unreadable")


class Generate(OpenAiStyle):
    name = "generate"
    fields = _GenerateFields


class _Finish(msgspec.Struct):
    type: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    finish_reason: _Finish | None = None
    prompt_tokens: Count | None = None
    cached_tokens: Count | None = None
    completion_tokens: Count | None = None


class _SglangReply(msgspec.Struct):
    meta_info: _Meta

    def read(self, otherwise: Signal) -> tuple[Signal, Usage | None]:
        meta, finish = self.meta_info, self.meta_info.finish_reason
        if finish is None:
            return otherwise, None
        if finish.type == "abort":
            return Signal.REJECTED if finish.status_code == 400 else Signal.ABORTED, None
        return otherwise, Usage(meta.prompt_tokens, meta.cached_tokens, meta.completion_tokens)


_SGLANG_REPLY = msgspec.json.Decoder(_SglangReply)


class _SglangFields(_GenerateFields, gc=False):
    def may_slice(self) -> bool:
        """A slice has no `extra_key` or `lora_path`, so it would land in a cache that others share."""
        return False


class SglangGenerate(Generate):
    fields = _SglangFields
    salt_fields = ("cache_salt", "extra_key")  # older releases know only the second

    def is_plain(self, events: bytes) -> bool:
        return 0 < events.count(b'"finish_reason":null') == events.count(b"data:")

    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        chunk = parse(_SGLANG_REPLY, data_of(event))
        return super().read_event(event) if chunk is None else chunk.read(Signal.OUTPUT)

    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        reply = parse(_SGLANG_REPLY, body)
        signal, usage = (Signal.END, None) if reply is None else reply.read(Signal.END)
        return signal if signal in CUT else Signal.END, usage
