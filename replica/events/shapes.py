"""The wire shapes of cache events: vLLM's and SGLang's, as maps (newer) or arrays (older).

Unknown event types, map keys and trailing array items are ignored.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.msgpack import Decoder

type Hash = int | bytes
type GroupIndex = Annotated[int, Meta(ge=0, lt=256)]
type Size = Annotated[int, Meta(ge=0, lt=1 << 31)]


class BrokenBatchError(ValueError):
    """A payload that is not a batch of events. The message never quotes it, since events carry prompts."""


class Stored(Struct, tag="BlockStored", gc=False):
    """Fields are in the order of the array shape."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None = None
    token_ids: tuple[Any, ...] = ()
    """Ids, or (id, next id) pairs from SGLang under speculation."""
    block_size: Size = 0
    lora_id: int | None = None
    medium: str | None = None
    lora_name: Any = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: GroupIndex | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Size | None = None


class Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: GroupIndex | None = None


class Cleared(Struct, tag="AllBlocksCleared", gc=False):
    pass


class StoredMap(Stored, tag="BlockStored"):
    """With the fields that came after the change to maps."""

    lookahead_token_ids: list[list[int]] | None = None
    cache_salt: str | None = None
    request_cache_salt: str | UnsetType | None = UNSET
    """SGLang: the salt as the client sent it, where the engine added to it."""


class PlainStored(StoredMap, tag="BlockStored"):
    """A dense model's, on the GPU. The decoder checks these fields far quicker than Python would."""

    medium: Literal["GPU"] | None = None
    group_idx: Literal[0] | None = None
    kv_cache_spec_kind: Literal["full_attention"] | None = None


class PlainRemoved(Removed, tag="BlockRemoved"):
    medium: Literal["GPU"] | None = None
    group_idx: Literal[0] | None = None


class _StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class _PlainBatch(Struct, array_like=True, gc=False):
    time: Raw
    events: list[PlainStored | PlainRemoved]


class _MapBatch(Struct, array_like=True, gc=False):
    time: Raw
    events: list[StoredMap | Removed | Cleared]


class _ArrayBatch(Struct, array_like=True, gc=False):
    time: Raw
    events: list[_StoredArray | _RemovedArray | _ClearedArray]


class _RawBatch(Struct, array_like=True, gc=False):
    time: Raw
    events: list[Raw]


STORES = (PlainStored, StoredMap, _StoredArray)
REMOVALS = (PlainRemoved, Removed, _RemovedArray)
"""To test a type against: `isinstance` is slow on structs."""
type Event = Stored | Removed | Cleared


type Batch = tuple[list[Any], int, int]
"""The events, how many of a known type could not be read, and how many are of unknown types."""

_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError, OverflowError)
_TAGS = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_batches = (Decoder(_MapBatch), Decoder(_ArrayBatch))
_plain_first = (Decoder(_PlainBatch), *_batches)
_raw_batch = Decoder(_RawBatch)
_map_event: Decoder[Event] = Decoder(StoredMap | Removed | Cleared)
_array_event: Decoder[Event] = Decoder(_StoredArray | _RemovedArray | _ClearedArray)


def decode(payload: bytes, *, likely_plain: bool = False) -> Batch:
    try:
        for decoder in _plain_first if likely_plain else _batches:
            try:
                return decoder.decode(payload).events, 0, 0
            except _UNREADABLE:
                continue
        return _decode_each(_raw_batch.decode(payload).events)
    except _UNREADABLE:
        raise BrokenBatchError(f"{len(payload)} bytes are not a msgpack array of [time, events]") from None


def _decode_each(raw_events: list[Raw]) -> Batch:
    events = []
    broken = unknown = 0
    for raw in raw_events:
        try:
            match msgspec.msgpack.decode(raw):
                case {"type": str(tag)} | [str(tag), *_] if tag not in _TAGS:
                    unknown += 1
                case fields:
                    events.append((_map_event if isinstance(fields, dict) else _array_event).decode(raw))
        except _UNREADABLE:
            broken += 1
    return events, broken, unknown
