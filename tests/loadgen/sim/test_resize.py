"""Scaling in simulation, with the objects that the router runs."""

import json

import pytest

from loadgen.engine.profile import load_profile
from loadgen.sim import resize
from loadgen.sim.run import Simulation, simulate
from loadgen.sim.scaling import ScaledFleet
from loadgen.sim.scenario import AddReplica, Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic
from replica.command.errors import UsageError

HYBRID = load_profile("hybrid-27b")


def workload(name, rate, duration):
    return open_traffic(WorkloadOptions(workload=name, rate=rate, duration=duration)).at()


def scaled(workload, scenario):
    simulation = Simulation(workload, scenario, fleet=ScaledFleet)
    simulation.run()
    return simulation


def test_while_the_fleet_stays_as_it_is_scaling_changes_nothing():
    chat, scenario = workload("chat", 3, 30), Scenario(HYBRID)
    assert scaled(chat, scenario).results == simulate(chat, scenario)


@pytest.mark.parametrize("states", ["chunk_ends", "checkpoints"])
@pytest.mark.parametrize("routers", [1, 2])
def test_a_hybrid_replica_is_warmed_once_and_its_first_request_hits(states, routers):
    scenario = Scenario(HYBRID.but(states=states), 1, routers=routers, changes=(AddReplica(10),))
    simulation = scaled(workload("shared-prompt", 5, 20), scenario)
    first = next(result for result in simulation.results if result.replica == "replica-1")
    assert first.cached_tokens == 5 * 784
    assert 5 * 784 <= simulation.fleet.warmed_tokens < 6 * 784


@pytest.mark.integration
def test_a_handover_at_least_halves_the_rise_in_ttft_after_a_removal(capsys):
    resize.main(
        ["--workload", "agents", "--users", "48", "--change-at", "80", "--seeds", "2", "--json"], "resize"
    )
    p90 = json.loads(capsys.readouterr().out)["p90_ttft_s"]["remove"]
    assert p90["plain"] > 1.3 * p90["unchanged"]
    assert p90["helped"] - p90["unchanged"] < (p90["plain"] - p90["unchanged"]) / 2


def test_a_workload_that_ends_before_the_change_is_refused():
    with pytest.raises(UsageError, match="sends nothing after 120 s"):
        resize.main(["--requests", "3", "--seeds", "1"], "resize")
