"""`cache_aware` against the engine model, on small fleets under pressure."""

from dataclasses import replace
from random import Random

import pytest

from loadgen.engine.profile import load_profile
from loadgen.report.summary import Targets, summarize
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario, SetSpeed
from loadgen.suite.flood import Flood, measure
from loadgen.workloads.base import Request
from loadgen.workloads.options import WorkloadOptions, open_traffic
from loadgen.workloads.pieces import listed

pytestmark = pytest.mark.integration

HYBRID = Scenario(load_profile("hybrid-27b"), replicas=2)
PEER = "vllm_router_kv_aware"


def play(scenario, warmup=0.15, **workload):
    results = simulate(open_traffic(WorkloadOptions(**workload)).at(), scenario, ideal=False)
    return summarize(results, Targets(), warmup)


class LongChats:
    """Sixteen users whose contexts together are 1.4 times the two caches."""

    duration = 900.0

    def users(self):
        return [self.turns(user, Random(user)) for user in range(16)]

    def turns(self, user, random):
        for turn in range(1000):
            yield Request(*listed([(user, 50_000 + 200 * turn)]), 100, time=random.uniform(5, 20))


def test_with_no_pressure_nothing_waits():
    summary = play(HYBRID, workload="shared-prompt", rate=2, requests=200)
    assert (summary.held_s.max, summary.good_share) == (0, 1)


def test_goodput_survives_twice_the_load_that_the_fleet_can_serve():
    workload = {"workload": "unique", "rate": 11, "requests": 1200}
    ours, peer = play(HYBRID, **workload), play(replace(HYBRID, policy=PEER), **workload)
    assert ours.goodput > 4.5 > 4 * peer.goodput
    assert ours.held_s.max < 45
    assert 0 < ours.refused < 0.6 * ours.requests


def test_conversations_that_outgrow_the_cache_take_turns_and_none_is_refused():
    scenario = replace(HYBRID, profile=HYBRID.profile.but(blocks=400))
    ours, peer = (
        summarize(simulate(LongChats(), replace(scenario, policy=policy), ideal=False), Targets(), 0.15)
        for policy in ("cache_aware", PEER)
    )
    assert ours.refused == 0
    assert ours.hit_rate > peer.hit_rate
    assert ours.goodput > 2 * peer.goodput


def test_a_replica_that_slows_down_gets_less():
    scenario = replace(HYBRID, changes=(SetSpeed(at=30, replica=0, speed=0.2),))
    summary = play(scenario, warmup=0.4, workload="unique", rate=2, requests=400)
    assert summary.replica_requests.get("replica-0", 0) < 0.25 * summary.requests
    assert summary.good_share > 0.95


def test_two_routers_do_about_as_well_as_one():
    workload = {"workload": "chat", "rate": 8, "requests": 800}
    one, two = play(HYBRID, **workload), play(replace(HYBRID, routers=2), **workload)
    assert two.goodput > 0.95 * one.goodput
    assert two.hit_rate > 0.95 * one.hit_rate


def test_a_flood_leaves_another_tenant_its_latency():
    flooded = measure(Flood("hybrid-27b", "rag", rate=0.5, flood_rate=14), seeds=1)
    assert flooded.flooded_p90_s < 1.5 * flooded.calm_p90_s


def test_a_batch_of_many_clients_who_each_wait_for_a_reply_loses_no_request():
    summary = play(replace(HYBRID, replicas=4), workload="unique", users=400, requests=2000)
    assert summary.held_s.max > 40
    assert summary.refused == 0
