"""A short way through the ledger for the events that come one block at a time, which are nearly all.

They are the GPU's removals, and the stores from decoding: a plain block that follows a known one.
"""

import struct
from collections.abc import Iterator
from typing import Any

from policies.keys import next_key
from replica.events.counters import Counters
from replica.events.shapes import REMOVALS, STORES, PlainRemoved, PlainStored, Stored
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
        shelf, pack = self._shelf, self._pack
        plain_store, plain_removal = (None, None) if group else (PlainStored, PlainRemoved)
        came, gone, tips = shelf.came, shelf.gone, shelf.tips
        stored, removed = len(came), len(gone)
        try:
            for event in events:
                shape = type(event)
                if shape is not plain_store:
                    if shape is not plain_removal and (
                        shape not in _SHAPES or event.medium != medium or event.group_idx != group
                    ):
                        return event
                    if shape in REMOVALS:
                        (engine_hash,) = event.block_hashes
                        if engine_hash in came:
                            return event
                        gone.append(engine_hash)
                        continue
                    if event.kv_cache_spec_kind != kind:
                        return event
                if event.block_size != size or event.extra_keys not in _NO_EXTRAS:
                    return event
                (engine_hash,), parent = event.block_hashes, event.parent_block_hash
                parent_key = tips.pop(parent, 0) or (parent is not None and shelf.key(parent))
                if not parent_key or engine_hash in came:
                    return event
                came[engine_hash] = tips[engine_hash] = next_key(pack(*event.token_ids), parent_key)
        except ValueError, TypeError, struct.error:
            return event
        finally:
            counters.stored += len(came) - stored
            counters.removed += len(gone) - removed
        return None
