"""One request inside an engine."""

from enum import Enum
from typing import Any

from loadgen.engine.blocks import Lease
from policies.keys import Keys


class Phase(Enum):
    WAITING = "waiting"
    FETCHING = "fetching"  # its hit is being copied to the GPU
    PREFILL = "prefill"
    DECODE = "decode"
    ENDED = "ended"


class Sequence:
    """`keys` name the whole blocks of the prompt and the output together."""

    __slots__ = (
        "admitted", "allocated", "cached_tokens", "computed", "fetched_tokens", "first_token", "handle",
        "junction", "keys", "lease", "length", "offset", "output_tokens", "phase", "prompt_tokens", "ready",
        "resumed_from", "spent_state", "state", "state_slots", "stored", "tip", "turn",
    )  # fmt: skip

    def __init__(self, keys: Keys, prompt_tokens: int, output_tokens: int, handle: Any = None) -> None:
        self.keys = keys
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.handle = handle
        """The driver's own."""

        self.phase = Phase.WAITING
        self.admitted: float | None = None
        self.first_token: float | None = None
        self.cached_tokens = 0
        """As first admitted, from any tier."""
        self.fetched_tokens = 0
        """The part of that which came from host memory or disk."""

        self.ready = 0.0
        """When the scheduler can first see it, or its fetch ends."""
        self.turn = 0
        """Its place in the order of admission; 0 while it is not running."""
        self.length = prompt_tokens
        """Tokens known so far. Not kept up in decode, where it is `offset` plus the engine's steps."""
        self.offset = 0
        self.computed = 0

        self.lease = Lease()
        self.allocated = 0
        """Attention blocks in use, of which the first `stored` are cached."""
        self.stored = 0

        self.state = Lease()
        """The cached state that its computed tokens end in, if they end in one."""
        self.spent_state = Lease()
        """The one that the current step starts from."""
        self.state_slots = 0
        """Uncached states that it has allocated."""
        self.junction = 0
        """In blocks: where it branches from a cached prefix that has no state there."""
        self.resumed_from = 0
        """In blocks: the state that it hit."""
        self.tip = 0
        """In blocks: the last state that it cached."""

    def generated(self, steps: int) -> int:
        """Its output tokens once the engine has done `steps` steps."""
        return (self.offset + steps if self.phase is Phase.DECODE else self.length) - self.prompt_tokens
