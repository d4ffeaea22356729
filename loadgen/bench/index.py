"""What the prefix index costs: CPU time per match, decision and event, memory, and pauses."""

import gc
import json
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count

import msgspec
import numpy as np
from pydantic import Field

from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.index.view import CacheView
from policies.jobs import Booking, Job, Outcome
from policies.keys import TOKEN_BYTES, Keys, TokenPrompt, root_key
from policies.pool import Pool
from policies.target import Target
from replica.command.options import Options, parse
from replica.events.ledger import Ledger

BLOCK = 16
SYSTEM_TOKENS = 12_288
TURN_TOKENS = 2_000
REPLY_BLOCKS = 20
SHORT_TOKENS = 256
_ROOT = root_key()

Figures = dict[str, float]


class IndexOptions(Options):
    """Measure the prefix index, in this process and in CPU time."""

    targets: int = Field(64, ge=1, description="replicas in the pool")
    blocks: int = Field(25_000, ge=1_000, description="blocks of 16 tokens in each replica's cache")
    prompt_tokens: int = Field(100_000, ge=16_000, title="TOKENS", description="length of the long prompt")
    rounds: int = Field(300, ge=2, description="samples of each timing")
    seed: int = Field(0, ge=0, description="of the made-up prompts")
    as_json: bool = Field(False, description="print the figures as one JSON object")


class _Tokens:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def take(self, tokens: int) -> bytes:
        return self._random.integers(0, 150_000, tokens, dtype="<u4").tobytes()


def _prompt(tokens: bytes) -> TokenPrompt:
    return TokenPrompt(tokens, _ROOT, len(tokens) // TOKEN_BYTES)


class _Replica:
    """Keeps a view as an engine's events and a router's placements would."""

    def __init__(self, view: CacheView, blocks: int) -> None:
        self.view = view
        self._room = blocks
        self._held: deque[Keys] = deque()
        view.configure(BLOCK, blocks * BLOCK)
        view.apply(Update(reset=True, layout=Layout(BLOCK, {0: Group(Kind.FULL)}), complete=True))

    def store(self, keys: Keys, evictable: bool = True) -> None:
        self._room -= len(keys)
        changes = []
        while self._room < 0 and self._held:
            oldest = self._held.popleft()
            self._room += len(oldest)
            changes.append(Change(0, Tier.GPU, False, oldest[::-1]))
        if evictable:
            self._held.append(keys)
        self.view.apply(Update([*changes, Change(0, Tier.GPU, True, keys)]))

    def serve(self, prompt: TokenPrompt, evictable: bool = True) -> None:
        match = self.view.match(prompt)
        placement = self.view.place(prompt, 0.0, match)
        self.store(prompt.keys(BLOCK)[match.gpu // BLOCK :], evictable)
        self.view.release(placement, 0.0, computed=True)

    def fill(self, tokens: _Tokens, system: bytes, blocks: int, prompt_tokens: int) -> None:
        self.store(_prompt(system).keys(BLOCK), evictable=False)
        for _ in range(-(-blocks * BLOCK // prompt_tokens)):
            self.serve(_prompt(system + tokens.take(prompt_tokens)))

    def turn(self, tokens: _Tokens, chat: bytes, evictable: bool) -> None:
        """Serve a chat's last turn. Its reply is stored a block at a time, among other requests' blocks."""
        asked = _prompt(chat[: -REPLY_BLOCKS * BLOCK * TOKEN_BYTES])
        self.serve(asked, evictable)
        keys = _prompt(chat).keys(BLOCK)
        for at in range(len(keys) - REPLY_BLOCKS, len(keys)):
            self.store(_prompt(tokens.take(BLOCK)).keys(BLOCK))
            self.store(keys[at : at + 1], evictable)


def _micros(name: str, prompts: Iterator[TokenPrompt], work: Callable[[TokenPrompt], object]) -> Figures:
    samples = []
    for prompt in prompts:
        start = time.thread_time_ns()
        work(prompt)
        samples.append((time.thread_time_ns() - start) / 1e3)
    return {f"{name}, p{share} (us)": float(np.percentile(samples, share)) for share in (50, 99)}


def routing(options: IndexOptions) -> Figures:
    tokens = _Tokens(options.seed)
    system = tokens.take(SYSTEM_TOKENS)
    chat = system
    pool = Pool()
    targets = [Target(f"replica-{number}") for number in range(options.targets)]
    replicas = [_Replica(target.cache, options.blocks) for target in targets]
    views = [target.cache for target in targets]
    empty_pause = _collection_millis()
    for target, replica in zip(targets, replicas, strict=True):
        replica.fill(tokens, system, options.blocks, 4_000)
        pool.add(target, 0.0)
    while len(chat) // TOKEN_BYTES + 3 * TURN_TOKENS < options.prompt_tokens:
        chat += tokens.take(TURN_TOKENS)
        replicas[0].turn(tokens, chat, evictable=False)
    clock = count(1)

    def later_turns(keyed: bool = False) -> Iterator[TokenPrompt]:
        for _ in range(options.rounds):
            so_far = chat + tokens.take(TURN_TOKENS)
            replicas[0].turn(tokens, so_far, evictable=True)
            prompt = _prompt(so_far + tokens.take(options.prompt_tokens - len(so_far) // TOKEN_BYTES))
            if keyed:
                prompt.keys(BLOCK)
            yield prompt

    def match_all(prompt: TokenPrompt) -> None:
        for view in views:
            view.match(prompt)

    def decide(prompt: TokenPrompt) -> None:
        now = float(next(clock))
        for booking in pool.submit(Job(prompt, now), now):
            if isinstance(booking, Booking):
                pool.release(booking, Outcome.REJECTED, now)

    def keys(prompt: TokenPrompt) -> None:
        prompt.keys(BLOCK)

    figures = {"full garbage collection, added (ms)": max(_collection_millis() - empty_pause, 0.0)}
    figures |= _micros("keys of a long prompt, later turn", later_turns(), keys)
    figures |= _micros("match on all targets", later_turns(keyed=True), match_all)
    figures |= _micros("decision and release, with keys", later_turns(), decide)
    for replica in replicas[1:]:
        replica.serve(_prompt(chat))
    figures |= _micros("match when all targets hold it", later_turns(keyed=True), match_all)
    unseen = (_prompt(tokens.take(options.prompt_tokens)) for _ in range(options.rounds))
    return figures | _micros("keys of a long prompt, never seen", unseen, keys)


def short_prompts(options: IndexOptions) -> Figures:
    """Means for a 1 KB prompt whose first half is shared, on a full cache."""
    tokens = _Tokens(options.seed)
    system = tokens.take(SHORT_TOKENS // 2)
    replica = _Replica(CacheView(), options.blocks)
    replica.fill(tokens, system, options.blocks, SHORT_TOKENS // 2)
    view, spent = replica.view, dict.fromkeys(("keys", "match", "place", "release"), 0)

    def lap(name: str, start: int) -> int:
        spent[name] += time.thread_time_ns() - start
        return time.thread_time_ns()

    for _ in range(options.rounds):
        prompts = [_prompt(system + tokens.take(SHORT_TOKENS // 2)) for _ in range(16)]
        start = time.thread_time_ns()
        keys = [prompt.keys(BLOCK) for prompt in prompts]
        start = lap("keys", start)
        matches = [view.match(prompt) for prompt in prompts]
        start = lap("match", start)
        placed = [view.place(prompt, 0.0, match) for prompt, match in zip(prompts, matches, strict=True)]
        lap("place", start)
        for chain in keys:
            replica.store(chain[len(chain) // 2 :])
        start = time.thread_time_ns()
        for placement in placed:
            view.release(placement, 0.0, computed=True)
        lap("release", start)
    return {f"1 KB prompt, {name} (us)": total / 16e3 / options.rounds for name, total in spent.items()}


def memory(options: IndexOptions, prompt_tokens: int) -> Figures:
    """Both layers of one view, at their largest while the cache turns over twice."""
    tokens = _Tokens(options.seed)
    system = tokens.take(SHORT_TOKENS)
    only_index = [tracemalloc.Filter(True, "*/policies/index/*"), tracemalloc.Filter(False, "*/recent.py")]
    tracemalloc.start()
    replica = _Replica(CacheView(), options.blocks)
    largest = 0
    for _ in range(6):
        replica.fill(tokens, system, options.blocks // 2, prompt_tokens)
        traces = tracemalloc.take_snapshot().filter_traces(only_index).traces
        largest = max(largest, sum(trace.size for trace in traces))
    tracemalloc.stop()
    return {f"bytes a block, prompts of {prompt_tokens} tokens": largest / options.blocks}


def _batches(options: IndexOptions, per_store: int, stores: int) -> Iterator[bytes]:
    """As vLLM sends them from a full cache: a removal for each block, then the store that caused them."""
    random = np.random.default_rng(options.seed)
    held: deque[int] = deque()
    for _ in range(3 * options.blocks // (per_store * stores)):
        events = []
        for _ in range(stores):
            hashes = random.integers(0, 1 << 64, per_store, dtype=np.uint64).tolist()
            parent = held[-1] if held else None
            held.extend(hashes)
            where = {"medium": "GPU", "group_idx": 0}
            while len(held) > options.blocks:
                events.append({"type": "BlockRemoved", "block_hashes": [held.popleft()], **where})
            stored = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent}
            stored |= {
                "token_ids": random.integers(0, 150_000, per_store * BLOCK).tolist(),
                "block_size": BLOCK,
            }
            events.append(
                stored | where | {"extra_keys": [None] * per_store, "kv_cache_spec_kind": "full_attention"}
            )
        yield msgspec.msgpack.encode([0.0, events, 0])


def events(options: IndexOptions, name: str, per_store: int, stores: int) -> Figures:
    ledger, view = Ledger(), CacheView()
    view.apply(ledger.clear(complete=True))
    in_ledger = in_view = longest = 0
    for payload in _batches(options, per_store, stores):
        start = time.thread_time_ns()
        update = ledger.apply(payload)
        middle = time.thread_time_ns()
        view.apply(update)
        end = time.thread_time_ns()
        in_ledger, in_view, longest = (
            in_ledger + middle - start,
            in_view + end - middle,
            max(longest, end - start),
        )
    blocks = ledger.counters.stored + ledger.counters.removed
    return {
        f"{name}: block events a second, ledger and view": blocks * 1e9 / (in_ledger + in_view),
        f"{name}: block events a second, view alone": blocks * 1e9 / in_view,
        f"{name}: longest batch (ms)": longest / 1e6,
    }


def _collection_millis() -> float:
    gc.collect()
    start = time.thread_time_ns()
    gc.collect()
    return (time.thread_time_ns() - start) / 1e6


def main(argv: Sequence[str], prog: str) -> int:
    options = parse(IndexOptions, argv, prog)
    figures = routing(options) | short_prompts(options)
    figures |= memory(options, 4_000) | memory(options, SHORT_TOKENS)
    figures |= events(options, "prefill", 512, 1) | events(options, "decode", 1, 8)
    if options.as_json:
        print(json.dumps(figures))
        return 0
    print(f"{options.targets} targets of {options.blocks:,} blocks")
    print(f"The long prompt has {options.prompt_tokens:,} tokens; all hold its first {SYSTEM_TOKENS:,}")
    for name, value in figures.items():
        print(f"{name:<56}{value:>14,.{0 if value >= 100 else 1}f}")
    return 0
