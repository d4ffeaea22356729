"""A cache bounded in bytes, whose hits cost one lookup and one store."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import msgspec

# Well above what an entry's objects take, so that tiny entries are bounded in number too.
ENTRY_BYTES = 1536
_MOST_REPRIEVES = 64


class Entry(msgspec.Struct, gc=False, kw_only=True):
    weight: int = 0
    used: bool = False


class Value(Entry, gc=False):
    value: Any


E = TypeVar("E", bound=Entry)


class Cache(Generic[E]):
    """Evicts the oldest entry, but gives a second chance to one whose reader has set `used`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._entries: OrderedDict[Hashable, E] = OrderedDict()
        self.get = self._entries.get

    def discard(self, key: Hashable) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.bytes -= entry.weight

    def put(self, key: Hashable, entry: E, size: int) -> None:
        entries = self._entries
        entry.weight = size + ENTRY_BYTES
        if entry.weight > self.max_bytes // 4 or entries.setdefault(key, entry) is not entry:
            return
        self.bytes += entry.weight
        reprieves = _MOST_REPRIEVES
        while self.bytes > self.max_bytes:
            key, oldest = entries.popitem(last=False)
            if oldest.used and reprieves:
                reprieves -= 1
                oldest.used = False
                entries[key] = oldest
            else:
                self.bytes -= oldest.weight
