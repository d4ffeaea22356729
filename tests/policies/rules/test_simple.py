from collections import Counter

from policies.target import Target
from tests.support.pools import job, make_pool, send, serve


def places(pool, count=200):
    return [pool.explain(job((n, 64)), 0.0).choice.name for n in range(count)]


def test_round_robin_takes_turns():
    pool = make_pool("round_robin")
    assert [send(pool, job(("a", 64))).target for _ in range(8)] == pool.targets * 2


def test_random_is_even_and_follows_its_seed():
    def draws(seed):
        pool = make_pool("random", seed=seed)
        return [send(pool, job()).target.name for _ in range(400)]

    assert draws(1) == draws(1) != draws(2)
    assert min(Counter(draws(1)).values()) > 70


def test_power_of_two_never_takes_the_busiest():
    pool = make_pool("power_of_two")
    busiest = pool.targets[0]
    send(pool, job(pinned=busiest))
    assert {serve(pool, job()).target for _ in range(50)} == set(pool.targets[1:])


def test_routers_agree_on_the_ring_whatever_order_they_met_the_targets_in():
    for policy in "consistent_hash", "cache_aware":
        one, other = make_pool(policy), make_pool(policy, targets=0, seed=7)
        for target in reversed(one.targets):
            other.add(Target(target.url), 0.0)
        assert places(one) == places(other)
        assert min(Counter(places(one)).values()) > 25


def test_a_new_target_takes_only_its_own_share_of_the_ring():
    pool = make_pool("consistent_hash")
    before = places(pool)
    pool.add(Target("http://new"), 0.0)
    moved = [after for old, after in zip(before, places(pool), strict=True) if after != old]
    assert set(moved) == {"http://new"}
    assert 20 < len(moved) < 65


def test_consistent_hash_follows_the_session_until_its_target_is_too_busy():
    pool = make_pool("consistent_hash")
    assert len({serve(pool, job((n, 64), session="s")).target for n in range(20)}) == 1
    for n in range(80):
        send(pool, job((n, 64), session="s"))
    assert max(target.load for target in pool.targets) == 25
