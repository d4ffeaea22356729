"""Prefixes, their worth and their warm-ups, on pools driven by hand."""

from collections import Counter

import pytest

from policies.jobs import Outcome
from policies.keys import TokenPrompt
from policies.scaling import prefixes, warming
from policies.scaling.scaler import Scaler
from policies.scaling.worth import losses
from policies.target import Target
from tests.support.pools import assert_empty, finish, job, make_pool, prompt, send, taught


def cut(whole, adapter, tokens):
    return TokenPrompt(whole.tokens[: 4 * tokens], whole.root, tokens)


class Bench:
    """A pool with its scaler, and optionally another router that hears of all it does."""

    def __init__(self, targets=2, capacity=1_000_000, cut=cut):
        self.pool = taught(make_pool(targets=targets, capacity=capacity))
        self.scaler, self.now, self.capacity = Scaler(self.pool, cut), 0.0, capacity
        self.scaler.tick(self.now)
        self.peer = None

    def serve(self, *pieces, on=None, exact=None, **fields):
        self.now += 1
        request = job(*pieces, now=self.now, **fields)
        request.pinned = None if on is None else self.pool.targets[on]
        if exact is not None:
            request.prompt.exact_length = exact
        booking = send(self.pool, request)
        self.scaler.tick(self.now + 0.01)
        self.tell()
        finish(self.pool, booking, self.now + 0.03 + booking.new_tokens / 10_000, tokens=10)
        self.tell()

    def tell(self):
        if self.peer:
            self.peer.pool.hear("other", self.pool.report(self.now), self.now)
            self.peer.now = self.now
            self.peer.scaler.tick(self.now + 0.01)

    def ask_often(self, name, tokens=1600, times=4, on=0, **fields):
        for _ in range(times):
            self.serve((name, tokens), (f"question {self.now}", 10), on=on, **fields)

    def converse(self, name, on, turns=4):
        for count in range(1, turns + 1):
            self.serve(*((f"{name} {turn}", 800) for turn in range(count)), on=on)

    def add(self, block_size=16, **shape):
        target = Target("http://new")
        target.cache.configure(block_size, self.capacity, **shape)
        self.pool.add(target, self.now)
        return target

    def warm(self, outcome=Outcome.SERVED):
        self.now += 0.5
        sent, flying = [], self.scaler.tick(self.now)
        while flying:
            sent.append(booking := flying.pop(0))
            self.now += 0.03 + booking.work
            self.scaler.warming.ended(booking, outcome, self.now)
            flying += self.scaler.warming.poll(self.now)
        return sent

    def worth(self):
        worth = Counter()
        for target, seconds in losses(self.pool, self.scaler.prefixes, self.now):
            worth[target] += seconds
        return [worth[target] for target in self.pool.targets]


def cached(target, name, tokens=1600):
    return target.cache.match(prompt((name, tokens), ("next", 10))).cached


def test_a_new_target_gets_the_shared_prefixes_hottest_first_and_nothing_private():
    bench = Bench()
    bench.ask_often("mild", times=3)
    bench.ask_often("hot", times=8)
    bench.serve(("private", 1600))
    new = bench.add()
    sent = bench.warm()
    assert {booking.target for booking in sent} == {new}
    assert sent[0].job.prompt.tokens[:64] == prompt(("hot", 16)).tokens
    assert [cached(new, name) for name in ("hot", "mild", "private")] == [1600, 1600, 0]
    assert bench.warm() == []
    assert not bench.scaler.warming.is_joining(new)
    assert_empty(bench.pool)


def test_the_targets_that_a_router_starts_with_are_left_alone():
    bench = Bench()
    bench.ask_often("hot")
    assert bench.warm() == []


def test_a_long_prefix_goes_in_slices_whose_total_is_in_proportion():
    bench = Bench()
    bench.ask_often("long", 64_000)
    new = bench.add()
    sent = bench.warm()
    assert cached(new, "long", 64_000) == 64_000
    assert max(booking.new_tokens for booking in sent) < 64_000 / 10
    assert sum(booking.job.prompt.length for booking in sent) < 20 * 64_000


def test_warm_ups_leave_half_of_the_cache_free():
    bench = Bench(capacity=10_000)
    for name in "abcd":
        bench.ask_often(name)
    new = bench.add()
    bench.warm()
    assert sum(cached(new, name) for name in "abcd") == 3 * 1600


def test_a_hybrid_model_is_left_a_state_where_the_prefix_ends():
    bench = Bench()
    bench.ask_often("hot")
    new = bench.add(784, hybrid=True)
    bench.warm()
    assert cached(new, "hot") == 2 * 784


@pytest.mark.parametrize(("exact", "warmed"), [(0, 0), (330, 320)])
def test_only_the_engines_own_tokens_are_sent(exact, warmed):
    bench = Bench()
    bench.ask_often("hot", exact=exact)
    new = bench.add()
    assert all(booking.job.prompt.length <= exact for booking in bench.warm())
    assert cached(new, "hot") == warmed


def test_an_adapter_that_the_target_lacks_is_not_asked_for():
    bench = Bench()
    bench.ask_often("hot", adapter="lora")
    bench.add()
    assert bench.warm() == []


def test_a_target_that_refuses_warm_ups_is_soon_left_alone():
    bench = Bench()
    for name in "abcdef":
        bench.ask_often(name)
    new = bench.add()
    assert len(bench.warm(Outcome.REJECTED)) == warming.MAX_FAILURES
    assert cached(new, "f") == 0
    assert_empty(bench.pool)


def test_a_clients_prefill_goes_first():
    bench = Bench()
    bench.ask_often("hot")
    new = bench.add()
    booking = send(bench.pool, job(("client", 500), now=bench.now, pinned=new))
    assert bench.warm() == []
    finish(bench.pool, booking, bench.now)
    assert bench.warm()


def test_of_two_routers_only_the_one_that_served_a_prefix_last_sends_it():
    first, second = Bench(), Bench()
    first.peer, second.peer = second, first
    first.tell(), second.tell()
    first.ask_often("hot")
    second.ask_often("hot", times=1)
    assert first.worth() == pytest.approx(second.worth(), rel=0.1)
    assert first.worth()[0] > 0
    first.add(), second.add()
    assert (bool(first.warm()), bool(second.warm())) == (False, True)


def test_a_prefix_is_sent_though_each_router_took_it_for_the_others():
    first, second = Bench(), Bench()
    first.peer, second.peer = second, first
    first.tell(), second.tell()
    second.ask_often("hot")
    new = first.add()
    assert first.warm() == []
    first.ask_often("hot", times=1)
    second.add()
    assert second.warm() == []
    assert cached(new, "hot") > 0


def test_those_that_stay_take_over_what_only_the_leaver_held():
    bench = Bench()
    bench.ask_often("everywhere", on=1)
    bench.ask_often("everywhere", on=0)
    bench.ask_often("only here")
    bench.converse("earlier", on=1, turns=12)
    bench.converse("talk", on=0)
    leaver, stayer = bench.pool.targets
    leaver.available = False
    sent = bench.warm()
    talk = prompt(*((f"talk {turn}", 800) for turn in range(5)))
    assert stayer.cache.match(talk).cached >= 3200 - 16
    assert cached(stayer, "only here") == 1600
    assert sum(booking.new_tokens for booking in sent) < 1.05 * (3200 + 1600)


@pytest.mark.parametrize("question", [10, 300])
def test_a_document_with_questions_to_come_is_handed_over_and_a_finished_one_is_not(question):
    bench = Bench()

    def read(name, questions, on):
        for _ in range(questions):
            bench.serve((name, 3200), (f"question {bench.now}", question), on=on)

    for number in range(20):
        read(f"earlier {number}", 3, on=1)
    read("finished", 3, on=0)
    read("fresh", 1, on=0)
    leaver, stayer = bench.pool.targets
    leaver.available = False
    bench.warm()
    assert cached(stayer, "fresh", 3200) >= 3200 - 16
    assert cached(stayer, "finished", 3200) == 0


def test_a_handover_does_not_push_out_what_is_hotter():
    bench = Bench(capacity=4000)
    bench.ask_often("leaving", times=4)
    for name in "ab":
        bench.ask_often(name, on=1, times=3)
    bench.pool.targets[0].available = False
    assert bench.warm() == []


def test_a_cache_is_worth_what_only_it_holds():
    bench = Bench(targets=3)
    for on in (0, 1):
        bench.ask_often("copied", 8000, on=on)
    bench.ask_often("single", 1600, on=2, times=8)
    copied, copied_too, single = bench.worth()
    assert copied == copied_too == 0
    assert single == pytest.approx(1600 / 10_000, rel=0.3)


def test_a_conversation_is_worth_less_the_longer_it_is_silent():
    bench = Bench()
    bench.converse("talk", on=0, turns=8)
    fresh = bench.worth()[0]
    bench.now += 60
    assert bench.worth()[0] < fresh / 10


def test_prompts_are_kept_within_bounds_and_not_for_long(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_BYTES", 20_000)
    bench = Bench()
    for name in "abcdefgh":
        bench.ask_often(name, times=3)
    assert len(bench.scaler.prefixes.shared) == 2
    bench.scaler.tick(bench.now + prefixes.MAX_AGE_SECS + 1)
    assert list(bench.scaler.prefixes) == []


def test_with_warming_off_no_tokens_are_kept():
    bench = Bench(cut=None)
    bench.ask_often("hot")
    bench.converse("talk", on=0)
    assert bench.worth()[0] > 0
    assert not any(isinstance(prefix.prompt, TokenPrompt) for prefix in bench.scaler.prefixes)
