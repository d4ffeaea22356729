"""The conversations that live on each target, whether they run, pause or wait.

A conversation stays where it starts, for dozens of turns. What a target runs at that moment says little
about how full its engine and its caches will be for that long.
"""

from collections import OrderedDict

from policies.target import Target

STAY_SECS = 180.0
"""A conversation counts for this long after a turn was sent: a reply, a pause and a hold."""
MAX_RESIDENTS = 32_768


class Residents:
    def __init__(self) -> None:
        self.matter = False
        """Whether to count them at all."""
        self._homes: OrderedDict[int, tuple[Target, int, float]] = OrderedDict()
        """By the tail of each latest turn: its target, its tokens and when it was sent. Oldest first."""
        self._tokens: dict[Target, int] = {}

    def settle(self, earlier: int | None, tail: int | None, target: Target, tokens: int, now: float) -> None:
        """A turn was sent, and takes the place of the one that it continues."""
        if tail is None:
            return
        if earlier is not None:
            self._leave(earlier)
        self._leave(tail)
        self._homes[tail] = target, tokens, now
        self._tokens[target] = self._tokens.get(target, 0) + tokens
        self._expire(now)

    def others(self, earlier: int | None, now: float) -> dict[Target, int]:
        """The tokens on each target, but for those of one conversation."""
        self._expire(now)
        tokens = dict(self._tokens)
        if earlier is not None and (home := self._homes.get(earlier)):
            tokens[home[0]] -= home[1]
        return tokens

    def _expire(self, now: float) -> None:
        homes = self._homes
        while homes:
            tail, (_, _, sent) = next(iter(homes.items()))
            if now < sent + STAY_SECS and len(homes) <= MAX_RESIDENTS:
                return
            self._leave(tail)

    def _leave(self, tail: int) -> None:
        if home := self._homes.pop(tail, None):
            target, tokens, _ = home
            self._tokens[target] -= tokens
            if not self._tokens[target]:
                del self._tokens[target]
