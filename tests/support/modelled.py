"""Drives the engine model by hand, with prompts of real tokens."""

from array import array
from math import inf
from random import Random
from typing import NamedTuple

from loadgen.engine.profile import Timing, load_profile
from loadgen.engine.sequence import Sequence
from policies.keys import chain, root_key

OUTPUT_TOKEN = 7


class Arrival(NamedTuple):
    time: float
    tokens: list[int]
    outputs: int = 1
    salt: str | None = None


def toy_profile(**changes):
    """Every step takes one second, so that times count steps."""
    toy = {"blocks": 64, "token_budget": 64, "timing": Timing(step=1, token=0), "async_scheduling": False}
    return load_profile("dense-8b").but(**toy | changes)


def sequence_for(arrival, block_size):
    packed = array("I", arrival.tokens + [OUTPUT_TOKEN] * arrival.outputs).tobytes()
    return Sequence(
        chain(root_key(salt=arrival.salt), packed, block_size), len(arrival.tokens), arrival.outputs
    )


def play(engine, arrivals, each=None):
    """Returns each arrival's sequence, with the time that it finished as its `handle`."""
    sequences = []

    def run_until(time):
        while (now := engine.next_at) < time:
            progress = engine.advance()
            for sequence in progress.finished:
                sequence.handle = now
            if each:
                each(now, progress)

    for arrival in arrivals:
        run_until(arrival.time)
        sequences.append(sequence_for(arrival, engine.profile.block_size))
        engine.submit(sequences[-1], arrival.time)
    run_until(inf)
    return sequences


def branching_traffic(seed, count, gap, longest_reply=40):
    """Prompts that repeat, extend or branch from earlier ones, up to `gap` seconds apart."""
    random, arrivals, time = Random(seed), [], 0
    for _ in range(count):
        tokens = []
        if arrivals and random.random() < 0.8:
            earlier = random.choice(arrivals[-8:])
            # A reply can be quoted only once it has ended.
            whole = earlier.tokens + [OUTPUT_TOKEN] * earlier.outputs * (gap > 2 * longest_reply)
            tokens = random.choice((earlier.tokens, whole, whole, whole[: random.randrange(len(whole))]))[
                :300
            ]
        tokens = tokens + random.choices(range(10, 1000), k=random.choice((0, 16, random.randrange(1, 120))))
        time += random.randint(gap // 2, gap)
        arrivals.append(Arrival(time, tokens or [1], random.randint(1, longest_reply)))
    return arrivals
