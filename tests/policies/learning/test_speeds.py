from random import Random

import pytest

from policies.jobs import Outcome
from policies.learning.fit import Fit
from tests.support.pools import job, make_pool, send, serve, taught


def test_a_fit_finds_each_weight_through_noise_and_outliers():
    random, true = Random(0), (0.2, 3e-4, 2e-9)
    fit = Fit((0.03, 5e-5, 1e-9), (1.0, 0.5, 0.7), together=3)
    for _ in range(400):
        tokens = 10 ** random.uniform(1, 4.5)
        amounts = (1, tokens, tokens * random.uniform(0, 1e5))
        seconds = sum(w * a for w, a in zip(true, amounts, strict=True)) * random.lognormvariate(0, 0.1)
        fit.learn(amounts, seconds * (20 if random.random() < 0.03 else 1), noise=0.15)
    assert fit.weights == pytest.approx(true, rel=0.3)


@pytest.mark.parametrize(("tokens_per_sec", "step"), [(500, 1 / 17), (40_000, 0.007), (400_000, 1e-4)])
def test_one_request_shows_what_kind_of_engine_the_whole_pool_has(tokens_per_sec, step):
    pool = make_pool()
    serve(pool, job(("a", 2000)), ttft=2000 / tokens_per_sec, step=step)
    for target in pool.targets:
        assert pool.prefill_seconds(target, 2000) == pytest.approx(2000 / tokens_per_sec, rel=0.3)
        assert pool.describe(target)["decode_tokens_per_sec"] == pytest.approx(1 / step, rel=0.15)


def test_a_slow_first_reply_is_soon_forgotten():
    pool = make_pool()
    serve(pool, job(("warm-up", 100), now=-2000.0), ttft=10.0)
    assert taught(pool).prefill_seconds(pool.targets[0], 4000) == pytest.approx(0.43, rel=0.5)


def test_only_a_target_that_is_clearly_slower_is_priced_as_slower():
    pool, random = taught(make_pool()), Random(0)
    slow, *rest = pool.targets
    for n in range(80):
        target = pool.targets[n % 4]
        ttft = 0.23 * random.lognormvariate(0, 0.1) * (4 if target is slow else 1)
        serve(pool, job((n, 2000), now=5.0 * n, pinned=target), ttft)
    (seconds,) = {pool.prefill_seconds(target, 2000) for target in rest}
    assert pool.prefill_seconds(slow, 2000) > 2.5 * seconds
    assert slow not in {pool.explain(job((-n, 2000), now=500.0), 500.0).choice for n in range(1, 30)}


def test_replies_that_are_not_streamed_teach_speed_too():
    pool = make_pool()
    for n in range(30):
        booking = send(pool, job((n, 1000), now=20.0 * n, streamed=False))
        booking.output_tokens = (100, 10, 40)[n % 3]
        pool.release(booking, Outcome.SERVED, 20.0 * n + 2 + booking.output_tokens / 17)
    assert pool.describe(booking.target)["decode_tokens_per_sec"] == pytest.approx(17, rel=0.4)
    assert pool.prefill_seconds(booking.target, 1000) == pytest.approx(2, rel=0.6)
