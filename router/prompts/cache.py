"""A cache bounded in bytes, whose hits cost one lookup and one store."""

from collections import deque
from collections.abc import Hashable
from typing import Any

import msgspec

# Well above what an entry's objects take, so that tiny entries are bounded in number too.
ENTRY_BYTES = 1536
_MOST_REPRIEVES = 64


class Entry(msgspec.Struct, gc=False, kw_only=True):
    weight: int = 0
    used: bool = False


class Value(Entry, gc=False):
    value: Any


class Cache[E: Entry]:
    """Evicts the oldest entry, but gives a second chance to one whose reader has set `used`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._most_weight = max_bytes // 4
        self._entries: dict[Hashable, E] = {}
        self._order: deque[Hashable] = deque()
        self.get = self._entries.get

    def put(self, key: Hashable, entry: E, size: int) -> None:
        """An entry that is already under `key` gives up its place."""
        entry.weight = weight = size + ENTRY_BYTES
        if weight > self._most_weight:
            return
        if (earlier := self._entries.setdefault(key, entry)) is entry:
            self._order.append(key)
        else:
            self._entries[key] = entry
            weight -= earlier.weight
        self.bytes += weight
        if self.bytes > self.max_bytes:
            self._evict()

    def _evict(self) -> None:
        reprieves = _MOST_REPRIEVES
        while self.bytes > self.max_bytes:
            key = self._order.popleft()
            oldest = self._entries.pop(key)
            if oldest.used and reprieves:
                reprieves -= 1
                oldest.used = False
                self._entries[key] = oldest
                self._order.append(key)
            else:
                self.bytes -= oldest.weight
