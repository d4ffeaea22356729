"""The index beside vLLM's real scheduler, on seeded traffic that queues, branches, preempts and evicts."""

import random

import pytest

from policies.index.view import CacheView
from tests.support.index import Index, prompt, serve

pytestmark = pytest.mark.vllm

ENGINES = {
    "full": {},
    "mamba": {"groups": ("mamba", "mamba", "full")},
    "mamba, every chunk": {"groups": ("mamba", "full"), "retention": None},
    "window, every block": {"groups": ("full", "window:64"), "retention": None},
    "window": {"groups": ("full", "window:64")},
    "odd window": {"groups": ("window:41", "full")},
    "mamba and window": {"groups": ("full", "mamba", "window:48")},
    "lookahead": {"lookahead": 1},
    "long lookahead": {"lookahead": 3},
    "mamba with lookahead": {"groups": ("full", "mamba"), "lookahead": 1},
}


@pytest.fixture(scope="module")
def make_oracle():
    from tests.support.scheduler_oracle import SchedulerOracle

    return SchedulerOracle


class Traffic:
    """New prompts, repeats, next turns and branches, in a few namespaces."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.seen = []

    def next(self):
        draw = self.random
        tokens, how = draw.choice(self.seen[-10:]) if self.seen and draw.random() < 0.85 else ([], {})
        if len(tokens) > 350 or draw.random() < 0.35:
            tokens = tokens[: draw.choice([draw.randrange(350), 16 * draw.randrange(20)])]
        if draw.random() < 0.1:
            how = {"salt": draw.choice([None, "a", "b"]), "adapter": draw.choice([None, "a", "b"])}
        more = draw.choice([0, 1, 16, draw.randrange(100)]) if tokens else draw.randrange(2, 200)
        return tokens + [draw.randrange(10, 5000) for _ in range(more)], how

    def remember(self, tokens, how):
        self.seen.append((list(tokens), how))


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("engine", ENGINES)
def test_events_predict_every_hit(make_oracle, engine, seed):
    oracle = make_oracle(blocks=130, budget=128, sequences=5, **ENGINES[engine])
    index, traffic = Index(), Traffic(seed)
    hits = 0
    for number in range(250):
        for _ in range(4):
            tokens, how = traffic.next()
            real = oracle.lookup(tokens, **how)
            assert index.cached(tokens, **how) == real
            hits += real > 0
        output = traffic.random.choice([1, 3, 20])
        oracle.add(str(number), tokens, output, **how)
        traffic.remember(tokens + [7] * traffic.random.choice([0, output]), how)
        for _ in range(traffic.random.randrange(12)):
            oracle.step()
        for payload in oracle.take_payloads():
            index.feed(payload)
    index.view.check_integrity()
    assert hits > 150
    assert index.ledger.counters.removed > 200
    assert index.ledger.counters.orphans == index.ledger.counters.broken_events == 0


@pytest.mark.parametrize("engine", ["full", "mamba", "window", "lookahead"])
def test_queueing_and_churn_raise_no_alarm(make_oracle, engine):
    oracle = make_oracle(blocks=56, budget=128, sequences=3, **ENGINES[engine])
    index, traffic = Index(), Traffic(3)
    view, flying, late = index.view, {}, []
    now = number = hit_counter = shortfalls = 0
    while number < 400 or flying:
        now += 0.02
        if number < 400 and len(flying) < 20:
            tokens, how = traffic.next()
            traffic.remember(tokens, how)
            request = prompt(tokens, **how)
            flying[str(number)] = (request, view.match(request), view.place(request, now))
            oracle.add(str(number), tokens, traffic.random.choice([1, 8]), **how)
            number += 1
        oracle.step()
        for payload in late:  # events come a step after the replies
            index.feed(payload)
        late = oracle.take_payloads()
        for name, (request, expected, placement) in list(flying.items()):
            if oracle.requests[name].num_output_tokens:
                view.prefilled(placement, now)
            if oracle.requests[name].is_finished():
                shortfalls += oracle.cached_tokens[name] < expected.gpu
                view.check(expected, request, oracle.cached_tokens[name], now)
                view.release(placement, now, computed=True)
                del flying[name]
        hit_counter = sum(oracle.cached_tokens.values())
        view.check_counters(hit_counter, now)
    view.check_integrity()
    assert shortfalls >= 4  # enough for an alarm, were they not put down to eviction
    assert view.trust.agreed > 100
    assert view.trust.score == 1
    assert not any(view.trust.alarms.values())


def run_alone(oracle, name, tokens, how):
    oracle.add(name, tokens, 1, **how)
    while oracle.busy:
        oracle.step()
    return oracle.cached_tokens[name]


@pytest.mark.parametrize(("groups", "share"), [(("full",), 0.97), (("mamba", "mamba", "mamba", "full"), 0.9)])
def test_placements_alone_predict_most_hits(make_oracle, groups, share):
    oracle = make_oracle(blocks=81, groups=groups)
    view, traffic = CacheView(), Traffic(4)
    view.configure(16, 80 * 16, hybrid=len(groups) > 1)
    right = 0
    for number in range(500):
        tokens, how = traffic.next()
        traffic.remember(tokens, how)
        right += view.match(prompt(tokens, **how)).cached == run_alone(oracle, str(number), tokens, how)
        serve(view, prompt(tokens, **how), number)
    assert right >= share * 500


@pytest.mark.parametrize("seed", [5, 6])
def test_hits_inside_a_block(make_oracle, seed):
    oracle = make_oracle(blocks=100, block_size=64, groups=("mamba", "full"), match_unit=16)
    index, traffic = Index(), Traffic(seed)
    index.view.configure(64, 99 * 64, hybrid=True, match_unit=16)
    right = inside = 0
    for number in range(400):
        tokens, how = traffic.next()
        traffic.remember(tokens, how)
        expected = index.cached(tokens, **how)
        placement = index.view.place(prompt(tokens, **how), number)
        real = run_alone(oracle, str(number), tokens, how)
        for payload in oracle.take_payloads():
            index.feed(payload)
        index.view.release(placement, number, computed=True)
        right += expected == real
        inside += real % 64 > 0
    assert index.view.block_size == 64
    assert inside > 100
    assert right >= 380
