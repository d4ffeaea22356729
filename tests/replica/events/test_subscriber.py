"""The subscriber on real ZMQ sockets."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from replica.events import sockets, subscriber
from replica.events.sequence import Counts
from replica.events.sources import EventSource
from replica.events.subscriber import Subscriber
from router.sync.feed import Feed
from router.tasks import Tasks
from tests.support.events import EventEngine, recording_target, removed, running, stored
from tests.support.ports import free_port
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration


@asynccontextmanager
async def following(source, **options):
    feed, counts = Feed(recording_target(), None, Tasks(), lambda: 0), Counts()
    async with running(Subscriber(source, feed, counts, **options).run()):
        yield feed.target.cache, counts


async def test_a_late_subscriber_replays_and_counts_no_copy_twice():
    async with EventEngine() as engine:
        frames = engine.send(stored(1), stored(2))
        async with following(engine.source) as (view, counts):
            await view.holds(1, 2)
            await engine.subscribed()
            await engine.socket.send_multipart(frames)
            engine.send(removed(1))
            await view.holds(2)
            assert (counts.batches, counts.restarts) == (2, 0)


async def test_a_dropped_removal_is_replayed_even_if_it_is_the_last_batch():
    async with EventEngine() as engine, following(engine.source) as (view, counts):
        await engine.subscribed()
        await view.holds()
        engine.send(stored(1), stored(2))
        engine.send(removed(1), lost=True)
        engine.send(stored(3))
        await view.holds(2, 3)
        assert counts.gaps == 1
        engine.send(removed(2), lost=True)
        await view.holds(3)


async def test_without_replay_a_gap_forgets_and_a_restart_begins_anew():
    async with EventEngine(replay=False) as engine, following(engine.source) as (view, counts):
        await engine.subscribed()
        engine.send(stored(1))
        await view.holds(1)
        engine.number = 50
        engine.send(stored(2))
        await view.holds(2, complete=False)
        engine.reboot()
        engine.send(stored(3))
        await view.holds(3)
        assert (counts.gaps, counts.restarts) == (1, 1)


async def test_batches_that_wait_together_make_few_updates():
    async with EventEngine() as engine, following(engine.source, gather_secs=lambda: 0.2) as (view, counts):
        await engine.subscribed()
        await view.holds()
        for number in range(1, 201):
            engine.send(stored(number), removed(number - 2))
        await view.holds(199, 200)
        assert view.updates < counts.batches == 200


async def test_broken_batches_are_counted_and_the_next_applied():
    async with EventEngine(replay=False) as engine, following(engine.source) as (view, counts):
        await engine.subscribed()
        engine.send(stored(1))
        engine.send(payload=b"\xc1 not msgpack")
        await engine.socket.send(b"one frame")
        engine.send(stored(2))
        await eventually_async(lambda: len(view.keys) == 2)
        assert (counts.broken, counts.gaps) == (2, 0)


async def test_a_clear_empties_the_index():
    async with EventEngine() as engine, following(engine.source) as (view, _):
        engine.send(stored(1))
        await view.holds(1)
        engine.send({"type": "AllBlocksCleared"}, stored(2))
        await view.holds(2)


@pytest.mark.parametrize("batches", [0, 1, 2, 5])
async def test_a_restart_is_seen_however_many_batches_it_has_sent_unheard(batches):
    async with EventEngine() as engine, following(engine.source) as (view, counts):
        engine.send(stored(100))
        engine.send(stored(101))
        await view.holds(100, 101)
        await engine.close()
        await view.is_lost()
        engine.reboot()
        await engine.open()
        for number in range(batches):
            engine.send(stored(number), lost=True)
        await view.holds(*range(batches))
        assert counts.restarts == 1


@pytest.mark.parametrize(("later_boot", "kept"), [(1.0, True), (2.0, False), (None, False)])
async def test_without_replay_only_the_same_start_time_keeps_the_index(later_boot, kept):
    boot = 1.0

    async def ask_boot():
        return boot

    async with EventEngine(replay=False) as engine, following(engine.source, ask_boot=ask_boot) as (view, _):
        await engine.subscribed()
        engine.send(stored(1))
        await view.holds(1)
        await engine.close()
        await view.is_lost()
        boot = later_boot
        await engine.open()
        await (view.holds(1) if kept else view.holds(complete=False))


async def test_a_new_start_time_is_a_restart_though_the_socket_stayed_open(monkeypatch):
    monkeypatch.setattr(subscriber, "CHECK_SECS", 0.1)
    boot = 1.0

    async def ask_boot():
        return boot

    async with (
        EventEngine(replay=False) as engine,
        following(engine.source, ask_boot=ask_boot) as (view, counts),
    ):
        await engine.subscribed()
        engine.send(stored(1))
        await view.holds(1)
        boot = 2.0
        await view.holds(complete=False)
        assert counts.restarts == 1


async def test_a_replay_socket_that_answers_late_completes_the_index(monkeypatch):
    monkeypatch.setattr(sockets, "REPLAY_TIMEOUT_SECS", 0.3)
    async with EventEngine() as engine:
        engine.send(stored(1))
        engine.answers_replays = False
        async with following(engine.source) as (view, _):
            await view.holds(complete=False)
            engine.answers_replays = True
            await view.holds(1)


async def test_it_binds_for_an_engine_that_connects():
    async with EventEngine(connects=True) as engine, following(engine.source) as (view, _):
        await engine.subscribed()
        engine.send(stored(1))
        await view.holds(1)
        await engine.close()
        await view.is_lost()
        engine.reboot()
        await engine.open()
        engine.send(stored(2))
        await view.holds(2)


async def test_it_leaves_the_port_to_an_engine_that_is_still_starting():
    port, asked = free_port(), asyncio.Event()

    async def is_up():
        asked.set()
        return False

    async with following(EventSource(f"tcp://127.0.0.1:{port}"), is_up=is_up) as (view, _):
        await asked.wait()
        async with EventEngine(replay=False, ports=(port, None)) as engine:
            await engine.subscribed()
            engine.send(stored(1))
            await view.holds(1)


async def test_a_long_replay_lets_the_loop_run_and_shows_nothing_half_done(monkeypatch):
    # Every step uses up its slice, however fast the machine.
    monkeypatch.setattr("replica.events.pacing._SLICE_SECS", 0)
    async with EventEngine() as engine:
        for number in range(2000):
            engine.send(stored(number), lost=True)
        async with following(engine.source) as (view, counts):
            seen, deadline = set(), time.monotonic() + 60
            while not view.fed and time.monotonic() < deadline:
                seen.add(counts.batches)
                await asyncio.sleep(0)
            assert len(seen) > 1000
            assert counts.batches == 2000
            await view.holds(*range(2000))


async def test_a_replay_longer_than_the_engines_send_queue_comes_whole():
    async with EventEngine() as engine:
        for number in range(6000):
            engine.send({**stored(number), "padding": bytes(4000)}, lost=True)
        async with following(engine.source) as (view, counts):
            await eventually_async(lambda: view.fed)
            assert (len(view.keys), view.complete) == (6000, True)
            assert (counts.batches, counts.gaps, view.loads) == (6000, 0, 1)
