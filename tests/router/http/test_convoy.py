"""Riders take each phase together, and wait, time out and are cancelled as tasks are."""

import asyncio

import pytest
import uvloop

from router.http.convoy import Convoy, Rider, Stop

pytestmark = pytest.mark.parametrize("run", [asyncio.run, uvloop.run])


def riding(convoy, *bodies):
    """A rider for each, and a future for how it ended."""

    async def ride(body, end):
        try:
            end.set_result(await body())
        except BaseException as error:
            end.set_result(type(error))

    ends = [convoy.loop.create_future() for _ in bodies]
    return [Rider(ride(*pair), convoy) for pair in zip(bodies, ends, strict=True)], ends


@pytest.mark.parametrize(("turn_secs", "order"), [(600, "aaabbbccc|"), (-1, "a|aabbbccc")])
def test_each_phase_runs_for_all_and_the_loop_waits_no_longer_than_a_turn(run, turn_secs, order):
    async def main():
        async def phases():
            for name in "abc":
                seen.append(name)
                await convoy.next_phase()

        convoy, seen = Convoy(turn_secs), []
        _, ends = riding(convoy, phases, phases, phases)
        asyncio.get_running_loop().call_soon(seen.append, "|")
        await asyncio.gather(*ends)
        return "".join(seen)

    assert run(main()) == order


def test_a_rider_that_is_alone_does_not_stop(run):
    async def main():
        assert not list(Convoy().next_phase().__await__())

    run(main())


def test_a_stop_holds_its_rider_until_told_and_can_be_used_again(run):
    async def main():
        async def twice():
            for _ in range(2):
                await stop
                passed.append(True)

        convoy, passed = Convoy(), []
        stop = Stop(convoy)
        riding(convoy, twice)
        for count in range(2):
            await asyncio.sleep(0.01)
            assert len(passed) == count
            assert (stop.go(), stop.go()) == (True, False)
        await asyncio.sleep(0.01)
        assert (len(passed), stop.go()) == (2, False)

    run(main())


@pytest.mark.parametrize("place", ["stop", "phase", "turn", "future", "future that is done"])
def test_a_rider_can_be_cancelled_wherever_it_waits_and_may_then_clean_up(run, place):
    async def main():
        async def victim():
            waits = {
                "stop": lambda: Stop(convoy),
                "phase": convoy.next_phase,
                "turn": lambda: asyncio.sleep(0),
            }
            try:
                await waits.get(place, lambda: future)()
            finally:
                cleaned.append(await asyncio.sleep(0.001, "cleaned"))

        async def other():
            if place == "future that is done":
                future.set_result(None)
            riders[0].cancel()
            await convoy.next_phase()
            return "went on"

        convoy, cleaned = Convoy(), []
        future = convoy.loop.create_future()
        riders, ends = riding(convoy, victim, other)
        assert await asyncio.gather(*ends) == [asyncio.CancelledError, "went on"]
        assert (cleaned, future.cancelled(), len(convoy.waiting)) == (["cleaned"], place == "future", 0)

    run(main())


def test_a_rider_that_is_cancelled_at_once_never_starts(run):
    async def main():
        _, ends = riding(Convoy(), lambda: asyncio.sleep(0))
        riders, never = riding(Convoy(), lambda: asyncio.sleep(0))
        riders[0].cancel()
        await ends[0]
        assert not never[0].done()

    run(main())


def test_futures_give_a_rider_their_results_and_errors(run):
    async def main():
        def waiting_for(work, *arguments):
            return lambda: asyncio.to_thread(work, *arguments)

        _, ends = riding(Convoy(), waiting_for(int, "7"), waiting_for(int, "seven"))
        return await asyncio.gather(*ends)

    assert run(main()) == [7, ValueError]


def test_a_timeout_is_told_from_a_cancellation(run):
    async def main():
        async def body():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await Stop(convoy)
            async with asyncio.timeout(None) as limit:
                limit.reschedule(0)
                convoy.loop.call_soon(riders[0].cancel)
                await convoy.loop.create_future()

        convoy = Convoy()
        riders, ends = riding(convoy, body)
        return await ends[0]

    assert run(main()) is asyncio.CancelledError


def test_a_rider_that_fails_is_reported_and_stops_no_other(run):
    async def main():
        async def failing():
            raise KeyError

        convoy, reports = Convoy(), []
        convoy.loop.set_exception_handler(lambda _, report: reports.append(type(report["exception"])))
        Rider(failing(), convoy)
        _, ends = riding(convoy, lambda: asyncio.sleep(0, "went on"))
        return await ends[0], reports

    assert run(main()) == ("went on", [KeyError])


def test_it_gets_as_much_time_as_the_rest_of_a_busy_loop(run, monkeypatch):
    async def main():
        async def light():
            clock[0] += 1

        convoy = Convoy(2)
        _, ends = riding(convoy, *[light] * 200)
        served = []
        while convoy.waiting:
            await asyncio.sleep(0)
            clock[0] += 50  # as when many long prompts each take their slice
            served.append(sum(end.done() for end in ends))
        return served

    clock = [0]
    monkeypatch.setattr("router.http.convoy.monotonic", lambda: clock[0])
    assert run(main()) == [3, 54, 105, 156, 200]
