"""Reads what publishers write. No call takes more round trips for more targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from redis.asyncio import Redis

from policies.index.updates import Update
from replica.events.pacing import breathe
from replica.store import format as fmt
from replica.store.format import Cursor, FormatError, Names

_ENTRIES_PER_READ = 64
_ENTRIES_PER_PAGE = 256


class Entry(NamedTuple):
    cursor: Cursor
    data: bytes


async def leases(redis: Redis, targets: Sequence[Names]) -> list[bytes | None]:
    if not targets:
        await redis.ping()
        return []
    found: Any = await redis.mget([names.lease for names in targets])
    return list(found)


async def whole_index(redis: Redis, names: Names) -> tuple[Cursor, list[Update]] | None:
    """The snapshot and all entries since. None if they are gone or were replaced while we read."""
    data: Any = await redis.get(names.snapshot)
    if data is None:
        return None
    cursor, updates = fmt.decode_snapshot(data)
    while True:
        await breathe()
        entries = _entries(await redis.xrange(names.stream, cursor.id, count=_ENTRIES_PER_PAGE))
        if not entries or entries[0].cursor != cursor:
            return None
        for entry in entries[1:]:
            if entry.cursor != cursor.next:
                raise FormatError("the stream skips an entry")
            cursor = entry.cursor
            updates += fmt.decode_entry(entry.data)
        if len(entries) < _ENTRIES_PER_PAGE:
            return cursor, updates


async def entries_after(redis: Redis, cursors: dict[str, Cursor], wait_secs: float) -> dict[str, list[Entry]]:
    """By stream name. Returns as soon as any stream has an entry."""
    ids: Any = {stream: cursor.id for stream, cursor in cursors.items()}
    streams: Any = await redis.xread(ids, count=_ENTRIES_PER_READ, block=int(wait_secs * 1000))
    return {stream.decode(): _entries(entries) for stream, entries in streams or ()}


def _entries(reply: Any) -> list[Entry]:
    return [Entry(Cursor.of(entry_id), fields.get(fmt.FIELD, b"")) for entry_id, fields in reply]
