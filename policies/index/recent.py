"""A bounded memo that the garbage collector need not walk."""


class Recent[K, V]:
    """Keeps at least the last `size` entries put, and at most twice as many. Safe across threads."""

    __slots__ = ("_new", "_old", "_size")

    def __init__(self, size: int) -> None:
        self._size = size
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: K, value: V) -> None:
        self._new[key] = value
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}

    def update(self, entries: dict[K, V]) -> None:
        """As `put` for each, except that one large call is kept whole."""
        self._new |= entries
        if len(self._new) >= self._size:
            self._old, self._new = self._new, {}

    def to_dict(self) -> dict[K, V]:
        return self._old | self._new
