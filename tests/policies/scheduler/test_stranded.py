"""A conversation whose replica is full of long replies."""

from tests.support.pools import job, make_pool, run_until, serve, taught


def fill(pool, target, output_tokens):
    for number in range(3):
        booking = pool.book(job((f"{target.url} {number}", 30_000), now=10.0), target, 10.0)
        pool.first_output(booking, 13.0 + 3 * number)
        booking.output_tokens = output_tokens


def chat_and_targets():
    """A pool in which a tenth of the replies are long, and one chat has had a turn."""
    pool = taught(make_pool(targets=2, capacity=100_000))
    for number in range(60):
        serve(pool, job((f"q{number}", 64), now=-200.0 + number), 0.04, tokens=50 if number % 10 else 4000)
    home = serve(pool, job(("chat", 20_000)), ttft=2.0).target
    return pool, home, next(target for target in pool.targets if target is not home)


def wait_out(pool):
    assert pool.submit(job(("chat", 20_100), now=20.0), 20.0) == []
    ((sent, booking),) = run_until(pool, 100.0)
    return sent - 20.0, booking.target


def test_it_waits_a_little_and_then_moves_to_a_target_at_ease():
    pool, home, other = chat_and_targets()
    fill(pool, home, 10)
    waited, target = wait_out(pool)
    assert target is other
    assert 1 < waited < 10


def test_it_stays_while_the_other_target_is_as_full():
    pool, home, other = chat_and_targets()
    fill(pool, home, 10)
    fill(pool, other, 10)
    waited, target = wait_out(pool)
    assert target is home
    assert 40 < waited < 45


def test_when_due_it_goes_where_replies_should_end_sooner():
    pool, home, other = chat_and_targets()
    fill(pool, home, 1000)
    fill(pool, other, 10)
    waited, target = wait_out(pool)
    assert target is other
    assert 40 < waited < 45


def test_when_due_it_stays_if_its_prefill_would_delay_a_long_queue():
    pool, home, other = chat_and_targets()
    fill(pool, home, 1000)
    fill(pool, other, 10)
    assert pool.submit(turn := job(("chat", 20_100), now=20.0), 20.0) == []
    for number in range(24):
        assert pool.submit(job((number, 20_000), now=30.0), 30.0) == []
    assert [booking.target for _, booking in run_until(pool, 66.0) if booking.job is turn] == [home]
