"""Block keys: our own names for prompt prefixes, the same on every router and publisher."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from struct import Struct
from typing import Protocol

import msgspec
from xxhash import xxh3_64_intdigest

from policies.index.recent import Recent

KEY_VERSION = 1
TOKEN_BYTES = 4
SPAN_BLOCKS = 128
LONG_SPAN_BLOCKS = 512
"""Also the most that are cut in one call. A cutter takes memory for each."""
STEP_BLOCKS = 4096
_MEMOS = 16
"""Each frees half of itself at once, which for a single one would take a millisecond."""

type Packed = bytes | memoryview
type Keys = array[int]
"""Unsigned 64-bit keys, one for each whole block. A key stands for its block and all before it."""


def root_key(adapter: str | None = None, salt: str | None = None, *, text: bool = False) -> int:
    """The parent of a prompt's first block."""
    return xxh3_64_intdigest(msgspec.msgpack.encode((KEY_VERSION, adapter, salt, text)))


next_key: Callable[[Packed, int], int] = xxh3_64_intdigest
"""A block's key, from its packed tokens and its parent's key."""


def chain(parent: int, tokens: Packed, block_size: int, lookahead: int = 0) -> Keys:
    """The keys of the whole blocks in `tokens`, which are packed as unsigned 32-bit little-endian.

    Under speculative decoding a block also depends on the `lookahead` tokens after it, and has no key
    until they exist.
    """
    step = block_size * TOKEN_BYTES
    count = len(tokens) // step
    if lookahead:
        tokens, width = bytes(tokens), step + lookahead * TOKEN_BYTES
        blocks: Sequence[bytes] = [tokens[at : at + width] for at in range(0, len(tokens) - width + 1, step)]
        pack = Struct(f"{len(blocks)}N").pack
    elif count <= LONG_SPAN_BLOCKS:
        cut, pack = _cutter(step, count)
        blocks = cut(tokens)
    else:
        keys, stride = array("Q"), LONG_SPAN_BLOCKS * step
        for at in range(0, count * step, stride):
            keys += chain(keys[-1] if at else parent, tokens[at : at + stride], block_size)
        return keys
    links = [parent]
    links += map(next_key, blocks, links, strict=False)  # reads the list as it grows: each key seeds the next
    del links[0]
    return array("Q", pack(*links))


@lru_cache(256)
def _cutter(step: int, count: int) -> tuple[Callable[[Packed], tuple[bytes, ...]], Callable[..., bytes]]:
    """To cut the blocks, and to pack their keys: `N` takes less than half the time of `Q`."""
    return Struct(f"{step}s" * count).unpack_from, Struct(f"{count}N").pack


_spans: dict[int, list[Recent[int, bytes]]] = {
    blocks: [Recent(size) for _ in range(_MEMOS)]
    for blocks, size in ((LONG_SPAN_BLOCKS, 128), (SPAN_BLOCKS, 64))
}
"""By length, packed keys by a digest of (parent, a span's tokens): at most 20 MB, for two million blocks."""


def _chain_by_spans(
    parent: int, tokens: Packed, block_size: int, lookahead: int, blocks: int = LONG_SPAN_BLOCKS
) -> Keys:
    """`chain`, with one hash for each span that an earlier prompt had too.

    That prompt may have ended within the first long span that is new, so this is taken in short ones.
    """
    keys, rest, memos = array("Q"), memoryview(tokens), _spans[blocks]
    step = blocks * block_size * TOKEN_BYTES
    width = step + lookahead * TOKEN_BYTES
    finer = chain if blocks == SPAN_BLOCKS else _chain_by_short_spans
    make = finer
    while len(part := rest[:width]) == width:
        digest = xxh3_64_intdigest(part, parent)
        memo = memos[digest % _MEMOS]
        if (span := memo.get(digest)) is None:
            span, make = make(parent, part, block_size, lookahead).tobytes(), chain
        memo.put(digest, span)
        keys.frombytes(span)
        parent, rest = keys[-1], rest[step:]
    keys += finer(parent, rest, block_size, lookahead)
    return keys


def _chain_by_short_spans(parent: int, tokens: Packed, block_size: int, lookahead: int = 0) -> Keys:
    return _chain_by_spans(parent, tokens, block_size, lookahead, SPAN_BLOCKS)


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
        self._keys: dict[int | tuple[int, int], Keys] = {}

    def prepare(self, block_size: int) -> Iterator[None]:
        """Work out `keys` in steps of under a millisecond, so that the caller can do other work between."""
        keys, step = array("Q"), STEP_BLOCKS * block_size * TOKEN_BYTES
        for at in range(0, len(self.tokens), step):
            keys += _chain_by_spans(
                keys[-1] if keys else self.root, self.tokens[at : at + step], block_size, 0
            )
            yield
        self._keys[block_size] = keys

    def keys(self, block_size: int, lookahead: int = 0) -> Keys:
        """Each key also covers the `lookahead` tokens after its block."""
        cut = (block_size, lookahead) if lookahead else block_size
        keys = self._keys.get(cut)
        if keys is None:
            make = chain if self.length < SPAN_BLOCKS * block_size else _chain_by_spans
            keys = self._keys[cut] = make(self.root, self.tokens, block_size, lookahead)
        return keys
