from random import Random

import pytest

from policies.index.view import Match, Placement
from policies.jobs import Booking, Job
from policies.keys import TokenPrompt
from policies.misses.ledger import Ledger, Look
from policies.misses.memory import Kept, Likeness, Mark
from policies.misses.report import report
from policies.misses.sampler import Sampler
from policies.target import Target

TARGET = Target("http://a")


def booking(length, match, cached=None, exact=True):
    job = Job(TokenPrompt(bytes(4 * length), 0, length * exact), 0.0)
    new = length - match.cached
    return Booking(job, TARGET, match, Placement(), 0.0, new, cached_tokens=cached, work=new / 100)


def look(elsewhere=0, shared=0, blocks=0, exactly=0, changed=0):
    return Look(elsewhere, elsewhere, shared, Likeness(Mark(kept=Kept(0)), blocks, exactly, changed, 0, b""))


def outcomes(*requests):
    ledger = Ledger(0)
    for request in requests:
        ledger.count(*request)
    ledger.settle(0)
    return dict(+ledger.tokens)


def test_one_prompt_is_cut_at_each_mark():
    assert outcomes((booking(1000, Match(96, 64, 48), 176), 1000, look(320, 352, 480, 485))) == {
        "gpu": 96,
        "host": 64,
        "disk": 16,
        "index_wrong": 32,
        "routed_away": 112,
        "block_rounding": 32 + 5,
        "evicted": 128,
        "new_content": 515,
    }


def test_a_hit_estimated_from_text_is_given_slack_but_a_miss_is_not():
    assert outcomes((booking(1000, Match(800), 560, exact=False), 750, look(0, 800, 800, 800))) == {
        "gpu": 560,
        "new_content": 190,
    }
    assert outcomes((booking(1000, Match(800), 0, exact=False), 750, None))["index_wrong"] == 600


def test_the_parts_add_up_whatever_is_reported_and_however_few_are_looked_at():
    random, ledger, total = Random(2), Ledger(0), 0
    for now in range(2000):
        length = random.randint(1, 3000)
        match = Match(*(random.randrange(length) // 4 for _ in range(4)))
        reported = random.choice((None, length, random.randint(1, 4000)))
        cached = random.choice((None, match.cached, random.randint(0, 5000)))
        seen = random.choice((None, None, look(*(random.randrange(length) for _ in range(5)))))
        ledger.count(booking(length, match, cached, random.random() < 0.5), reported, seen)
        total += reported or length
        if now % 7 == 0:
            before = ledger.tokens.copy()
            ledger.settle(now)
            assert ledger.tokens >= before
            assert ledger.tokens.total() == total


def test_a_cause_that_was_fixed_leaves_the_window():
    ledger = Ledger(0)
    for now in range(0, 2000, 5):
        evicted = now < 1000
        ledger.count(booking(1000, Match(0 if evicted else 800)), None, look(blocks=800))
        ledger.settle(now)
    recent, longer = (report({"m": ledger}, 2, secs, 2000, show_text=False) for secs in (900, 3600))
    assert (recent["causes"], recent["hit_rate"]) == ([], 0.8)
    assert (longer["alarms"], longer["hit_rate"], longer["possible_hit_rate"]) == (["evicted"], 0.4, 0.8)
    assert longer["causes"][0]["gpu_seconds"] == pytest.approx(200 * 8)


def sampled(sampler, secs, per_second, request_secs):
    """The share of the CPU time that went on looks of 0.2 ms, and the rate in each second."""
    random, spent, rates = Random(1), 0.0, []
    for _ in range(secs):
        for _ in range(per_second):
            if sampler.credit <= 0:
                sampler.passed += 1
            elif random.getrandbits(64) < sampler.threshold:
                sampler.charge(2e-4)
                spent += 2e-4
        sampler.tick(1, per_second * request_secs)
        rates.append(sampler.rate)
    return spent / (secs * per_second * request_secs), rates


@pytest.mark.parametrize(("per_second", "share"), [(20, 0.03), (200, 0.03), (2000, 0.003)])
def test_at_any_load_looks_take_a_small_share_of_the_cpu_at_a_steady_rate(per_second, share):
    sampler = Sampler(0.03)
    assert sampled(sampler, 10, 5, 5e-4)[1] == [1] * 10
    sampled(sampler, 60, per_second, 5e-4)
    spent, rates = sampled(sampler, 60, per_second, 5e-4)
    assert spent == pytest.approx(share, rel=0.25)
    assert max(rates) < 4 * min(rates)


def test_the_sampler_returns_to_every_request_once_it_can_afford_them():
    sampler = Sampler(0.03)
    assert sampled(sampler, 20, 2000, 5e-4)[1][-1] < 0.05
    assert sampled(sampler, 60, 5, 0.01)[1][-1] == 1
