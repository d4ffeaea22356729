"""The hit that one cache of unlimited size would give, with no waiting for a prefill to finish."""

from loadgen.workloads.base import Request


class IdealCache:
    """A prefix tree of pieces, flattened: the path to a piece names the most of it seen there.

    To stay bounded it forgets a piece after `capacity` others, or more, have been used since.
    """

    def __init__(self, capacity: int = 250_000) -> None:
        self._capacity = capacity
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def admit(self, request: Request) -> int:
        """The tokens at the start of its prompt that an earlier prompt also began with."""
        if len(self._recent) >= self._capacity:
            self._recent, self._older = {}, self._recent
        recent, older = self._recent, self._older
        hit = path = before = 0
        for piece, tokens in zip(request.piece_ids.tolist(), request.piece_tokens.tolist(), strict=True):
            # Python's own hash of an int has only 61 bits, so the top ones go in apart.
            path = hash((path, before, piece, piece >> 32))
            seen = recent.get(path) or older.get(path, 0)
            hit += min(seen, tokens)
            recent[path] = max(seen, tokens)
            before = tokens
        return hit
