"""Block keys straight from a workload's piece ids, with no tokens in between."""

from array import array
from random import Random

import numpy as np
from numpy.typing import NDArray

from loadgen.workloads.base import Request
from policies.keys import Keys

_ODD = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_HALF = np.uint64(31)


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The index and the ring take a key's bits as they are, so they must look like a real hash's."""
    for odd in _ODD[1:]:
        values ^= values >> _HALF
        values *= odd
    return values ^ (values >> _HALF)


class PiecePrompt:
    """A block's key stands for the pieces up to the one that it ends in, and for where it ends."""

    __slots__ = ("_chain", "_ends", "_keys", "exact_length", "length")

    def __init__(self, request: Request) -> None:
        ids, tokens = request.piece_ids, request.piece_tokens
        if not tokens.all():
            ids, tokens = ids[tokens > 0], tokens[tokens > 0]
        self._ends = tokens.cumsum()
        starts = (self._ends - tokens + 1).astype(np.uint64)
        self._chain = _scramble(ids * _ODD[0] + starts * _ODD[1]).cumsum()
        self._keys: dict[int, Keys] = {}
        self.length = self.exact_length = int(self._ends[-1]) if len(tokens) else 0

    def keys(self, block_size: int) -> Keys:
        keys = self._keys.get(block_size)
        if keys is None:
            ends = np.arange(block_size, self.length + 1, block_size)
            values = self._chain[self._ends.searchsorted(ends)] + ends.astype(np.uint64) * _ODD[0]
            keys = self._keys[block_size] = array("Q", _scramble(values).tobytes())
        return keys

    def keys_with_output(self, block_size: int, output_tokens: int, random: Random) -> Keys:
        """No later prompt repeats a reply: workloads know its length and not its content."""
        blocks = (self.length + output_tokens) // block_size - self.length // block_size
        return self.keys(block_size) + array("Q", random.randbytes(8 * blocks))
