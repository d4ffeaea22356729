"""Hits that end inside a block, on a hybrid model started with `--prefix-match-unit`.

vLLM then also keeps a state at each prompt's last whole unit. Its events for these do not say which
prefix they follow, so we know them only from placements.
"""

from xxhash import xxh3_64_intdigest

from policies.index.recent import Recent
from policies.keys import TOKEN_BYTES, Keys, TokenPrompt

PER_BLOCK = 16
"""Tail lengths remembered after one block."""


class Tails:
    def __init__(self, block_size: int, unit: int) -> None:
        self.block_size = block_size
        self.unit = unit
        self._lengths: Recent[int, tuple[int, ...]] = Recent(4096)

    def add(self, prompt: TokenPrompt, keys: Keys, usable: int) -> int | None:
        """The key of the state at the last whole unit of `usable` tokens, unless that is a block's end."""
        blocks, length = divmod(usable // self.unit * self.unit, self.block_size)
        if blocks < 0 or not length:
            return None
        parent = keys[blocks - 1] if blocks else prompt.root
        others = [other for other in self._lengths.get(parent) or () if other != length]
        self._lengths.put(parent, (length, *others)[:PER_BLOCK])
        return self._key(prompt, parent, blocks, length)

    def after(self, prompt: TokenPrompt, keys: Keys, blocks: int) -> list[tuple[int, int]]:
        """(tokens, key) of each state that the prompt might find after `blocks` blocks, longest first."""
        parent = keys[blocks - 1] if blocks else prompt.root
        room = prompt.length - blocks * self.block_size
        lengths = sorted(self._lengths.get(parent) or (), reverse=True)
        return [(length, self._key(prompt, parent, blocks, length)) for length in lengths if length < room]

    def _key(self, prompt: TokenPrompt, parent: int, blocks: int, length: int) -> int:
        start = blocks * self.block_size * TOKEN_BYTES
        return xxh3_64_intdigest(prompt.tokens[start : start + length * TOKEN_BYTES], parent)
