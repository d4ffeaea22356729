"""The fields of a request that the emulator reads, whichever API it came by."""

from typing import Annotated, Any

import msgspec

from loadgen.emulator.errors import ApiError

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    input: str | list[dict[str, Any]] | None = None
    system: Any = None
    instructions: str | None = None
    tools: list[Any] | None = None
    continue_final_message: bool = False
    previous_response_id: str | None = None
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    max_output_tokens: _Positive | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    ignore_eos: bool = False
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = False
    cache_salt: Annotated[str, msgspec.Meta(min_length=1)] | None = None

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens


_DECODER = msgspec.json.Decoder(Body, strict=False)


def read_body(raw: bytes) -> Body:
    try:
        body = _DECODER.decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"1 validation error: {error}", "body") from None
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
    return body
