import random
from array import array

import pytest

from policies.index import keylog
from policies.index.keylog import KeyLog


def words(numbers):
    return array("Q", numbers)


@pytest.mark.parametrize("seed", range(4))
def test_behaves_as_a_dict_while_it_grows_and_is_swept(seed, monkeypatch):
    monkeypatch.setattr(keylog, "_QUICK", 200)
    monkeypatch.setattr(keylog, "_SLICE", 64)
    draw, log, plain = random.Random(seed), KeyLog(), {}
    known = [0, *(draw.getrandbits(64) for _ in range(3000)), *(n << 32 for n in range(1, 30))]
    for step in range(300):
        count, adding = draw.choice([1, 7, 100, 400]), draw.random() < 0.55
        likely = [key for key in known[1:] if (key in plain) != adding]
        keys = draw.choice([draw.choices(known, k=count), draw.sample(likely, min(count, len(likely)))])
        if adding:
            values = [step * 1000 + index + 1 for index in range(len(keys))]
            pairs = enumerate(zip(keys, values, strict=True))
            left = [
                index for index, (key, value) in pairs if not key or plain.setdefault(key, value) != value
            ]
            assert log.add(words(keys), words(values)) == left
        else:
            held = [(key, value) for key in keys if (value := plain.pop(key, 0))]
            assert list(zip(*log.pop(words(keys)), strict=True)) == held
        assert log.size == len(plain)
    log.check_integrity()
    assert dict(zip(*log.items(), strict=True)) == plain


@pytest.mark.parametrize("oldest_go", [True, False])
def test_the_log_stays_in_proportion_under_turnover(oldest_go):
    draw, log = random.Random(0), KeyLog()
    chains = []
    for _ in range(600):
        if len(chains) == 100:
            log.discard(chains.pop(0 if oldest_go else -1))
        chains.append(words(draw.getrandbits(64) for _ in range(100)))
        log.add(chains[-1], chains[-1])
        assert len(log.values) < 20_000
    assert sorted(log.items()[0]) == sorted(key for chain in chains for key in chain)


def test_the_oldest_come_first():
    log = KeyLog()
    log.add(words(range(1, 10)))
    log.discard(words([1, 2, 4]))
    assert list(log.oldest(3)) == [3, 5, 6]
