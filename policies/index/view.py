"""One target's cache as the router sees it: exact from events, approximate from its own placements."""

from collections.abc import Iterator
from typing import NamedTuple

from policies.index.updates import Update
from policies.keys import Prompt


class Match(NamedTuple):
    """A prompt's expected hit on one target, in tokens. Each part continues where the one before ends."""

    gpu: int = 0
    host: int = 0
    disk: int = 0
    pending: int = 0
    """Not cached yet, but a request in flight there is about to compute it."""
    shared: int = 0
    """The whole prefix held as attention blocks. On a hybrid model this can exceed `cached`."""
    last_used: float | None = None
    """When the deepest matched block was last placed, if we placed it."""

    @property
    def cached(self) -> int:
        """What the engine should report as `cached_tokens`."""
        return self.gpu + self.host + self.disk + self.pending


class Placement:
    """A prompt in flight on a target."""


class CacheView:
    def __init__(self) -> None:
        self.block_size = 16
        self.capacity = 0
        """Tokens that the GPU cache holds; 0 until the replica has said."""
        self.exact = False
        """Whether events are answering."""
        self.pinned = 0
        """Distinct prompt tokens of the placements in flight."""

    def configure(self, block_size: int, capacity: int, *, hybrid: bool = False) -> None:
        """Take what the replica reports about itself. A layout from events outranks it."""

    def apply(self, update: Update) -> None:
        """Take news from the target's events."""

    def lose_events(self) -> None:
        """The feed has stopped: answer from placements until it starts again with a reset."""

    def forget(self) -> None:
        """The engine has restarted or was flushed: it holds nothing."""

    def match(self, prompt: Prompt) -> Match:
        return Match()

    def place(self, prompt: Prompt, now: float) -> Placement:
        """The prompt is on its way there, and counts as cached from now on."""
        return Placement()

    def prefilled(self, placement: Placement, now: float) -> None:
        """Its first output has come, so it is no longer `pending`."""

    def release(self, placement: Placement, now: float, *, computed: bool) -> None:
        """It has ended. What was never `computed` (refused, unreachable) is not remembered."""

    def next_evicted(self, tokens: int) -> Iterator[tuple[int, float]]:
        """(tokens, last used) of what `tokens` new ones would push off the GPU, oldest first."""
        return iter(())

    def check(self, expected: Match, prompt: Prompt, cached_tokens: int, now: float) -> None:
        """Compare an expected hit with the one that the replica reported."""
