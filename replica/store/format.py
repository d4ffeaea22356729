"""The names and bytes of a target's keys in Redis. docs/events.md describes them for other readers.

Each value is two version bytes (this format's and the block keys') and then a MessagePack array.
Readers ignore items past those that they know, so adding one at the end needs no new version.
"""

from array import array
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec

from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.keys import KEY_VERSION

FORMAT_VERSION = 1
LEASE_SECS = 3.0
DATA_SECS = 30
"""How long the rest outlives its publisher: time for another to start and resume."""
FIELD = b"u"

_HEADER = bytes([FORMAT_VERSION, KEY_VERSION])

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class FormatError(ValueError):
    """A value that we cannot read."""


class UnknownVersionError(FormatError):
    """A value from another release."""


class Names(NamedTuple):
    lease: str
    stream: str
    snapshot: str
    checkpoint: str


def names(url: str, rank: int | None) -> Names:
    return Names(*(f"kvroute:{{{url}@{rank or 0}}}:{part}" for part in Names._fields))


class Cursor(NamedTuple):
    """An entry's place in a stream, and its Redis id. An epoch is one unbroken run of entries."""

    epoch: int
    sequence: int

    @property
    def id(self) -> str:
        return f"{self.epoch}-{self.sequence}"

    @property
    def next(self) -> Cursor:
        return Cursor(self.epoch, self.sequence + 1)

    @classmethod
    def of(cls, entry_id: bytes) -> Cursor:
        return cls(*map(int, entry_id.split(b"-")))


class _Record(msgspec.Struct, array_like=True, frozen=True):
    pass


class Lease(_Record, frozen=True):
    """A live publisher, connected to its engine, has written the stream up to here."""

    epoch: _Count
    sequence: _Count
    beat: _Count
    counts: tuple[_Count, _Count, _Count, _Count]


class Checkpoint(_Record, frozen=True):
    """The ledger as of a stream entry, for the next publisher."""

    epoch: _Count
    sequence: _Count
    position: tuple[int, int] | None
    boot: float | None
    ledger: bytes


class Report(_Record, frozen=True):
    """What a router tells the others: each pool's own report, by model."""

    router: str
    pools: dict[str, bytes]
    leaving: bool = False


class _Update(_Record, frozen=True):
    changes: list[tuple[_Count, Tier, bool, bytes]]
    reset: bool
    layout: tuple[_Size, dict[_Count, tuple[Kind, _Count]], _Count] | None
    complete: bool | None


class _Entry(_Record, frozen=True):
    updates: list[_Update]


class _Snapshot(_Record, frozen=True):
    epoch: _Count
    sequence: _Count
    updates: list[_Update]


def encode(record: _Record) -> bytes:
    return _HEADER + msgspec.msgpack.encode(record)


def decode[RecordT: _Record](data: bytes, shape: type[RecordT]) -> RecordT:
    if len(data) < len(_HEADER):
        raise FormatError("the value is empty")
    if not data.startswith(_HEADER):
        ours = f"{FORMAT_VERSION}.{KEY_VERSION}"
        raise UnknownVersionError(f"it has format {data[0]}.{data[1]}, and this release reads {ours}")
    try:
        return msgspec.msgpack.decode(memoryview(data)[len(_HEADER) :], type=shape)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(str(error)) from None


def encode_entry(updates: Iterable[Update]) -> bytes:
    return encode(_Entry([_pack(update) for update in updates]))


def decode_entry(data: bytes) -> list[Update]:
    return [_unpack(update) for update in decode(data, _Entry).updates]


def encode_snapshot(cursor: Cursor, updates: Iterable[Update]) -> bytes:
    return encode(_Snapshot(*cursor, [_pack(update) for update in updates]))


def decode_snapshot(data: bytes) -> tuple[Cursor, list[Update]]:
    snapshot = decode(data, _Snapshot)
    if not snapshot.updates or not snapshot.updates[0].reset:
        raise FormatError("a snapshot must begin with a reset")
    return Cursor(snapshot.epoch, snapshot.sequence), [_unpack(update) for update in snapshot.updates]


def _pack(update: Update) -> _Update:
    changes = [(group, tier, present, keys.tobytes()) for group, tier, present, keys in update.changes]
    return _Update(changes, update.reset, update.layout, update.complete)  # type: ignore[arg-type]


def _unpack(packed: _Update) -> Update:
    if any(len(keys) % 8 for *_, keys in packed.changes):
        raise FormatError("keys are not whole 64-bit words")
    changes = [
        Change(group, tier, present, array("Q", keys)) for group, tier, present, keys in packed.changes
    ]
    layout = None
    if packed.layout:
        block_size, groups, lookahead = packed.layout
        layout = Layout(block_size, {index: Group(*group) for index, group in groups.items()}, lookahead)
    return Update(changes, packed.reset, layout, packed.complete)
