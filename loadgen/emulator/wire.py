"""The engine model's cache events, as vLLM 0.36 encodes them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from loadgen.emulator.generation import Generation
from loadgen.engine.blocks import CacheEvent
from policies.index.updates import Tier

_MEDIA = {Tier.GPU: "GPU", Tier.HOST: "CPU", Tier.DISK: "STORAGE"}


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[list[str] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[int]
    medium: str
    group_idx: int


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


def to_wire(event: CacheEvent, block_size: int, state_groups: int) -> Iterator[Any]:
    """The groups are those of `Profile.layout`."""
    medium = _MEDIA[event.tier]
    for group in range(state_groups) if event.state else (state_groups,):
        if not event.stored:
            yield from [BlockRemoved([key], medium, group) for key in reversed(event.keys)]
        elif event.tier is Tier.GPU:
            yield _stored(event, event.start, event.end, block_size, group)
        elif event.state:
            # The offloading connector describes attention blocks only.
            yield BlockStored(event.keys.tolist(), None, [], 0, None, medium, None, group_idx=group)
        else:
            yield from [_stored(event, at, at + 1, block_size, group) for at in range(event.start, event.end)]


def _stored(event: CacheEvent, start: int, end: int, block_size: int, group: int) -> BlockStored:
    generation: Generation = event.owner.handle
    keys, adapter = event.owner.keys, generation.adapter
    first = end - 1 if event.state else start
    extras: list[list[str] | None] = [[adapter] if adapter else None] * (end - first)
    if generation.salt and first == 0:
        extras[0] = [*(extras[0] or ()), generation.salt]
    return BlockStored(
        block_hashes=keys[first:end].tolist(),
        parent_block_hash=keys[start - 1] if start else None,
        token_ids=memoryview(generation.tokens).cast("I")[start * block_size : end * block_size].tolist(),
        block_size=block_size,
        lora_id=1 if adapter else None,
        medium=_MEDIA[event.tier],
        lora_name=adapter,
        extra_keys=extras if event.tier is Tier.GPU or any(extras) else None,
        group_idx=group,
        kv_cache_spec_kind="mamba" if event.state else "full_attention",
    )
