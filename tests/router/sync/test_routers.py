from contextlib import asynccontextmanager

import pytest

from router.sync import routers
from router.sync.routers import Routers
from tests.support.events import started_feeds
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration


class EchoPool:
    def __init__(self, says):
        self.says, self.heard, self.changes = says, {}, 0

    def report(self, now):
        return self.says

    def hear(self, router, report, now):
        if report == b"nonsense":
            raise ValueError("not a report")
        self.heard[router] = report


def count_change(pool):
    pool.changes += 1


@asynccontextmanager
async def router(redis_url, **pools):
    async with started_feeds(redis_url) as feeds:
        exchange = Routers(feeds, lambda: pools, count_change)
        await exchange.start()
        try:
            yield exchange
        finally:
            await exchange.close()


async def test_without_redis_a_router_is_alone():
    async with router(None) as only:
        assert only.count == 1


async def test_pools_hear_only_their_own_model_from_other_routers_of_their_database(redis_url):
    mine, theirs, broken = EchoPool(b"mine"), EchoPool(b"theirs"), EchoPool(b"")
    other_database = router(redis_url[:-1] + "1", small=EchoPool(b"stranger"))
    async with other_database as stranger, router(redis_url, small=mine, broken=broken) as first:
        async with router(
            redis_url, small=theirs, large=EchoPool(b""), broken=EchoPool(b"nonsense")
        ) as second:
            await eventually_async(lambda: mine.changes > 3 and theirs.changes > 3)
            assert (mine.heard, theirs.heard) == ({second.id: b"theirs"}, {first.id: b"mine"})
            assert (first.count, second.count, stranger.count) == (2, 2, 1)
        await eventually_async(lambda: first.count == 1)


async def test_a_router_that_dies_silently_is_no_longer_counted(redis_url):
    async with router(redis_url) as first, router(redis_url) as second:
        await eventually_async(lambda: first.count == 2)
        await second._tasks.close()
        await eventually_async(lambda: first.count == 1)


@pytest.mark.parametrize("fault", ["paused", "killed"])
async def test_the_count_is_held_for_a_while_in_an_outage(redis_server, monkeypatch, fault):
    pool = EchoPool(b"")
    async with router(redis_server.url, model=pool) as first, router(redis_server.url, model=EchoPool(b"")):
        await eventually_async(lambda: first.count == 2)
        redis_server.pause() if fault == "paused" else redis_server.kill()
        with monkeypatch.context() as patch:
            patch.setattr(routers, "HOLD_SECS", routers.LAPSE_SECS * 1.5)
            await eventually_async(lambda: first.count == 1)
        assert first.count == 2
        changes = pool.changes
        redis_server.resume() if fault == "paused" else redis_server.restart()
        await eventually_async(lambda: pool.changes > changes + 3)
        assert first.count == 2
