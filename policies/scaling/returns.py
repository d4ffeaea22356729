"""How often and how soon prefixes of one kind are wanted again."""

from math import exp

SOON_SECS = 60.0
_REMEMBERED = 100
FEW_USES = 6


class Returns:
    """Fading sums over the last uses of that kind."""

    def __init__(self) -> None:
        self.uses = self._returns = self._gaps = 0.0

    def used(self) -> None:
        kept = 1 - 1 / _REMEMBERED
        self.uses, self._returns, self._gaps = self.uses * kept + 1, self._returns * kept, self._gaps * kept

    def returned(self, after: float) -> None:
        self._returns += 1
        self._gaps += min(after, 2 * SOON_SECS)

    @property
    def share(self) -> float:
        return self._returns / self.uses if self.uses else 0.0

    @property
    def gap(self) -> float:
        return max(self._gaps / self._returns, 1.0) if self._returns > 1e-6 else SOON_SECS

    def chance(self, silent: float) -> float:
        """The longer one is silent, the likelier that it was one of those that end."""
        returning = self._returns * exp(-silent / self.gap)
        return returning / (returning + max(self.uses - self._returns, 0.0) + 1)


class ByUses(dict[int, Returns]):
    """Prefixes by the uses that they have had, while those are few.

    A document that was just read for the first time may be likelier to return than one with four questions
    behind it, though counting hits would say the opposite.
    """

    def __init__(self) -> None:
        super().__init__({uses: Returns() for uses in range(1, FEW_USES + 1)})

    def count(self, before: int = 0, after: float = 0.0) -> int:
        """Take a use, so long `after` the last of those `before`. Returns how many that makes."""
        if before in self:
            self[before].returned(after)
        if before + 1 in self:
            self[before + 1].used()
        return before + 1

    def share(self, uses: int) -> float:
        return self[uses].share if uses in self else 0.0
