"""A body's messages, tools and token ids, each decoded and converted once and then known by its hash."""

import json
from array import array
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from router.prompts.cache import Cache, Value
from router.prompts.conversation import Style, json_text
from router.prompts.pace import Pace

type Convert = Callable[[Any, Style], list[Any]]
"""From one decoded JSON value to any number of results, which nobody may change afterwards."""

MOST_ITEMS_ON_LOOP = 4096
MOST_LISTED_ON_LOOP = 50_000
"""Commas in a list that has yet to be split, which takes 4 ms if each of them ends an item."""
_MOST_VALUES_ON_LOOP = 20_000
_MOST_PARTS_ON_LOOP = 512
_FEW_TURNS, _SHORT_BYTES = 4, 1024
_BYTES_PER_VALUE = 64
_ID_STRETCH_BYTES = 8192
_decode = msgspec.json.Decoder().decode
_decode_ids = msgspec.json.Decoder(list[int]).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class Run(bytes):
    """Several JSON values with their commas, in a list where the others are `Raw`."""

    __slots__ = ()


class Items(msgspec.Struct, gc=False):
    _cache: Cache[Value]
    style: Style
    _seed: int
    _pace: Pace

    async def each(self, raws: Sequence[Raw | Run], convert: Convert, *, turns: bool = False) -> list[Any]:
        """The results of all `raws`, in one list. `turns` says that they are a chat's messages."""
        pace, get = self._pace, self._cache.get
        if len(raws) > MOST_ITEMS_ON_LOOP:
            pace.give_up()
        # Most short chats never go on, and their question costs less to read again than to keep.
        question = (
            raws[-1] if turns and 0 < len(raws) <= _FEW_TURNS and len(raws[-1]) < _SHORT_BYTES else None
        )
        seed = abs(hash((self._seed, self.style, convert)))
        results: list[Any] = []
        for raw in raws:
            key = xxh3_64_intdigest(raw, seed)
            entry = get(key)
            if entry is None:
                if monotonic() > pace.until:
                    await pace.pause()
                if type(raw) is Run:
                    entry = Value(await self.each(_decode_list(b"[%s]" % raw), convert))
                    self._cache.put(key, entry, _weight(raw, _values(raw)))
                else:
                    values = _values(data := bytes(raw))
                    entry = Value(self._convert(data, values, convert))
                    if raw is not question:
                        self._cache.put(key, entry, _weight(data, values))
            else:
                entry.used = True
            results += entry.value
            if type(raw) is Run:
                pace.limit(len(results), MOST_ITEMS_ON_LOOP)
        return results

    def derive(self, make: Callable[..., Any], *parts: Any) -> Any:
        """`make(*parts)`, for results of `each`: the same object each time, as a template's cache wants."""
        key = (make, *map(id, parts))
        entry = self._cache.get(key)
        if entry is None:
            # The entry holds the parts, so that their ids stay their own.
            self._cache.put(key, entry := Value((make(*parts), parts)), len(repr(parts)))
        else:
            entry.used = True
        return entry.value[0]

    async def prompts(self, raw: Raw) -> list[str | bytes]:
        """Of a string, a list of ids, or a list of either."""
        data = bytes(raw)
        if data.startswith(b'"'):
            return [_decode(data)]
        if data[1:256].lstrip()[:1].isdigit():
            return [await self._ids(data)]
        self._pace.limit(data.count(b","), MOST_LISTED_ON_LOOP)
        batch = _decode_list(data)
        self._pace.limit(len(batch), MOST_ITEMS_ON_LOOP)
        return [
            _decode(one) if (data := bytes(one)).startswith(b'"') else await self._ids(data) for one in batch
        ]

    def _convert(self, data: bytes, values: int, convert: Convert) -> list[Any]:
        if values > _MOST_VALUES_ON_LOOP:
            self._pace.give_up()
        try:
            value = _decode(data)
        except msgspec.DecodeError:
            value = json.loads(data)  # as vLLM reads it: 1e999, for one
        if values > _MOST_PARTS_ON_LOOP and isinstance(value, dict):
            parts = sum(len(inner) for inner in value.values() if isinstance(inner, list))
            self._pace.limit(parts, _MOST_PARTS_ON_LOOP)
        try:
            return convert(value, self.style)
        except Exception:
            if not self.style.text:
                raise
            return [json_text(_without_markers(value))]

    async def _ids(self, data: bytes) -> bytes:
        # In stretches that end at the same commas when the list grows.
        if not data.startswith(b"["):
            raise TypeError("a prompt is a string or a list")
        parts, start, last = [], 1, len(data) - 1
        while start < last:
            end = data.find(b",", start + _ID_STRETCH_BYTES)
            stretch = data[start : last if end < 0 else end]
            start += len(stretch) + 1
            key = xxh3_64_intdigest(stretch, self._seed)
            entry = self._cache.get(key)
            if entry is None:
                if monotonic() > self._pace.until:
                    await self._pace.pause()
                entry = Value(array("I", _decode_ids(b"[%s]" % stretch)).tobytes())
                if end >= 0:
                    self._cache.put(key, entry, len(entry.value))
            else:
                entry.used = True
            parts.append(entry.value)
        return b"".join(parts)


def _values(data: bytes) -> int:
    """About the most that JSON holds. Nesting makes values with no commas, but only counts in a long text."""
    commas = data.count(b",")
    return commas if len(data) < _MOST_VALUES_ON_LOOP else max(commas, data.count(b"[") + data.count(b"{"))


def _weight(data: bytes, values: int) -> int:
    return 2 * len(data) + _BYTES_PER_VALUE * values


def _without_markers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_markers(inner) for key, inner in value.items() if key != "cache_control"}
    return [_without_markers(inner) for inner in value] if isinstance(value, list) else value
