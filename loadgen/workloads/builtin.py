"""Workloads that need no data. Each sends 19 to 47 prompt tokens per output token."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from random import Random
from typing import NamedTuple

from loadgen.workloads.base import Request
from loadgen.workloads.pieces import listed, piece_id

type _Piece = tuple[int, int]


class Builtin(NamedTuple):
    session: Callable[[Random], Iterator[Request]]
    """The requests of one visit; `time` is the pause before each."""
    rate: float
    users: int
    closed: bool
    """Whether `users` is the default load, rather than `rate`."""
    requests: int
    turn_gap: float = 0.0
    """In an open loop, the mean time between two requests of a session."""
    ramp: float = 5.0
    """Users start within this many seconds."""


def _new(random: Random, least: int, most: int) -> _Piece:
    return random.getrandbits(64), random.randint(least, most)


@cache
def _zipf_weights(count: int, exponent: float) -> list[float]:
    return list(accumulate(rank**-exponent for rank in range(1, count + 1)))


def _popular(random: Random, count: int, exponent: float) -> int:
    return random.choices(range(count), cum_weights=_zipf_weights(count, exponent))[0]


def _request(random: Random, prompt: list[_Piece], output: int, mean_pause: float = 5) -> Request:
    return Request(*listed(prompt), output, time=random.expovariate(1 / mean_pause))


def _shared_prompt(random: Random) -> Iterator[Request]:
    yield _request(random, [(piece_id("system"), 4000), _new(random, 16, 48)], random.randint(90, 210))


def _tenants(random: Random) -> Iterator[Request]:
    prompt = [(piece_id("tenant", _popular(random, 240, 0.7)), 8192), _new(random, 513, 1023)]
    yield _request(random, prompt, random.randint(50, 350))


def _chat(random: Random) -> Iterator[Request]:
    prompt = [(piece_id("chat"), 1024)]
    for _ in range(random.randint(4, 12)):
        prompt.append(_new(random, 200, 1400))
        reply = _new(random, 100, 300)
        yield _request(random, prompt, reply[1], mean_pause=10)
        prompt.append(reply)


def _rag(random: Random) -> Iterator[Request]:
    """Questions on one topic retrieve the same best passages, then others that no prefix cache can reuse."""
    topic = _popular(random, 400, 0.9)
    best = [(piece_id("passage", topic, rank), 512) for rank in range(random.randint(3, 6))]
    others = [(piece_id("passage", random.randrange(400), 0), 512) for _ in range(8 - len(best))]
    prompt = [(piece_id("rag"), 512), *best, *others, _new(random, 20, 120)]
    yield _request(random, prompt, random.randint(80, 220))


def _documents(random: Random) -> Iterator[Request]:
    prompt = [(piece_id("reader"), 256), _new(random, 8000, 16000)]
    for _ in range(4):
        yield _request(random, [*prompt, _new(random, 20, 120)], random.randint(200, 500), mean_pause=10)


def _agents(random: Random) -> Iterator[Request]:
    """Each step adds the last reply and a tool's output. Most tools are quick; some wait for a person."""
    prompt = [(piece_id("tools"), 4096), _new(random, 1000, 4000)]
    for _ in range(random.randint(8, 24)):
        reply = _new(random, 100, 700)
        yield _request(random, prompt, reply[1], mean_pause=30 if random.random() < 0.15 else 3)
        prompt += [reply, (random.getrandbits(64), min(8000, 1 + int(random.lognormvariate(6, 1))))]


def _unique(random: Random) -> Iterator[Request]:
    yield _request(random, [_new(random, 2000, 6000)], random.randint(64, 192))


BUILTINS = {
    "shared-prompt": Builtin(_shared_prompt, rate=10, users=100, closed=True, requests=1000),
    "tenants": Builtin(_tenants, rate=6, users=32, closed=False, requests=4000),
    "chat": Builtin(_chat, rate=6, users=100, closed=False, requests=2000, turn_gap=15, ramp=10),
    "rag": Builtin(_rag, rate=6, users=32, closed=False, requests=2000),
    "documents": Builtin(_documents, rate=3, users=32, closed=False, requests=1000, turn_gap=20, ramp=10),
    "agents": Builtin(_agents, rate=4, users=64, closed=True, requests=2000, turn_gap=15, ramp=20),
    "unique": Builtin(_unique, rate=6, users=32, closed=False, requests=1000),
}
