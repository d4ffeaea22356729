"""What the proxy needs to know about an API."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from typing import Annotated

import msgspec
from msgspec.structs import astuple

from router.apis.fields import Fields


class Signal(Enum):
    """What one server-sent event, or a whole non-streamed 200 reply, means."""

    QUIET = "quiet"  # says nothing of the engine's work: a comment, `response.created`
    OUTPUT = "output"
    END = "end"  # the reply is whole, or its stream is over
    REJECTED = "rejected"  # an error that is the request's own; it passes through
    FAILED = "failed"  # the engine says that it has failed
    ABORTED = "aborted"  # the engine is stopping and cut the reply, however much that looks like success


CUT = (Signal.FAILED, Signal.ABORTED)
END = Signal.END  # looking up an enum's member costs as much as two calls


type Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
"""Of tokens, as a replica reports it. A reply with any other number is passed on unread."""


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int | None
    """All of them, cached or not."""
    cached_tokens: int | None
    output_tokens: int | None

    def after(self, earlier: Usage) -> Usage:
        """With the gaps filled: Messages reports the prompt in its first event and the output in its last."""
        return Usage(
            *(old if new is None else new for new, old in zip(astuple(self), astuple(earlier), strict=True))
        )


class Api(ABC):
    name: str
    fields: type[Fields] = Fields
    """The body's top-level fields, which also know how they become a prompt."""
    upload = False
    """The body is a multipart form."""
    uses_cache = True
    salt_fields: tuple[str, ...] = ("cache_salt",)
    """Where a tenant's salt goes. With none, an API that uses the prefix cache is closed to tenants."""
    salted_since = (0, 0)
    """The first vLLM release known to honour that salt."""

    decode: Callable[[bytes], Fields]

    def __init_subclass__(cls) -> None:
        cls.decode = msgspec.json.Decoder(cls.fields, strict=False).decode  # vLLM too takes "5" for 5

    @abstractmethod
    def is_plain(self, events: bytes) -> bool:
        """Whether these whole events are surely only output, with no usage. Runs on every chunk."""

    @abstractmethod
    def read_event(self, event: bytes) -> tuple[Signal, Usage | None]:
        """Never raises: what it cannot read is OUTPUT."""

    @abstractmethod
    def read_reply(self, body: bytes) -> tuple[Signal, Usage | None]:
        """END, FAILED or ABORTED. Never raises."""

    @abstractmethod
    def error_body(self, status: int, message: str) -> bytes:
        """One of the router's own errors, in this API's shape."""

    @abstractmethod
    def error_event(self, status: int, message: str) -> bytes:
        """The events that end a broken stream, so that the official client raises."""
