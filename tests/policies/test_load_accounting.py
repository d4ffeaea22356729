"""Faults that users of other routers have reported, each named by its report."""

from collections import Counter

import pytest

from policies.jobs import Outcome
from policies.target import Gauges
from tests.support.pools import assert_empty, finish, job, make_pool, send, serve, taught


def test_aborts_at_every_stage_leave_no_load():
    """vllm-project/router#215"""
    pool = taught(make_pool())
    jobs = [job((n, 1500)) for n in range(300)]
    bookings = {booking.job: booking for request in jobs for booking in pool.submit(request, 0.0)}
    assert pool.held >= 100
    assert len(bookings) >= 4
    for number, request in enumerate(jobs):
        if booking := bookings.get(request):
            if number % 2:
                pool.first_output(booking, 0.1)
            pool.release(booking, Outcome.ABANDONED, 0.2)
        else:
            pool.withdraw(request)
    assert_empty(pool)


def test_scrapes_never_change_the_count_of_open_streams():
    """vllm-project/router#197"""
    pool = make_pool(targets=1)
    (target,) = pool.targets
    streams = [send(pool, job((n, 64))) for n in range(20)]
    for second in range(50):
        pool.observe(target, Gauges(running=second % 3 * 20, waiting=0, cache_usage=0.0), float(second))
        assert target.load == 20
    for booking in streams * 2:
        pool.release(booking, Outcome.SERVED, 60.0)
    assert_empty(pool)


@pytest.mark.parametrize("policy", ["cache_aware", "least_load", "round_robin"])
def test_a_burst_spreads_evenly_over_stalled_replicas(policy):
    """vllm-project/aibrix#2422"""
    pool = make_pool(policy)
    for n in range(256):
        send(pool, job((n, 500), now=n / 1000))
    assert all(63 <= target.load <= 65 for target in pool.targets)


def test_a_short_system_prompt_does_not_draw_all_traffic():
    """ai-dynamo/dynamo#7836"""
    pool, running, counts = make_pool(targets=5), [], Counter()
    for n in range(500):
        booking = send(pool, job(("system", 64), (n, 48), now=n / 10))
        pool.first_output(booking, n / 10 + 0.03)
        counts[booking.target] += 1
        running.append(booking)
        if len(running) > 3:
            pool.release(running.pop(0), Outcome.SERVED, n / 10 + 0.05)
    assert min(counts[target] for target in pool.targets) >= 50


def test_two_routers_that_cannot_hear_each_other_still_spread_a_burst():
    """ai-dynamo/dynamo#589"""
    counts = Counter()
    for router in range(2):
        pool = make_pool()
        counts.update(send(pool, job(((router, n), 500))).target.name for n in range(100))
    assert max(counts.values()) <= 1.25 * 50


@pytest.mark.parametrize("together", [True, False])
def test_chats_with_one_system_prompt_spread_and_each_returns_to_its_replica(together):
    """sgl-project/sglang#26263"""
    pool, homes, now = make_pool(), {}, 0.0
    for turn in range(1, 6):
        running = []
        for chat in range(8):
            request = job(("system", 300), (chat, 400 * turn), now=now)
            booking = send(pool, request) if together else serve(pool, request, ttft=0.05)
            assert homes.setdefault(chat, booking.target) is booking.target
            running.append(booking)
            now += 0 if together else 2
        for booking in running * together:
            finish(pool, booking, now + 0.1)
        now += 5
    assert set(homes.values()) == set(pool.targets)
