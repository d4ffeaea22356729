"""The desired size of a fleet, under a load that is set by hand."""

import pytest

from policies.scaling.scaler import Scaler
from policies.target import Target
from tests.support.pools import finish, job, make_pool, send, taught


class Bench:
    def __init__(self, targets=4, capacity=0):
        self.pool = taught(make_pool(targets=targets, capacity=capacity))
        self.scaler, self.now = Scaler(self.pool, None), 0.0

    def run(self, seconds, work=0.0):
        """With so many seconds of prefill a second. Gives each figure that was asked for."""
        asked = []
        for _ in range(seconds):
            self.now += 1
            self.pool.targets[0].worked += work
            self.scaler.tick(self.now)
            if self.scaler.demand.desired not in asked[-1:]:
                asked.append(self.scaler.demand.desired)
        return asked


def test_an_idle_fleet_keeps_its_size_for_a_while_and_then_needs_one():
    bench = Bench()
    assert bench.run(120) == [4]
    assert bench.run(600) == [4, 1]


@pytest.mark.parametrize("targets", [2, 8])
def test_the_figure_follows_the_work_and_not_the_fleet(targets):
    assert Bench(targets).run(400, work=2.5)[-1] == 5


def test_it_rises_within_a_minute_and_falls_only_after_minutes():
    bench = Bench(2)
    bench.run(200, work=1)
    assert bench.run(60, work=4)[-1] >= 5
    assert min(bench.run(120, work=1)) >= 5
    assert bench.run(600, work=1)[-1] == 2


def test_a_load_that_wavers_about_a_boundary_does_not_move_it():
    bench = Bench()
    bench.run(200, work=1.9)
    assert {figure for work in (1.7, 2.0) * 5 for figure in bench.run(200, work)} == {4}


def test_the_misses_after_a_removal_do_not_ask_for_the_replica_back():
    bench = Bench()
    assert bench.run(400, work=1.45)[-1] == 3
    bench.pool.remove(bench.pool.targets[-1])
    assert bench.run(30, work=3) + bench.run(100, work=1.45) == [3, 3]


def test_with_no_replica_available_the_figure_stands():
    bench = Bench()
    bench.run(200, work=2)
    for target in bench.pool.targets:
        target.available = False
    assert bench.run(600) == [4]


def test_data_parallel_ranks_count_as_one_replica():
    bench = Bench(targets=1)
    bench.pool.add(Target(bench.pool.targets[0].url, rank=1), 0.0)
    assert bench.run(200, work=2.1) == [1, 2]


def test_running_requests_need_room():
    bench = Bench(targets=2, capacity=10_000)
    for target in bench.pool.targets:
        booking = bench.pool.book(job((target.url, 9500)), target, 0.0)
        bench.pool.first_output(booking, 1.0)
    assert bench.run(100)[-1] == 3
    assert max(needs := bench.scaler.demand.needs) == needs.memory


def test_requests_that_were_held_ask_for_more_and_the_figure_does_not_run_away():
    bench = Bench()
    for target in bench.pool.targets:
        bench.pool.first_output(bench.pool.book(job((target.url, 100), now=-30), target, 0.0), 0.04)
    assert bench.run(600) == [4, 6]


@pytest.mark.parametrize(("capacity", "desired"), [(1_000_000, 1), (100_000, 3)])
def test_a_working_set_keeps_the_replicas_that_it_needs(capacity, desired):
    """All hits, so next to no work; but one small cache could not hold the prefixes."""
    bench = Bench(capacity=capacity)
    for number in range(400):
        now = number / 3
        pieces = (f"tenant {number % 16}", 16_000), (f"question {number}", 300)
        booking = send(bench.pool, job(*pieces, now=now, pinned=bench.pool.targets[number % 4], max_hold=0))
        bench.scaler.tick(now)
        finish(bench.pool, booking, now + 0.03 + booking.work, tokens=1)
    assert bench.scaler.demand.needs.compute == pytest.approx(desired - 0.3, abs=0.7)
