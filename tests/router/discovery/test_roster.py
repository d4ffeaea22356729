from types import SimpleNamespace

import pytest

from router.discovery.roster import Pod, Roster

A, B = "http://127.0.0.2:8000", "http://127.0.0.3:8000"
FIRST, SECOND = Pod("models", "vllm-0", "1"), Pod("models", "vllm-0", "2")


class Fleet:
    """Its removals stay draining until `drained`."""

    def __init__(self):
        self.replicas, self.renewed, self.room = {}, [], 10

    def add(self, url):
        if len(self.replicas) >= self.room:
            raise ValueError("full")
        self.replicas[url] = SimpleNamespace(draining=False)

    def remove(self, url):
        self.replicas[url].draining = True

    def renew(self, url):
        self.renewed.append(url)

    def drained(self):
        self.replicas = {url: self.replicas[url] for url in self.serving}

    @property
    def serving(self):
        return {url for url, replica in self.replicas.items() if not replica.draining}


@pytest.fixture
def fleet():
    return Fleet()


@pytest.fixture
def roster(fleet):
    return Roster(fleet)


def test_a_replica_that_was_given_stays_when_its_pod_goes(fleet, roster):
    fleet.add(A)
    roster.update("pods", {A: FIRST, B: SECOND})
    assert fleet.serving == {A, B}
    roster.update("pods", {})
    assert fleet.serving == {A}


def test_a_replica_stays_while_any_source_sees_it(fleet, roster):
    roster.update("pods", {A: FIRST})
    roster.update("name", {A: None})
    assert roster.seen == {A: FIRST}
    roster.update("pods", {})
    assert (fleet.serving, fleet.renewed) == ({A}, [])
    roster.update("name", {})
    assert fleet.serving == set()


@pytest.mark.parametrize("between", [[], [{}], [{}, {B: None}]])
def test_an_address_that_passes_to_another_pod_is_renewed_once(fleet, roster, between):
    for seen in ({A: FIRST}, *between, {A: SECOND}, {A: SECOND}):
        roster.update("pods", seen)
    assert (fleet.serving, fleet.renewed) == ({A}, [A])


def test_a_pod_that_is_ready_again_keeps_its_index(fleet, roster):
    for seen in ({A: FIRST}, {}, {A: FIRST}):
        roster.update("pods", seen)
    assert (fleet.serving, fleet.renewed) == ({A}, [])


@pytest.mark.parametrize("gone", [False, True])
def test_a_replica_that_the_operator_drained_stays_out_until_another_pod_has_its_address(fleet, roster, gone):
    roster.update("pods", {A: FIRST})
    fleet.remove(A)
    if gone:
        fleet.drained()
    roster.update("pods", {A: FIRST, B: None})
    assert fleet.serving == {B}
    roster.update("pods", {A: SECOND})
    assert fleet.serving == {A}


def test_a_pod_may_go_after_the_operator_has_removed_its_replica(fleet, roster):
    roster.update("pods", {A: FIRST})
    fleet.replicas.clear()
    roster.update("pods", {})
    assert fleet.replicas == {}


def test_a_full_fleet_leaves_the_rest_out(fleet, roster, caplog):
    fleet.room = 1
    roster.update("name", {A: None, B: None})
    assert fleet.serving == {A}
    assert "left out" in caplog.text
