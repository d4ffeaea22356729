"""What an engine's events cost in the ledger and the view."""

import gc
import sys
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from policies.index.view import CacheView
from replica.events.ledger import Ledger

BLOCK = 16
PREFILL_BLOCKS = 512
SEQUENCES = 128
BACKLOG = 64
"""Decoding batches that a subscriber reads in one turn of its loop, when as many are waiting."""

Figures = dict[str, float]


def engine_step(hashes: list[int], parent: int | None, tokens: list[int], evicted: list[int]) -> list[Any]:
    """As vLLM sends a store from a full cache: after one removal for each block that it replaced."""
    removals = [
        {"type": "BlockRemoved", "block_hashes": [one], "medium": "GPU", "group_idx": 0} for one in evicted
    ]
    store = {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(hashes),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    return [*removals, store]


def _batches(blocks: int, seed: int, per_store: int, sequences: int) -> Iterator[bytes]:
    """Each of the sequences fills a store's blocks in turn, one in `BLOCK` of them at each step."""
    random = np.random.default_rng(seed)
    held: deque[int] = deque()
    latest: deque[int | None] = deque([None] * sequences)
    while True:
        events = []
        for _ in range(max(sequences // BLOCK, 1)):
            hashes = random.integers(0, 1 << 64, per_store, dtype=np.uint64).tolist()
            tokens = random.integers(0, 150_000, per_store * BLOCK).tolist()
            held += hashes
            evicted = [held.popleft() for _ in range(len(held) - blocks)]
            events += engine_step(hashes, latest.popleft(), tokens, evicted)
            latest.append(hashes[-1])
        yield msgspec.msgpack.encode([0.0, events, 0])


def _run(
    name: str, ledger: Ledger, view: CacheView, batches: Iterator[bytes], group: int, blocks: int
) -> Figures:
    """Until the cache has turned over once."""
    counters = ledger.counters
    before, last = counters.stored + counters.removed, counters.stored + blocks
    in_ledger = in_view = longest = 0
    while counters.stored < last:
        payloads = list(islice(batches, group))
        start = time.thread_time_ns()
        for payload in payloads:
            ledger.read(payload)
        update = ledger.settle()
        middle = time.thread_time_ns()
        view.apply(update)
        end = time.thread_time_ns()
        in_ledger += middle - start
        in_view += end - middle
        longest = max(longest, end - start)
    events = counters.stored + counters.removed - before
    return {
        f"{name}: block events a second, ledger and view": events * 1e9 / (in_ledger + in_view),
        f"{name}: block events a second, view alone": events * 1e9 / in_view,
        f"{name}: longest update (ms)": longest / 1e6,
    }


def events(blocks: int, seed: int) -> Figures:
    """Each rate is of a full cache."""
    figures: Figures = {}
    largest = 0
    for name, per_store, sequences, group in (
        ("prefill", PREFILL_BLOCKS, 1, 1),
        ("decode", 1, SEQUENCES, BACKLOG),
        ("decode, no backlog", 1, SEQUENCES, 1),
    ):
        ledger, view, batches = Ledger(), CacheView(), _batches(blocks, seed, per_store, sequences)
        view.apply(ledger.clear(complete=True))
        filling = _run(name, ledger, view, batches, group, blocks)
        figures |= _run(name, ledger, view, batches, group, blocks)
        longest = f"{name}: longest update (ms)"
        figures[longest] = max(figures[longest], filling[longest])
        for _ in range(8 if per_store > 1 else 0):
            _run(name, ledger, view, batches, group, blocks // 16)
            largest = max(largest, _bytes(ledger))
    return figures | {"bytes a block, ledger": largest / blocks}


def _bytes(root: object) -> int:
    seen, level = {id(root): root}, [root]
    while level := [one for one in gc.get_referents(*level) if id(one) not in seen and not callable(one)]:
        seen |= {id(one): one for one in level}
    return sum(map(sys.getsizeof, seen.values()))
