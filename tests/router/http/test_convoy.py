"""Tasks in a convoy take each phase together, and are still ordinary tasks."""

import asyncio
from contextvars import ContextVar

import pytest
import uvloop

from router.http.convoy import Convoy, Stop

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run])


async def waiting(convoy, *bodies):
    """A task for each, which has come to its stop."""

    async def ride(stop, body):
        await stop
        return await body()

    stops = [Stop(convoy) for _ in bodies]
    tasks = [asyncio.create_task(ride(*pair)) for pair in zip(stops, bodies, strict=True)]
    await asyncio.sleep(0)
    return stops, tasks


@pytest.mark.parametrize(("turn_secs", "order"), [(600, "aaabbbccc|"), (-1, "a|aabbbccc")])
def test_each_phase_runs_for_all_and_the_loop_waits_no_longer_than_a_turn(run, turn_secs, order):
    async def main():
        async def phases():
            for name in "abc":
                seen.append(name)
                await convoy.next_phase()

        convoy, seen = Convoy(turn_secs), []
        stops, tasks = await waiting(convoy, phases, phases, phases)
        assert all(stop.go() for stop in stops)
        assert not stops[0].go()
        asyncio.get_running_loop().call_soon(seen.append, "|")
        await asyncio.gather(*tasks)
        return "".join(seen)

    assert run(main()) == order


def test_a_task_that_is_alone_does_not_stop(run):
    async def main():
        assert not list(Convoy().next_phase())

    run(main())


def test_a_task_can_be_cancelled_at_its_stop_and_between_phases(run):
    async def main():
        async def victim():
            await convoy.next_phase()
            return "went on"

        async def other():
            tasks[0].cancel()
            await convoy.next_phase()
            return "went on"

        convoy = Convoy()
        stops, tasks = await waiting(convoy, victim, other, victim)
        stops[0].go()
        stops[1].go()
        tasks[2].cancel()
        await asyncio.wait(tasks)
        assert [task.cancelled() or task.result() for task in tasks] == [True, "went on", True]
        assert not convoy.waiting

    run(main())


def test_a_task_keeps_its_timeouts_and_its_context(run):
    async def main():
        async def body():
            mine.set(asyncio.current_task())
            await convoy.next_phase()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await Stop(convoy)
            return mine.get()

        convoy, mine = Convoy(), ContextVar("mine")
        stops, tasks = await waiting(convoy, body, body)
        for stop in stops:
            stop.go()
        assert await asyncio.gather(*tasks) == tasks

    run(main())


def test_it_gets_as_much_time_as_the_rest_of_a_busy_loop(run, monkeypatch):
    async def main():
        async def light():
            clock[0] += 1

        convoy = Convoy(2)
        stops, tasks = await waiting(convoy, *[light] * 200)
        assert all(stop.go() for stop in stops)
        served = []
        while convoy.waiting:
            await asyncio.sleep(0)
            clock[0] += 50  # as when many long prompts each take their slice
            served.append(sum(task.done() for task in tasks))
        return served

    clock = [0]
    monkeypatch.setattr("router.http.convoy.monotonic", lambda: clock[0])
    assert run(main()) == [3, 54, 105, 156, 200]
