import random
from array import array

import pytest

from policies.index.keyset import KeySet


@pytest.mark.parametrize("seed", range(4))
def test_behaves_as_a_set(seed):
    draw = random.Random(seed)
    chains = [array("Q", [draw.getrandbits(64) for _ in range(size)]) for size in (3, 40, 300, 1500)]
    chains.append(chains[2][:100] + array("Q", [draw.getrandbits(64) for _ in range(100)]))
    keys, plain = KeySet(), set()
    for _ in range(150):
        chain = draw.choice(chains)
        start = draw.choice([0, draw.randrange(len(chain))])
        part = chain[start : start + draw.choice([1, 5, 2000])]
        if draw.random() < 0.6:
            keys.add(draw.choice([part, part[::-1], part + part]))
            plain.update(part)
        else:
            keys.discard(part)
            plain.difference_update(part)
        for chain in chains:
            start, stop = sorted([draw.choice([0, draw.randrange(len(chain))]), draw.randint(0, len(chain))])
            span = range(start, stop)
            reach = next((i for i in span if chain[i] not in plain), stop)
            for guess in (0, 3, 40, 100, 300, reach):
                assert keys.reach(chain, start, stop, guess) == reach
            assert keys.last(chain, start, stop) == next(
                (i + 1 for i in span[::-1] if chain[i] in plain), start
            )
        assert keys.size == len(plain)
    keys.check_integrity()


def test_a_scattered_chain_survives_being_gathered():
    draw = random.Random(0)
    chain = array("Q", [draw.getrandbits(64) for _ in range(1400)])
    keys = KeySet()
    keys.add(chain[::-1])
    assert [keys.reach(chain, 0, 1400) for _ in range(3)] == [1400] * 3
    keys.check_integrity()
    keys.discard(chain[700:701])
    assert keys.reach(chain, 0, 1400) == 700
    assert keys.reach(chain, 701, 1400) == 1400


@pytest.mark.parametrize("gone", [0, 63, 64, 299, 300, 599])
@pytest.mark.parametrize("others", [0, 5000])
def test_a_prefix_found_whole_is_checked_again_after_a_removal(gone, others):
    chain, keys = array("Q", range(1000, 1600)), KeySet()
    for part in (chain[:300], array("Q", range(5000, 5500)), chain[300:]):
        keys.add(part)
    assert [keys.reach(chain, 0, 600, guess) for guess in (300, 600, 600)] == [600] * 3
    for key in range(10_000, 10_000 + others, 100):  # the log is swept, and the chain moves
        keys.add(passing := array("Q", range(key, key + 100)))
        keys.discard(passing)
    keys.discard(chain[gone : gone + 1])
    assert [keys.reach(chain, 0, 600, guess) for guess in (300, 600)] == [gone] * 2


def test_a_prefix_is_found_whole_though_its_first_blocks_came_with_other_prompts():
    chain, keys = array("Q", range(1000, 4000)), KeySet()
    for number, part in enumerate((chain[:1], chain[1:2], chain[2:9], chain[9:800]), 1):
        keys.add(part + array("Q", [number]))
    assert keys.reach(chain, 0, 3000, 800) == 800
    assert chain[799] in keys.whole


@pytest.mark.parametrize("reply", [5, 30, 100])
@pytest.mark.parametrize("guess", [0, 900])
def test_a_reply_that_came_a_block_at_a_time_is_followed_to_its_first_gap(reply, guess):
    chain, keys = array("Q", range(1000, 2000)), KeySet()
    keys.add(chain[:300])
    for at in range(300, 300 + reply):
        keys.add(array("Q", [at, chain[at]]))
    keys.add(chain[300 + reply : 900])
    assert [keys.reach(chain, 0, 1000, guess) for _ in range(2)] == [900] * 2
    keys.discard(chain[298 + reply : 299 + reply])
    assert keys.reach(chain, 0, 1000, guess) == 298 + reply


def test_only_so_many_prefixes_are_remembered_as_whole():
    chain, keys = array("Q", range(1000, 2000)), KeySet()
    keys.add(chain)
    for stop in range(1, 1001):
        assert keys.reach(chain, 0, stop, stop - 1) == stop
        assert len(keys.whole) < 200
    keys.discard(chain[:1])
    assert keys.reach(chain, 0, 1000, 1000) == 0
