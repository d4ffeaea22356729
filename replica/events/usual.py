"""A short way through the ledger for the events that come one block at a time, which are nearly all.

They are the GPU's removals, and the stores from decoding: a plain block that follows a known one.
"""

import struct
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_64_intdigest

from replica.events.counters import Counters
from replica.events.shapes import REMOVALS, STORES, Stored
from replica.events.shelf import Shelf

_SHAPES = frozenset(STORES + REMOVALS)
_NO_EXTRAS = ([None], None)


class Usual:
    """Holds while no hash waits for a key and there is no look-ahead."""

    def __init__(self, like: Stored, shelf: Shelf) -> None:
        """`like` is an attention event that went to `shelf` the long way."""
        self._like = like.medium, like.group_idx, like.kv_cache_spec_kind, like.block_size
        self._shelf = shelf
        self._pack = struct.Struct(f"<{like.block_size}I").pack

    def take(self, events: Iterator[Any], counters: Counters) -> Any:
        """Apply events until one is of another kind, and return that one; None at their end."""
        medium, group, kind, size = self._like
        shelf, came, gone = self._shelf, self._shelf.came, self._shelf.gone
        stored = removed = 0
        for event in events:
            shape = type(event)
            if shape not in _SHAPES or event.medium != medium or event.group_idx != group:
                break
            try:
                (engine_hash,) = event.block_hashes
                if engine_hash in came:
                    break
                if shape in REMOVALS:
                    gone.append(engine_hash)
                    removed += 1
                    continue
                parent = event.parent_block_hash
                if (
                    parent is None
                    or event.block_size != size
                    or event.kv_cache_spec_kind != kind
                    or event.extra_keys not in _NO_EXTRAS
                    or not (parent_key := came.get(parent) or shelf.key(parent))
                ):
                    break
                came[engine_hash] = xxh3_64_intdigest(self._pack(*event.token_ids), parent_key)
                stored += 1
            except (ValueError, TypeError, struct.error):
                break
        else:
            event = None
        counters.stored += stored
        counters.removed += removed
        return event
