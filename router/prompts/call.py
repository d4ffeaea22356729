"""What reading a request body yields."""

from typing import NamedTuple

import msgspec


class Salting(NamedTuple):
    """How to keep a tenant's cache apart: an HMAC of its group and the client's salt."""

    secret: bytes
    group: str
    engine: tuple[int, int] | None = None
    """The oldest vLLM (major, minor) that may get the request, if known. Some APIs took a salt late."""


class UnsafeBodyError(Exception):
    """The body needs an edit (a tenant's salt) that we cannot be sure to make. The client gets `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message


class InexactError(Exception):
    """We cannot know this prompt's tokens. `cause` labels a counter, and holds nothing of the prompt."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Call(msgspec.Struct, gc=False):
    """The defaults describe a body that we could not read, which is served all the same."""

    body: list[bytes]
    """What to send on, in pieces: the client's bytes unless `edited`."""
    edited: bool = False
    """An edited body has no content encoding."""
    model: str | None = None
    streamed: bool = False
    max_tokens: int | None = None
    sequences: int = 1
    priority: int | None = None
    salt: str | None = None
    """As the engine will see it."""
    session: str | None = None
    previous_response: str | None = None
    may_slice: bool = True
    """It would find its prompt in the cache, had that been sent ahead as a plain completion."""
    tokens: bytes = b""
    """Packed as `policies.keys` wants them; of a batch, the first prompt."""
    exact_length: int = 0
    """How many lead as the engine's own: all, those before the first image, or none for text."""
    text: bool = False
    """`tokens` is the prompt's text, for want of a tokenizer or of time."""
    extra_tokens: int = 0
    """Those of a batch's other prompts."""
    fallback: str | None = None
    """Why `tokens` are not the engine's, where they should have been."""
