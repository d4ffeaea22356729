"""A request leaves no cycle behind. The collector seldom runs, so each would keep a prompt for long."""

import gc
from contextlib import contextmanager

import pytest

from policies.index.updates import Group, Kind, Layout, Update
from policies.jobs import Job, Outcome, Slicing
from router.http.downstream import Downstream
from router.proxy import dispatcher
from router.proxy.exchange import Exchange
from tests.support.pools import job, make_pool, pressed, taught
from tests.support.scripted import chat, request_bytes, rig, stall, status
from tests.support.waiting import eventually_async


@contextmanager
def no_cycles():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        assert not [type(each) for each in gc.garbage if type(each) in (Job, Exchange, Downstream)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


async def test_requests_that_are_served_fail_or_are_left():
    async def drop(seen):
        seen.drop()

    async with rig(2) as r:
        with no_cycles():
            for stream in (False, True):
                assert (await r.post(chat(stream=stream))).status == 200
            assert (await r.post(headers={"x-kvroute-max-hold-secs": "x"})).status == 400
            r.script(stall)
            _, writer = await r.connect(request_bytes())
            await eventually_async(lambda: len(r.seen) == 3)
            writer.close()
            for script, code in ((status(500), 500), (drop, 502)):
                r.script(script)
                assert (await r.post()).status == code
            await r.http.close()
            await eventually_async(lambda: r.idle and not r.router.server.connections)


@pytest.mark.parametrize("outcome", [Outcome.SERVED, Outcome.ABANDONED])
async def test_a_prompt_that_goes_in_slices(monkeypatch, outcome):
    monkeypatch.setattr(dispatcher, "monotonic", lambda: 0.0)
    pool = pressed(taught(make_pool(targets=1)))
    pool.targets[0].cache.apply(Update(reset=True, layout=Layout(16, {0: Group(Kind.FULL)}), complete=True))
    driver = dispatcher.Dispatcher("m", pool)
    with no_cycles():
        booking = await driver.decide(job(("long", 100_000), slicing=Slicing(100_000)))
        assert booking.job.whole
        driver.release(booking, outcome)
        del booking
