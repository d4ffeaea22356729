"""From a store event's tokens, adapter, salt and media to our keys."""

import struct
from array import array
from typing import Any

import msgspec

from policies.keys import TOKEN_BYTES, Keys, chain, next_key, root_key
from replica.events.shapes import Stored, StoredMap


class BadEventError(ValueError):
    """An event whose fields contradict each other."""


def read_tokens(event: Stored) -> tuple[bytes, int]:
    """The packed tokens with those that the last block looks ahead to, and how many the latter are."""
    ids = event.token_ids
    try:
        if type(ids[0]) is list:
            ids = (*[pair[0] for pair in ids], ids[-1][1])
        elif isinstance(event, StoredMap) and event.lookahead_token_ids:
            ids += tuple(event.lookahead_token_ids[-1])
        return struct.Struct(f"<{len(ids)}I").pack(*ids), len(ids) - len(event.token_ids)
    except struct.error, TypeError, LookupError:
        raise BadEventError("token ids are not unsigned 32-bit integers") from None


def keys_of(event: Stored, parent: int | None, tokens: bytes, lookahead: int) -> Keys:
    """One key for each hash. `parent` is None at the start of a prompt."""
    size = event.block_size
    adapter = event.lora_name if isinstance(event.lora_name, str) else None
    extras = event.extra_keys or []
    if parent is None:
        # Old releases give only an adapter's local number, which no request can name.
        unnamed = f"\0{event.lora_id}" if event.lora_id else None
        parent = root_key(adapter or unnamed, _salt(event, adapter))
    if extras.count([adapter] if adapter else None) == len(extras):
        return chain(parent, tokens, size, lookahead)

    # Media tokens are placeholders, so the content's id goes into the chain at each block that has some.
    keys = array("Q")
    step = size * TOKEN_BYTES
    for block in range(len(event.block_hashes)):
        entry = extras[block] if block < len(extras) else None
        if entry and (media := [item for item in entry if not isinstance(item, str)]):
            parent = next_key(msgspec.msgpack.encode(media), parent)
        parent = next_key(tokens[block * step : (block + 1) * step + lookahead * TOKEN_BYTES], parent)
        keys.append(parent)
    return keys


def _salt(event: Stored, adapter: str | None) -> str | None:
    if isinstance(event, StoredMap):
        if event.request_cache_salt is not msgspec.UNSET:
            return event.request_cache_salt or None
        if event.cache_salt:
            return event.cache_salt
    # vLLM lists the adapter, media pairs, the salt and embedding digests, in that order and untagged.
    entry: list[Any] = (event.extra_keys[0] if event.extra_keys else None) or []
    if adapter and entry[:1] == [adapter]:
        entry = entry[1:]
    return next((item for item in reversed(entry) if isinstance(item, str)), None)
