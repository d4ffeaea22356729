import json
from types import SimpleNamespace

import pytest

from loadgen.engine.profile import load_profile
from loadgen.plan.command import main
from loadgen.plan.sizing import smallest_fleet
from loadgen.report.summary import Targets, summarize
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic


def summary(good_share, latency):
    return SimpleNamespace(good_share=good_share, e2e_s=SimpleNamespace(mean=latency), refused=0)


@pytest.mark.parametrize("needed", [1, 2, 4, 5, 37, 64])
def test_the_smallest_fleet_is_found(needed):
    size = smallest_fleet(lambda n: summary(float(n >= needed), 100 / n), start=4, most=64)
    assert (size.replicas, size.enough) == (needed, True)


def test_the_search_ends_when_no_fleet_is_enough():
    capped = smallest_fleet(lambda n: summary(0, 100 / n), start=4, most=50)
    hopeless = smallest_fleet(lambda n: summary(0.5, 7), start=4, most=256)
    assert [(size.replicas, size.enough) for size in (capped, hopeless)] == [(50, False), (8, False)]


@pytest.mark.integration
def test_each_answer_passes_and_one_replica_fewer_fails(capsys):
    assert (
        main(
            ["--workload=documents", "--rate=4", "--duration=60", "--warmup=0", "--headroom", "--json"],
            "plan",
        )
        == 0
    )
    rows = {(row["policy"], row["host_cache"]): row for row in json.loads(capsys.readouterr().out)}
    assert list(rows) == [("round_robin", 0), ("cache_aware", 0), ("round_robin", 4), ("cache_aware", 4)]
    assert rows["cache_aware", 0]["replicas"] < rows["round_robin", 0]["replicas"]
    workload = open_traffic(WorkloadOptions(workload="documents", rate=4, duration=60)).at()
    for (policy, host_cache), row in rows.items():
        profile = load_profile("hybrid-27b").but(host_cache=host_cache)
        fewer = simulate(workload, Scenario(profile, row["replicas"] - 1, policy))
        assert summarize(fewer, Targets()).good_share < 0.9 <= row["good_share"]
        assert row["knee"]["load"] >= 4


def test_targets_that_no_fleet_meets_give_no_number(capsys):
    assert (
        main(["--requests=10", "--rate=0.1", "--ttft-target=0.001", "--host-cache=0", "--json"], "plan") == 1
    )
    assert [row["replicas"] for row in json.loads(capsys.readouterr().out)] == [None, None]


@pytest.mark.parametrize(("rate", "is_burst"), [(20, True), (0.05, False)])
def test_a_short_burst_is_not_passed_off_as_a_steady_rate(capsys, rate, is_burst):
    main(["--workload=unique", "--requests=8", f"--rate={rate}", "--host-cache=0"], "plan")
    assert ("This sizes a burst" in capsys.readouterr().out) == is_burst
