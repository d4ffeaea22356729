"""Where `cache_aware` sends a job."""

import pytest

from policies.index.updates import Change, Group, Kind, Layout, Tier, Update
from policies.target import Gauges
from tests.support.pools import finish, job, make_pool, pressed, prompt, send, serve, taught

ENGINES = {"cpu": (500, 1 / 17), "h100": (15_000, 0.013), "mock": (5_000_000, 1e-5)}


def announce(target, tier, *pieces):
    layout = Layout(16, {0: Group(Kind.FULL)})
    changes = [Change(0, tier, True, prompt(*pieces).keys(16))]
    target.cache.apply(Update(changes, reset=True, layout=layout, complete=True))


@pytest.mark.parametrize("engine", ENGINES)
def test_later_turns_of_concurrent_chats_land_on_their_cache(engine):
    speed, step = ENGINES[engine]
    pool, homes, now = make_pool(targets=2, capacity=16_000), {}, 0.0
    for turn in range(1, 6):
        bookings = [send(pool, job(("template", 32), (chat, 90 * turn), now=now)) for chat in range(6)]
        for chat, booking in enumerate(bookings):
            assert homes.setdefault(chat, booking.target) is booking.target
            now += 2 * step + 45 / speed
            finish(pool, booking, now, tokens=30, step=step)
        now += 30 * step
    assert len(set(homes.values())) == 2


def test_questions_on_one_document_stay_together():
    pool = make_pool()
    assert len({serve(pool, job(("document", 4000), (n, 40), now=2.0 * n)).target for n in range(20)}) == 1


def test_a_burst_that_shares_a_cold_prefix_prefills_it_once():
    pool = taught(make_pool())
    requests = [job(("document", 20_000), (n, 50)) for n in range(6)]
    bookings = [booking for request in requests for booking in pool.submit(request, 0.0)]
    pool.first_output(bookings[0], 2.1)
    bookings += pool.poll(2.1)
    assert len(bookings) == 6
    assert sum(booking.new_tokens for booking in bookings) < 21_000


@pytest.mark.parametrize(("backlog", "waits"), [(15_000, True), (150_000, False)])
def test_a_job_waits_for_its_warm_target_only_while_that_is_cheaper(backlog, waits):
    pool = taught(make_pool(targets=2))
    warm = serve(pool, job(("document", 10_000), now=-20.0), ttft=1.1).target
    send(pool, job(pinned=warm, extra_tokens=backlog))
    decisions = pool.submit(job(("document", 10_000), ("question", 50)), 0.0)
    assert [booking.target is warm for booking in decisions] == ([] if waits else [False])


def test_a_hot_prefix_spreads_when_its_target_is_crowded():
    pool = taught(make_pool())
    for n in range(100):
        pool.first_output(send(pool, job(("system", 4000), (n, 32), now=n / 2)), n / 2 + 0.05)
    assert min(target.load for target in pool.targets) >= 15


def test_load_that_came_another_way_is_avoided():
    pool = taught(make_pool(targets=2))
    busy, idle = pool.targets
    for second in range(2):
        pool.observe(busy, Gauges(running=40, waiting=0, cache_usage=0.5), float(second))
    assert pool.describe(busy)["foreign_requests"] == 40
    assert {serve(pool, job((n, 500), now=2.0 + 2 * n)).target for n in range(10)} == {idle}


def test_a_target_whose_first_token_is_overdue_is_avoided():
    pool = taught(make_pool(targets=2))
    stuck = serve(pool, job(("chat", 2000), now=-20.0)).target
    send(pool, job(("lost", 100), pinned=stuck))
    assert send(pool, job(("chat", 2100), now=10.0)).target is not stuck


def test_a_loaded_adapter_is_preferred():
    pool = make_pool()
    for target in pool.targets:
        target.adapters = frozenset({"sql"})
    pool.targets[2].active_adapters = frozenset({"sql"})
    assert {serve(pool, job((n, 500), now=2.0 * n, adapter="sql")).target for n in range(8)} == {
        pool.targets[2]
    }


def test_a_session_is_a_hint_that_a_cache_outweighs():
    pool = make_pool()
    (hinted,) = {serve(pool, job((n, 100), now=2.0 * n, session="s")).target for n in range(8)}
    other = next(target for target in pool.targets if target is not hinted)
    serve(pool, job(("document", 20_000), now=20.0, pinned=other), ttft=1.5)
    assert send(pool, job(("document", 20_000), ("question", 50), now=30.0, session="s")).target is other


def test_a_host_hit_is_worth_less_than_a_gpu_hit_and_more_than_a_miss():
    pool = taught(make_pool(targets=3))
    gpu, host, cold = pool.targets
    announce(gpu, Tier.GPU, ("document", 8000))
    announce(host, Tier.HOST, ("document", 8000))
    terms = pool.explain(job(("document", 8000), ("question", 50)), 0.0).terms
    assert terms[gpu]["cost"] < terms[host]["cost"] < terms[cold]["cost"]


def test_a_tier_that_is_slower_than_computing_is_shunned_and_reported():
    pool = taught(make_pool(targets=2))
    slow, cold = pool.targets
    for n in range(12):
        announce(slow, Tier.DISK, (n, 8000))
        serve(pool, job((n, 8000), ("question", 50), now=10.0 * n, pinned=slow), ttft=4.0)
    announce(slow, Tier.DISK, ("document", 8000))
    assert pool.describe(slow)["fetch_is_slower"]
    assert send(pool, job(("document", 8000), ("question", 50), now=200.0)).target is cold


def test_on_a_hybrid_model_a_prefix_returns_to_where_it_will_gain_a_state():
    pool = make_pool()
    for target in pool.targets:
        target.cache.configure(784, 690_000, hybrid=True)
    bookings = [serve(pool, job(("document", 8192), (n, 900), now=5.0 * n), ttft=0.6) for n in range(4)]
    assert len({booking.target for booking in bookings}) == 1
    assert [booking.match.cached for booking in bookings] == [0, 0, 7840, 7840]


def test_prompts_that_wait_for_room_do_not_make_their_target_look_stuck():
    pool = taught(make_pool(targets=2, capacity=100_000))
    full = pool.targets[0]
    pool.first_output(pool.book(job(("running", 98_000)), full, 0.0), 10.0)
    for number in range(8):
        pool.book(job((number, 6000), now=10.0), full, 10.0)
    terms = pool.explain(job(("next", 200), now=40.0), 40.0).terms[full]
    assert terms["waiting"] < 1 < terms["memory"]


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.GPU])
def test_with_a_host_tier_a_new_conversation_shuns_the_target_where_more_are_paused(tier):
    pool = taught(make_pool(targets=2, capacity=1_000_000))
    for target in pool.targets:
        announce(target, tier, ("old", 160))
    pressed(pool)
    crowded, roomy = pool.targets
    for chat in range(6):
        serve(pool, job((chat, 10_000), now=2.0 * chat, pinned=crowded if chat else roomy), 1.0, tokens=2)
    terms = pool.explain(job(("new", 500), now=20.0), 20.0).terms
    assert (terms[crowded]["affinity"] > terms[roomy]["affinity"]) == (tier is Tier.HOST)
