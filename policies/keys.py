"""Block keys: our own names for prompt prefixes, the same on every router and publisher."""

from array import array
from typing import Protocol, TypeAlias

import msgspec
from xxhash import xxh3_64_intdigest

KEY_VERSION = 1
TOKEN_BYTES = 4

Keys: TypeAlias = "array[int]"
"""Unsigned 64-bit keys, one for each whole block. A key stands for its block and all before it."""


def root_key(adapter: str | None = None, salt: str | None = None, *, text: bool = False) -> int:
    """The parent of a prompt's first block."""
    return xxh3_64_intdigest(msgspec.msgpack.encode((KEY_VERSION, adapter, salt, text)))


def chain(parent: int, tokens: bytes | memoryview, block_size: int) -> Keys:
    """The keys of the whole blocks in `tokens`, which are packed as unsigned 32-bit little-endian."""
    step = block_size * TOKEN_BYTES
    ends = range(step, len(tokens) + 1, step)
    return array("Q", [parent := xxh3_64_intdigest(tokens[end - step : end], parent) for end in ends])


class Prompt(Protocol):
    """A prompt as routing sees it."""

    @property
    def length(self) -> int:
        """In tokens; an estimate beyond `exact_length`."""

    @property
    def exact_length(self) -> int:
        """How many leading tokens are the engine's own. Events can only speak for these."""

    def keys(self, block_size: int) -> Keys: ...


class TokenPrompt:
    """A prompt of packed tokens. Text with no tokenizer passes as one token for every four bytes."""

    __slots__ = ("_keys", "exact_length", "length", "root", "tokens")

    def __init__(self, tokens: bytes, root: int, exact_length: int) -> None:
        self.tokens = tokens
        self.root = root
        self.length = len(tokens) // TOKEN_BYTES
        self.exact_length = exact_length
        self._keys: dict[int, Keys] = {}

    def keys(self, block_size: int) -> Keys:
        keys = self._keys.get(block_size)
        if keys is None:
            keys = self._keys[block_size] = chain(self.root, self.tokens, block_size)
        return keys
