"""Each reimplemented rule, on both sides of the thresholds that define it."""

import pytest

from policies.jobs import Outcome
from policies.target import Gauges
from tests.support.pools import job, make_pool, send, serve


def warm_and_cold(policy, streams=0, queued=0):
    """Two targets. The first holds 1,024 tokens of `doc`, and has the given load."""
    pool = make_pool(policy, targets=2)
    warm, cold = pool.targets
    serve(pool, job(("doc", 1024), pinned=warm))
    for _ in range(streams):
        pool.first_output(send(pool, job(pinned=warm)), 1.0)
    if queued:
        send(pool, job(pinned=warm, extra_tokens=queued))
    return pool, warm, cold


def choice(pool, new_tokens):
    return pool.explain(job(("doc", 1024), ("new", new_tokens)), 2.0).choice


@pytest.mark.parametrize(("streams", "stays"), [(3, True), (5, False)])
def test_kv_aware_multiplies_tokens_by_requests(streams, stays):
    pool, warm, cold = warm_and_cold("vllm_router_kv_aware", streams)
    assert choice(pool, 256) is (warm if stays else cold)


@pytest.mark.parametrize("policy", ["sglang", "sglang_exact", "vllm_router_cache_aware"])
@pytest.mark.parametrize(
    ("streams", "new", "stays"), [(64, 16, True), (65, 16, False), (1, 2300, True), (1, 2400, False)]
)
def test_sglang_follows_a_30_percent_match_until_loads_are_64_apart(policy, streams, new, stays):
    pool, warm, cold = warm_and_cold(policy, streams)
    assert choice(pool, new) is (warm if stays else cold)


@pytest.mark.parametrize(("policy", "stays"), [("sglang", True), ("sglang_exact", False)])
def test_only_the_exact_index_sees_evictions(policy, stays):
    pool, warm, cold = warm_and_cold(policy, streams=1)
    warm.cache.forget()
    assert choice(pool, 16) is (warm if stays else cold)


@pytest.mark.parametrize(
    ("queued", "new", "stays"), [(286_000, 256, True), (287_000, 256, False), (2000, 272, False)]
)
def test_llm_d_guide_keeps_to_an_80_percent_match_until_it_is_18_seconds_behind(queued, new, stays):
    pool, warm, cold = warm_and_cold("llm_d_guide", queued=queued)
    assert choice(pool, new) is (warm if stays else cold)


@pytest.mark.parametrize(("new", "stays"), [(400, True), (600, False)])
def test_llm_d_chart_weighs_a_match_at_3_and_a_queue_at_2(new, stays):
    pool, warm, cold = warm_and_cold("llm_d_chart", queued=16)
    send(pool, job(pinned=warm))
    assert choice(pool, new) is (warm if stays else cold)


def test_dynamo_counts_a_prefix_in_flight_once():
    pool, warm, cold = warm_and_cold("dynamo")
    for n in range(3):
        pool.first_output(send(pool, job(("doc", 1024), (n, 160), pinned=warm)), 1.0)
    terms = pool.explain(job(("doc", 1024), ("new", 160)), 2.0).terms
    assert (terms[warm]["cost"], terms[cold]["cost"]) == (160 + 1024 + 4 * 160, 2 * 1184)


def test_dynamos_queue_holds_in_order_while_every_target_is_behind():
    pool = make_pool("dynamo_queue", targets=1)
    long = send(pool, job(extra_tokens=20_000))
    first, second = job(("a", 4000)), job(("b", 16))
    assert pool.submit(first, 0.0) == pool.submit(second, 0.0) == []
    pool.release(long, Outcome.SERVED, 1.0)
    assert [booking.job for booking in pool.poll(1.0)] == [first, second]


@pytest.mark.parametrize(
    ("streams", "gauges", "stays"),
    [(8, (8, 0, 0.8), True), (13, (13, 0, 0.1), False), (1, (1, 9, 0.1), False), (1, (1, 0, 0.81), False)],
)
def test_smg_follows_any_match_unless_its_holder_is_hot_or_full(streams, gauges, stays):
    pool, warm, cold = warm_and_cold("smg", streams)
    pool.observe(warm, Gauges(*gauges), 1.5)
    assert choice(pool, 10_000) is (warm if stays else cold)
