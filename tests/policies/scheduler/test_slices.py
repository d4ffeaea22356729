"""A long prompt that is late goes in slices, between which other requests pass."""

import pytest

from policies.index.trust import Cause
from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.jobs import Outcome, Slicing
from policies.scheduler.slices import BEYOND
from tests.support.pools import assert_empty, finish, job, make_pool, pressed, run_until, send, taught

LONG = 100_000


def listening(pool):
    for target in pool.targets:
        target.cache.apply(Update(reset=True, layout=Layout(16, {0: Group(Kind.FULL)}), complete=True))
    return pool


def busy_pool(targets=1, **tuning):
    return listening(pressed(taught(make_pool(targets=targets, **tuning))))


def long_job(limit=LONG, **fields):
    return job(("long", LONG), slicing=Slicing(limit), **fields)


def compute(pool, booking):
    """The slice ends when it should, and its events come. Returns that time."""
    keys, now = booking.placement.keys, booking.sent + pool.speeds.latency + booking.work
    booking.target.cache.apply(Update([Change(0, Tier.GPU, True, keys[booking.match.gpu // 16 :])]))
    pool.release(booking, Outcome.SERVED, now)
    return now


def play(pool, request):
    """Each booking, up to that of the request itself."""
    bookings = [send(pool, request)]
    while bookings[-1].job is not request:
        bookings += pool.submit(request, compute(pool, bookings[-1]))
    return bookings


def test_slices_cover_the_prompt_once_on_one_target_and_none_takes_long():
    pool, request = busy_pool(targets=4), long_job()
    *slices, last = play(pool, request)
    assert len(slices) > 3
    assert {booking.target for booking in slices} == {last.target}
    assert all(booking.job.whole is request for booking in slices)
    assert sum(booking.new_tokens - BEYOND for booking in slices) + last.new_tokens == LONG
    assert max(booking.work for booking in (*slices, last)) < 0.6 * pool.status(0)["ttft_target_secs"]
    assert last.sliced_tokens == last.match.cached > 0
    finish(pool, last, last.due)
    assert_empty(pool)


def test_a_turn_that_comes_during_a_slice_goes_before_the_next():
    pool, request = busy_pool(), long_job()
    first = send(pool, request)
    turn = job(("turn", 4000), now=0.1)
    assert pool.submit(turn, 0.1) == []
    assert [booking.job for booking in pool.submit(request, compute(pool, first))] == [turn]


def test_no_slice_goes_past_the_tokens_that_are_exact():
    *slices, last = play(busy_pool(), long_job(limit=50_000))
    assert 20_000 < slices[-1].job.prompt.length <= 50_000 < last.new_tokens


def test_slices_move_on_though_the_cache_shows_nothing_of_them():
    pool, request, ends = busy_pool(), long_job(), []
    booking = send(pool, request)
    while booking.job.whole:
        ends.append(booking.job.prompt.length)
        pool.release(booking, Outcome.REJECTED, 0.0)
        booking = send(pool, request)
    assert ends == sorted(set(ends))


def test_after_a_failed_slice_the_request_goes_whole_and_may_go_elsewhere():
    pool, request = busy_pool(targets=2), long_job()
    first = send(pool, request)
    pool.release(first, Outcome.FAILED, 0.0)
    request.slicing.limit = 0
    pool.book(job(("other", 50_000)), first.target, 0.0)
    (other,) = set(pool.targets) - {first.target}
    finish(pool, pool.book(job(("long", 800)), other, 0.0), 0.0, tokens=1)
    booking = send(pool, request)
    assert (booking.job, booking.target, booking.sliced_tokens) == (request, other, 0)
    assert booking.match.cached == 800


def test_the_rest_is_sent_by_the_deadline():
    pool, request = busy_pool(), long_job()
    first = send(pool, request)
    now = compute(pool, first)
    pool.book(job(extra_tokens=5_000_000), first.target, now)
    assert pool.submit(request, now) == []
    ((sent, booking),) = run_until(pool, 1000)
    assert booking.job is request
    assert sent + booking.work == pytest.approx(45, abs=0.2)


def doubted():
    pool = busy_pool()
    pool.targets[0].cache.trust.cause = Cause.WRONG_TOKENS
    return pool


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: listening(taught(make_pool(targets=1))), id="no pressure"),
        pytest.param(lambda: pressed(taught(make_pool(targets=1))), id="no events"),
        pytest.param(lambda: listening(pressed(taught(make_pool(targets=1)), chat=False)), id="no turns"),
        pytest.param(doubted, id="tokens in doubt"),
        pytest.param(lambda: busy_pool(max_hold_secs=0), id="no holding"),
        pytest.param(lambda: busy_pool(slice_prompts=False), id="turned off"),
    ],
)
def test_a_prompt_goes_whole(make):
    request = long_job()
    assert send(make(), request).job is request


def test_a_client_that_will_not_wait_is_not_sliced():
    request = long_job(max_hold=0.0)
    assert send(busy_pool(), request).job is request
