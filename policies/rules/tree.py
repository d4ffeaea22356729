"""The prefixes sent to one target, as routers with no events remember them: blind to evictions."""

from bisect import bisect_left

from policies.keys import Prompt


class Tree:
    """Holds up to `limit` tokens in two generations, and drops the older when the newer is half of that."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def match(self, prompt: Prompt, block_size: int) -> int:
        """Leading tokens of the prompt that were sent before."""
        newer, older = self._newer, self._older
        keys = prompt.keys(block_size)
        return block_size * bisect_left(keys, True, key=lambda key: key not in newer and key not in older)

    def add(self, prompt: Prompt, block_size: int) -> None:
        if 2 * len(self._newer) * block_size > self._limit:
            self._older, self._newer = self._newer, set()
        keys = prompt.keys(block_size)
        newer = self._newer
        newer.update(keys[bisect_left(keys, True, key=lambda key: key not in newer) :])
