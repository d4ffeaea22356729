"""One choice of one request, as an emulated engine works on it."""

import asyncio
from dataclasses import dataclass

from loadgen.emulator.language import Word
from policies.keys import TOKEN_BYTES


@dataclass(slots=True, eq=False)
class Generation:
    prompt: bytes
    words: list[Word]
    """The whole reply, which the engine reveals over time."""
    finish_reason: str
    adapter: str | None
    salt: str | None
    streamed: bool
    changed: asyncio.Event
    """Shared by the request's choices, and set when there is something to send."""
    tokens: bytes = b""
    """The prompt and the reply, packed."""
    arrived: float = 0.0
    produced: int = 0
    sent: int = 0
    cached_tokens: int = 0
    failed: bool = False

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES
