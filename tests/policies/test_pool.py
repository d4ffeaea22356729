"""What holds for every policy."""

import subprocess
import sys
from itertools import count
from random import Random

import pytest

from policies.jobs import Booking, Outcome, Reason, Refusal
from policies.rules import POLICIES
from policies.target import Gauges, Target
from tests.support.pools import assert_empty, job, make_pool, send, serve, taught

CLOCK = count(0.0, 10.0)
every_policy = pytest.mark.parametrize("policy", POLICIES)


def chosen(pool, **fields):
    return {serve(pool, job((n, 64), now=next(CLOCK), **fields)).target for n in range(12)}


@every_policy
def test_only_targets_that_may_take_a_job_get_it(policy):
    pool = make_pool(policy)
    a, b, c, d = pool.targets
    a.available = False
    assert chosen(pool, avoid=frozenset({b})) <= {c, d}
    assert chosen(pool, pinned=b) == {b}
    a.adapters = c.adapters = frozenset({"sql"})
    assert chosen(pool, adapter="sql") == {c}
    b.max_length = c.max_length = 32
    assert chosen(pool) == {d}


@every_policy
def test_the_engine_gets_to_reject_what_no_target_can_serve(policy):
    pool = make_pool(policy)
    for target in pool.targets:
        target.max_length = 32
    assert chosen(pool, adapter="unknown")


@every_policy
def test_a_job_with_no_target_is_refused(policy):
    pool = make_pool(policy, targets=1)
    pool.targets[0].available = False
    for request in job(("a", 64)), job(("a", 64), pinned=Target("http://gone")):
        (refusal,) = pool.submit(request, 0.0)
        assert refusal.reason is Reason.NO_TARGET
        assert pool.explain(request, 0.0) == (None, {})


@every_policy
def test_explain_foretells_the_choice_and_changes_nothing(policy):
    def play(explaining):
        pool, random, names = make_pool(policy), Random(1), []
        for n in range(30):
            request = job(("system", 256), (random.randrange(5), 32 * (n + 1)), now=float(n))
            if explaining:
                pool.explain(job(("other", 999), now=float(n)), float(n))
                choice, terms = pool.explain(request, float(n))
                assert all({"cached_tokens", "cost"} <= costs.keys() for costs in terms.values())
            booking = send(pool, request) if n % 3 == 0 else serve(pool, request, tokens=20)
            if n % 3 == 0:
                pool.first_output(booking, n + 0.1)
            assert not explaining or booking.target is choice
            names.append(booking.target.name)
        return names

    assert play(explaining=True) == play(explaining=False)


@every_policy
def test_an_empty_prompt_is_served(policy):
    pool = make_pool(policy)
    serve(pool, job())
    assert_empty(pool)


def test_a_booking_ends_once_even_on_a_removed_target():
    pool = make_pool(targets=1)
    booking = send(pool, job(("a", 640)))
    pool.remove(booking.target)
    for _ in range(2):
        pool.release(booking, Outcome.FAILED, 1.0)
    pool.first_output(booking, 2.0)
    assert (booking.target.load, booking.target.prefill_tokens, booking.target.context) == (0, 0, 0)


def test_naming_the_policies_loads_none_of_them():
    code = "import sys, policies.rules; sys.exit('policies.fleet' in sys.modules)"
    assert subprocess.run([sys.executable, "-S", "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(("policy", "seed"), [*(("cache_aware", n) for n in range(8)), ("dynamo_queue", 0)])
def test_every_job_is_decided_once_in_time_and_nothing_leaks(policy, seed):
    random = Random(seed)
    pool = taught(make_pool(policy, 3, 30_000, max_hold_secs=6.0, queue_size=25), tokens_per_sec=2000)
    waiting, running, now, most_held = {}, [], 0.0, 0

    def take(decisions):
        for decision in decisions:
            request = decision.job
            del waiting[request]
            if isinstance(decision, Booking):
                assert decision.target.available
                assert decision.target in pool.targets
                assert decision.target not in request.avoid
                running.append(decision)
        assert pool.held == len(waiting) <= 25
        if policy == "cache_aware":
            assert (pool.wake_at is None) == (not waiting)
            assert all(now <= limit + 1e-9 for limit in waiting.values())

    for step in range(500):
        later = now + random.expovariate(15)
        while pool.wake_at is not None and pool.wake_at <= later:
            now = max(now, pool.wake_at)
            take(pool.poll(now))
            assert pool.wake_at is None or pool.wake_at > now
        now, roll = later, random.random()
        if roll < 0.45:
            request = job(
                (random.randrange(4), random.choice((0, 100, 2000))),
                (step, random.choice((0, 20, 600, 3000))),
                now=now,
                streamed=random.random() < 0.8,
                sequences=random.choice((1, 1, 3)),
                tenant=random.choice("aaab"),
                priority=random.choice((0, 0, -1)),
                max_hold=random.choice((None, None, 0.0, 1.5)),
                session=random.choice((None, "s")),
                avoid=frozenset(random.sample(pool.targets, random.choice((0, 0, 1)))),
            )
            waiting[request] = now + (6.0 if request.max_hold is None else request.max_hold)
            take(pool.submit(request, now))
        elif roll < 0.62 and running:
            booking = random.choice(running)
            booking.output_tokens += 10
            pool.first_output(booking, now)
        elif roll < 0.85 and running:
            pool.release(running.pop(random.randrange(len(running))), random.choice(list(Outcome)), now)
        elif roll < 0.9 and waiting:
            request = random.choice(list(waiting))
            del waiting[request]
            pool.withdraw(request)
        elif roll < 0.95:
            gauges = Gauges(random.randrange(9), random.randrange(3), random.random())
            pool.observe(random.choice(pool.targets), gauges, now)
        elif roll < 0.99:
            random.choice(pool.targets).available = random.random() < 0.8
        else:
            pool.remove(random.choice(pool.targets))
            pool.add(Target(f"http://new-{step}"), now)
        take(pool.poll(now))
        most_held = max(most_held, pool.held)

    assert most_held or policy != "cache_aware"
    for request in waiting:
        pool.withdraw(request)
    for booking in running:
        pool.release(booking, Outcome.ABANDONED, now)
    assert not [decision for decision in pool.poll(now + 100) if isinstance(decision, Booking | Refusal)]
    assert_empty(pool)


def test_a_reply_that_is_not_streamed_keeps_its_memory_while_it_waits_in_the_engine():
    pool = make_pool(targets=1, capacity=16_000)
    (target,) = pool.targets
    send(pool, job(("running", 12_000), streamed=False))
    send(pool, job(("waiting", 8000), streamed=False))
    for now in (10.0, 11.0, 12.0):
        pool.observe(target, Gauges(running=1, waiting=1, cache_usage=0.75), now)
    assert target.cache.pinned + target.overhead == 20_000


def test_one_scrape_that_knows_of_an_end_before_we_do_frees_nothing_twice():
    pool = make_pool(targets=1, capacity=16_000)
    (target,) = pool.targets
    bookings = [send(pool, job((n, 6400))) for n in range(2)]
    for booking in bookings:
        pool.first_output(booking, 1.0)
    pool.observe(target, Gauges(2, 0, 0.8), 2.0)
    pool.observe(target, Gauges(1, 0, 0.4), 3.0)
    pool.release(bookings[0], Outcome.SERVED, 3.05)
    assert target.cache.pinned + target.overhead > 6000
