"""What the prefix index costs: CPU time per match, decision and event, memory, and pauses."""

import gc
import json
import time
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, cycle

import numpy as np
from pydantic import Field

from loadgen.bench.index_events import BLOCK, Figures, events
from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.index.view import CacheView, match_all
from policies.jobs import Booking, Decision, Job, Outcome
from policies.keys import TOKEN_BYTES, Keys, TokenPrompt, root_key
from policies.pool import Pool, Tuning
from policies.target import Target
from replica.command.options import Options, parse

SYSTEM_TOKENS = 12_288
TURN_TOKENS = 2_000
OTHERS_TOKENS = 16_000
REPLY_BLOCKS = 20
SHORT_TOKENS = 256
TOKENS_PER_SEC = 10_000
_ROOT = root_key()


class IndexOptions(Options):
    """Measure the prefix index, in this process and in CPU time."""

    targets: int = Field(64, ge=1, description="replicas in the pool")
    blocks: int = Field(25_000, ge=1_000, description="blocks of 16 tokens in each replica's cache")
    prompt_tokens: int = Field(100_000, ge=16_000, title="TOKENS", description="length of the long prompt")
    held: int = Field(1_000, ge=1, description="requests waiting in the overloaded pool")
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


class _Timer:
    """CPU time of each `with` block."""

    def __init__(self) -> None:
        self._micros: list[float] = []

    def __enter__(self) -> None:
        self._start = time.thread_time_ns()

    def __exit__(self, *_: object) -> None:
        self._micros.append((time.thread_time_ns() - self._start) / 1e3)

    def figures(self, name: str) -> Figures:
        return {f"{name}, p{share} (us)": float(np.percentile(self._micros, share)) for share in (50, 99)}


def _micros(name: str, prompts: Iterator[TokenPrompt], work: Callable[[TokenPrompt], object]) -> Figures:
    timer = _Timer()
    for prompt in prompts:
        with timer:
            work(prompt)
    return timer.figures(name)


class _Engines:
    """Prefill what a pool books, each target in order at a steady speed. A reply is one token."""

    def __init__(self, pool: Pool) -> None:
        self.now = 0.0
        self.polls = _Timer()
        self._pool = pool
        self._free_at: dict[Target, float] = {}
        self._running: list[tuple[float, int, Booking]] = []

    def take(self, decisions: list[Decision]) -> None:
        for booking in decisions:
            if isinstance(booking, Booking):
                start = max(self._free_at.get(booking.target, 0.0), self.now)
                self._free_at[booking.target] = start + booking.new_tokens / TOKENS_PER_SEC
                heappush(self._running, (self._free_at[booking.target], booking.id, booking))

    def step(self) -> None:
        """Go on to the next end of a request, or to the pool's own wake-up."""
        pool, running = self._pool, self._running
        if running and (pool.wake_at is None or running[0][0] <= pool.wake_at):
            self.now, _, booking = heappop(running)
            booking.output_tokens = 1
            pool.first_output(booking, self.now)
            pool.release(booking, Outcome.SERVED, self.now)
        else:
            self.now = max(self.now, pool.wake_at or 0.0)
        with self.polls:
            decisions = pool.poll(self.now)
        self.take(decisions)


def _decisions(name: str, pool: Pool, prompts: Iterator[TokenPrompt], clock: Iterator[float]) -> Figures:
    """All of `Pool.submit` on an idle pool, with the prompt's keys."""
    timer = _Timer()
    for prompt, now in zip(prompts, clock, strict=False):
        with timer:
            (booking,) = pool.submit(Job(prompt, now), now)
        assert isinstance(booking, Booking)
        pool.release(booking, Outcome.REJECTED, now)
    return timer.figures(f"decision, {name}")


def _overloaded(
    pool: Pool, held: int, others: Callable[[], TokenPrompt], prompts: Iterator[TokenPrompt], now: float
) -> Figures:
    """Decisions while `held` other requests wait, and the rounds that hand those out."""
    engines, timer = _Engines(pool), _Timer()
    engines.now = now

    def submit_other() -> None:
        engines.take(pool.submit(Job(others(), engines.now), engines.now))

    for _ in range(8 * len(pool.targets)):  # nothing is held until speeds have been measured
        submit_other()
        submit_other()
        engines.step()
    for prompt in prompts:
        for _ in range(10 * held + 1000):
            if pool.held >= held:
                break
            submit_other()
        else:
            raise RuntimeError(f"the pool would hold only {pool.held} requests")
        job = Job(prompt, engines.now)
        with timer:
            decisions = pool.submit(job, engines.now)
        pool.withdraw(job)
        for booking in [one for one in decisions if one.job is job]:
            decisions.remove(booking)
            if isinstance(booking, Booking):
                pool.release(booking, Outcome.REJECTED, engines.now)
        engines.take(decisions)
        for _ in range(4):
            engines.step()
    return timer.figures("decision, later turn, with requests held") | engines.polls.figures(
        "a round of those"
    )


def routing(options: IndexOptions) -> Figures:
    tokens = _Tokens(options.seed)
    system = tokens.take(SYSTEM_TOKENS)
    chat = system
    pool = Pool(tuning=Tuning(max_hold_secs=3600))
    targets = [Target(f"replica-{number}") for number in range(options.targets)]
    replicas = [_Replica(target.cache, options.blocks) for target in targets]
    empty_pause = _collection_millis()
    for target, replica in zip(targets, replicas, strict=True):
        replica.fill(tokens, system, options.blocks, 4_000)
        pool.add(target, 0.0)
    while len(chat) // TOKEN_BYTES + 3 * TURN_TOKENS < options.prompt_tokens:
        chat += tokens.take(TURN_TOKENS)
        replicas[0].turn(tokens, chat, evictable=False)
    clock, in_turn = count(1.0), cycle(replicas)

    def rounds() -> Iterator[None]:
        """Caches turn over meanwhile, so that no index can live off what it has worked out before."""
        for _ in range(options.rounds):
            next(in_turn).serve(_prompt(system + tokens.take(OTHERS_TOKENS)))
            yield

    def later_turns(keyed: bool = False) -> Iterator[TokenPrompt]:
        for _ in rounds():
            so_far = chat + tokens.take(TURN_TOKENS)
            replicas[0].turn(tokens, so_far, evictable=True)
            prompt = _prompt(so_far + tokens.take(options.prompt_tokens - len(so_far) // TOKEN_BYTES))
            if keyed:
                prompt.keys(BLOCK)
            yield prompt

    def first_turns() -> Iterator[TokenPrompt]:
        for _ in rounds():
            yield _prompt(system + tokens.take(options.prompt_tokens - SYSTEM_TOKENS))

    def match(prompt: TokenPrompt) -> None:
        match_all(targets, prompt)

    def keys(prompt: TokenPrompt) -> None:
        prompt.keys(BLOCK)

    figures = {"full garbage collection, added (ms)": max(_collection_millis() - empty_pause, 0.0)}
    gc.freeze()  # as the router does once it has started
    figures |= _micros("keys, later turn", later_turns(), keys)
    figures |= _micros("keys, first turn", first_turns(), keys)
    figures |= _micros("match on all targets", later_turns(keyed=True), match)
    figures |= _decisions("later turn", pool, later_turns(), clock)
    figures |= _decisions("first turn", pool, first_turns(), clock)
    figures |= _overloaded(
        pool, options.held, lambda: _prompt(system + tokens.take(TURN_TOKENS)), later_turns(), next(clock)
    )
    for replica in replicas[1:]:
        replica.serve(_prompt(chat), evictable=False)
    return figures | _micros("match when all targets hold it", later_turns(keyed=True), match)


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


def _collection_millis() -> float:
    gc.collect()
    start = time.thread_time_ns()
    gc.collect()
    return (time.thread_time_ns() - start) / 1e6


def main(argv: Sequence[str], prog: str) -> int:
    options = parse(IndexOptions, argv, prog)
    figures = routing(options) | short_prompts(options)
    figures |= memory(options, 4_000) | memory(options, SHORT_TOKENS)
    figures |= events(options.blocks, options.seed)
    if options.as_json:
        print(json.dumps(figures))
        return 0
    print(f"{options.targets} targets of {options.blocks:,} blocks")
    print(f"The long prompt has {options.prompt_tokens:,} tokens; all hold its first {SYSTEM_TOKENS:,}")
    print(f"A decision is all of Pool.submit, with the keys. Overloaded, the pool holds {options.held:,}")
    for name, value in figures.items():
        print(f"{name:<62}{value:>14,.{0 if value >= 100 else 1}f}")
    return 0
