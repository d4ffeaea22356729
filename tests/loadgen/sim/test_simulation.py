import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from loadgen.engine.profile import load_profile
from loadgen.sim import fleet
from loadgen.sim.coarse import coarse_block_size
from loadgen.sim.command import main
from loadgen.sim.prompts import PiecePrompt
from loadgen.sim.run import simulate
from loadgen.sim.scenario import AddReplica, RemoveReplica, Scenario, SetSpeed
from loadgen.workloads.base import Request
from policies.jobs import Reason, Refusal
from policies.pool import Pool
from replica.command.errors import UsageError

DENSE, HYBRID = load_profile("dense-8b"), load_profile("hybrid-27b")
TRACE = Path(__file__).parents[2] / "fixtures" / "h100" / "hybrid-27b-replay-light.jsonl.xz"


def request(*pieces, outputs=20, time=0.0, **more):
    ids, tokens = zip(*pieces, strict=True)
    return Request(np.array(ids, dtype=np.uint64), np.array(tokens), outputs, time, **more)


def open_loop(requests):
    return SimpleNamespace(requests=lambda: iter(requests))


def tenants(count=80, gap=0.5):
    return open_loop([request((n * n % 7, 4000), (100 + n, 900), time=n * gap) for n in range(count)])


@pytest.fixture
def pools(monkeypatch):
    """The run's pools, each with the jobs and scrapes that it saw."""
    made = []

    class Watched(Pool):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.jobs, self.seen, self.heard, self.hits = [], [], [], []
            made.append(self)

        def submit(self, job, now):
            self.jobs.append(job)
            if job.tenant == "refused":
                return [Refusal(job, Reason.OVERLOADED, retry_after=3)]
            return super().submit(job, now)

        def observe(self, target, gauges, now):
            self.seen += [(now, gauges.running, b.first_output, b.output_tokens) for b in target.bookings]
            super().observe(target, gauges, now)

        def hear(self, router, report, now):
            self.heard.append(now)
            super().hear(router, report, now)

        def release(self, booking, outcome, now):
            self.hits.append((booking.match.cached, booking.cached_tokens))
            super().release(booking, outcome, now)

    monkeypatch.setattr(fleet, "Pool", Watched)
    return made


def test_prompts_share_keys_for_as_long_as_their_pieces_agree():
    def shared(one, other):
        ours, theirs = (PiecePrompt(request(*pieces)).keys(16) for pieces in (one, other))
        return len(set(ours) & set(theirs))

    assert shared([(1, 40), (2, 100)], [(1, 40), (9, 0), (2, 60)]) == 6
    assert shared([(1, 40), (2, 100)], [(1, 48), (2, 100)]) == 2
    assert shared([(1, 32), (2, 32), (3, 32)], [(2, 32), (1, 32), (3, 32)]) == 0
    assert shared([(0, 32), (3, 32)], [(0, 32), (4, 32)]) == 2


def test_keys_spread_over_their_low_bits():
    assert len({key % 256 for key in PiecePrompt(request((1, 256_000))).keys(256)}) > 230


def test_a_run_repeats_exactly_and_counts_every_request():
    scenario = Scenario(DENSE.but(blocks=1500), 2, block_size=128, routers=2)
    results = simulate(tenants(), scenario)
    assert results == simulate(tenants(), scenario)
    assert len(results) == 80
    assert all(
        r.scheduled < r.first_token < r.ended and r.cached_tokens <= r.ideal_cached_tokens for r in results
    )


@pytest.mark.parametrize(
    "profile", [DENSE.but(blocks=700), HYBRID.but(blocks=70), HYBRID.but(blocks=25, host_cache=3)]
)
def test_events_let_a_router_predict_every_hit(pools, profile):
    simulate(tenants(40, gap=3), Scenario(profile, 1, "round_robin"))
    expected, reported = zip(*pools[0].hits, strict=True)
    assert expected == reported
    assert len(set(reported)) > 1


def test_a_pool_sees_only_what_a_router_would(pools):
    requests = [request((1, 100), outputs=400), request((2, 100), outputs=400, time=10, streamed=False)]
    simulate(open_loop(requests), Scenario(DENSE, 1, "round_robin"))
    assert [job.max_tokens for job in pools[0].jobs] == [None, None]
    streamed, whole = pools[0].seen[:2], pools[0].seen[2:]
    assert [(at, tokens) for at, _, _, tokens in streamed] == [
        (1, pytest.approx(147, abs=2)),
        (2, pytest.approx(294, abs=2)),
    ]
    assert {seen[1:] for seen in whole} == {(1, None, 0)}


def test_routers_share_the_traffic_and_hear_each_other(pools):
    simulate(tenants(20), Scenario(DENSE, 2, "round_robin", routers=2, block_size=256))
    assert min(len(pool.jobs) for pool in pools) > 3
    assert pools[0].heard[:3] == pytest.approx([0.1, 0.2, 0.3])


def test_a_refused_user_tries_twice_more_and_goes_on(pools):
    turns = [
        request((1, 100), time=1, tenant="refused"),
        request((2, 100), time=2),
        request((3, 100), time=50),
    ]
    results = simulate(SimpleNamespace(duration=30, users=lambda: [iter(turns)]), Scenario(DENSE, 1))
    assert [(r.scheduled, r.error) for r in results] == [
        (1, "refused"),
        (4, "refused"),
        (7, "refused"),
        (9, None),
    ]


def test_requests_that_no_replica_can_take_are_errors(pools):
    requests = [request((1, 200_000)), request((1, 0)), request((1, 9), outputs=0), request((1, 9), time=9)]
    results = simulate(open_loop(requests), Scenario(DENSE, 1, changes=(RemoveReplica(5, 0),)))
    assert [result.error for result in results] == ["too_long", "empty_prompt", None, "no_replica"]


def test_the_fleet_changes_on_time():
    changes = (AddReplica(10), RemoveReplica(20, 0), SetSpeed(30, 1, 0.5))
    requests = [request((n, 1000), time=n + 0.5) for n in range(40)]
    results = simulate(open_loop(requests), Scenario((DENSE,), policy="round_robin", changes=changes))
    shares = [Counter(r.replica for r in list(results)[at : at + 10]) for at in (0, 10, 20)]
    assert shares == [{"replica-0": 10}, {"replica-0": 5, "replica-1": 5}, {"replica-1": 10}]
    before, after = (r.ended - r.first_token for r in (results[25], results[35]))
    assert after == pytest.approx(2 * before)


def test_only_large_dense_workloads_get_coarser_blocks():
    large, small = (open_loop([request((1, 13_000))] * count) for count in (500, 50))
    assert [coarse_block_size(large, DENSE), coarse_block_size(small, DENSE)] == [128, 16]
    assert coarse_block_size(large, HYBRID) == 784


def test_the_command_prints_only_json(capsys):
    arguments = ["--trace", str(TRACE), "--profile", "dense-8b", "--replicas", "4"]
    assert main([*arguments, "--policy", "round_robin,cache_aware", "--json"], "simulate") == 0
    blind, aware = json.loads(capsys.readouterr().out)
    assert (blind["policy"], blind["kind"], blind["requests"]) == ("round_robin", "simulated", 57)
    assert 0 < blind["ttft_s"]["p50"] < blind["ttft_s"]["p90"] < blind["ttft_s"]["p99"]
    assert aware["hit_rate"] > blind["hit_rate"]


def test_ctrl_c_keeps_the_results_so_far(capsys, monkeypatch):
    submit = Pool.submit

    def interrupt(self, job, now):
        if now > 20:
            raise KeyboardInterrupt
        return submit(self, job, now)

    monkeypatch.setattr(Pool, "submit", interrupt)
    assert main(["--trace", str(TRACE), "--json"], "simulate") == 130
    (only,) = json.loads(capsys.readouterr().out)
    assert only["interrupted"]
    assert 0 < only["completed"] == only["requests"] < 57


def test_a_wrong_policy_is_named():
    with pytest.raises(UsageError, match="did you mean round_robin"):
        main(["--policy", "random,round-robin"], "simulate")
