"""When `cache_aware` sends a job, and when it refuses one."""

import pytest

from policies.jobs import Booking, Outcome, Reason, Refusal
from policies.target import Gauges
from tests.support.pools import job, make_pool, pressed, run_until, send, serve, taught


def blocked(seconds, **tuning):
    """A pool of one target, which has `seconds` of prefill to do."""
    pool = taught(make_pool(targets=1, **tuning))
    tokens = round(
        seconds / (pool.prefill_seconds(pool.targets[0], 1) - pool.prefill_seconds(pool.targets[0], 0))
    )
    return pool, send(pool, job(extra_tokens=tokens))


def hold(pool, *jobs):
    for request in jobs:
        assert pool.submit(request, request.arrived) == []


def test_nothing_is_held_on_a_guess():
    pool = make_pool(targets=1)
    assert all(send(pool, job((n, 8000))) for n in range(10))


def test_short_jobs_go_first_but_not_before_a_long_one_that_has_aged():
    pool, _ = blocked(10)
    old, long, short = job(("old", 8000)), job(("long", 8000), now=8.0), job(("short", 3000), now=8.1)
    hold(pool, old, long, short)
    assert [booking.job for _, booking in run_until(pool, 45)] == [old, short, long]


def test_a_higher_priority_goes_first():
    pool, _ = blocked(2)
    usual, urgent = job(("usual", 3000)), job(("urgent", 8000), now=0.1, priority=-1)
    hold(pool, usual, urgent)
    assert [booking.job for _, booking in run_until(pool, 45)] == [urgent, usual]


@pytest.mark.parametrize(("max_hold", "limit"), [(None, 45), (3.0, 3), (600.0, 45)])
def test_a_job_is_sent_by_its_deadline_less_its_prefill(max_hold, limit):
    pool, _ = blocked(500)
    hold(pool, job(("a", 10_000), max_hold=max_hold))
    ((sent, booking),) = run_until(pool, 1000)
    assert isinstance(booking, Booking)
    assert sent == pytest.approx(limit - pool.prefill_seconds(booking.target, 10_000))


def test_turning_holding_off_sends_all_that_is_held():
    pool, _ = blocked(500)
    hold(pool, *(job((n, 1000), now=n / 2) for n in range(60)))
    pool.tuning.max_hold_secs = 0
    assert [type(decision) for decision in pool.poll(30.0)] == [Booking] * 60
    assert send(pool, job(("next", 1000), now=30.0))


def test_what_cannot_fit_is_forwarded_at_once():
    pool, _ = blocked(500, capacity=5000)
    assert send(pool, job(("larger than the cache", 6000)))
    pool.targets[0].max_length = 1000
    assert send(pool, job(("longer than the context", 2000)))


def test_a_job_waits_for_memory_unless_it_shares_what_is_running():
    pool = taught(make_pool(targets=1, capacity=10_000))
    running = send(pool, job(("first", 7000)))
    pool.first_output(running, 0.7)
    pool.first_output(send(pool, job(("first", 7000), ("more", 100), now=1.0, max_tokens=10)), 1.05)
    second = job(("second", 7000), now=1.1)
    hold(pool, second)
    assert run_until(pool, 10) == []
    for booking in list(pool.targets[0].bookings):
        pool.release(booking, Outcome.ABANDONED, 10.0)
    assert [booking.job for booking in pool.poll(10.0)] == [second]


def test_the_engines_own_gauge_outranks_our_count_of_its_memory():
    pool = taught(make_pool(targets=1, capacity=10_000))
    pool.first_output(send(pool, job(("first", 7000))), 0.7)
    pool.observe(pool.targets[0], Gauges(1, 0, 0.0), 1.0)
    assert send(pool, job(("second", 7000), now=1.0))


def test_an_engine_that_is_only_slow_to_answer_is_not_throttled():
    pool = make_pool(targets=1)
    serve(pool, job(("first", 200), now=-10.0), ttft=0.5)
    running, holds = [], []
    for n in range(400):
        now = n / 40
        while running and running[0].sent + 0.5 <= now:
            pool.first_output(running[0], now)
            pool.release(running.pop(0), Outcome.SERVED, now)
        decided = pool.submit(job((n, 200), now=now), now)
        running += decided
        holds += [now - booking.job.arrived for booking in decided]
    assert pool.held == 0
    assert max(holds[-100:]) == 0


def test_a_few_slow_requests_are_never_refused():
    pool = taught(make_pool(targets=2), tokens_per_sec=500, step=1 / 17)
    decided = [d for n in range(8) for d in pool.submit(job((n, 8000)), 0.0)]
    decided += [decision for _, decision in run_until(pool, 45)]
    assert [type(decision) for decision in decided] == [Booking] * 8


def test_lasting_overload_is_refused_at_the_deadline_and_then_at_once():
    pool = taught(make_pool(targets=1, max_hold_secs=10.0))
    refusals = []
    for n in range(160):
        decided = run_until(pool, n / 4) + [
            (n / 4, d) for d in pool.submit(job((n, 10_000), now=n / 4), n / 4)
        ]
        refusals += [(now, d) for now, d in decided if isinstance(d, Refusal)]
    first_at, first = refusals[0]
    assert first_at > 8
    assert first_at - first.job.arrived > 8
    assert min(now - refusal.job.arrived for now, refusal in refusals) < 3
    assert all(r.reason is Reason.OVERLOADED and 1 <= r.retry_after <= 30 for _, r in refusals)
    assert pool.status(40.0)["overloaded"]


@pytest.mark.parametrize("bound", [{"queue_size": 3}, {"queue_bytes": 3500}])
def test_a_full_queue_refuses_the_job_with_the_least_claim(bound):
    pool, _ = blocked(10, **bound)
    jobs = [job((n, 3000), now=n / 100, body_bytes=1000) for n in range(3)]
    hold(pool, *jobs)
    (refusal,) = pool.submit(job(("urgent", 3000), now=0.1, body_bytes=1000, priority=-1), 0.1)
    assert (refusal.job, refusal.reason, pool.held) == (jobs[-1], Reason.QUEUE_FULL, 3)


def test_a_held_job_is_refused_once_no_target_is_left():
    pool, _ = blocked(10)
    hold(pool, job(("a", 3000)))
    pool.remove(pool.targets[0])
    assert [refusal.reason for refusal in pool.poll(1.0)] == [Reason.NO_TARGET]


@pytest.mark.parametrize(("requests", "tokens", "floods"), [(80, 4000, 1), (2, 100_000, 0)])
def test_a_flood_is_seen_within_seconds_and_a_few_long_prompts_are_none(requests, tokens, floods):
    pool = taught(make_pool())
    send(pool, job(("modest", 2000), tenant="modest"))
    for number in range(requests):
        now = 4 * (number + 1) / requests
        pool.submit(job((number, tokens), now=now, tenant="eager"), now)
    assert pool.status(4.0)["flooding_tenants"] == floods


@pytest.mark.parametrize(
    ("chat", "tokens", "goes"), [(True, 12_000, True), (True, 60_000, False), (False, 12_000, False)]
)
def test_among_conversations_a_short_late_job_does_not_wait_for_streams(chat, tokens, goes):
    pool = pressed(taught(make_pool(targets=1)), chat=chat)
    for number in range(4):
        booking = pool.book(job((number, 100), now=9.9), pool.targets[0], 9.9)
        booking.output_tokens = 1
        pool.first_output(booking, 10.0)
    assert bool(pool.submit(job(("late", tokens)), 10.0)) is goes
