"""From an engine's sockets to a target's cache: directly, and through the publisher and a real Redis."""

import asyncio
import random
import subprocess
import sys
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import pytest

from replica.publish import publish
from replica.store import format as fmt
from replica.store import reader, writer
from replica.store.connection import connect
from tests.support import certificates
from tests.support.events import EventEngine, recording_target, removed, running, started_feeds, stored
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration

URL = f"http://127.0.0.1:{free_port()}"
NAMES = fmt.names(URL, 0)


def publishing(engine, redis_url, **options):
    return running(publish(URL, redis_url, sources={0: engine.source}, **options))


@asynccontextmanager
async def routing(redis_url, source=None, password=None):
    async with started_feeds(redis_url, password) as feeds:
        target = recording_target(URL)
        feeds.attach(target, source)
        yield feeds, target


@pytest.fixture
async def engine():
    async with EventEngine(buffer=5) as engine:
        engine.send(stored(1))
        yield engine


@pytest.fixture
async def redis(redis_url):
    async with aclosing(connect(redis_url)) as client:
        yield client


def test_importing_loads_neither_redis_nor_zmq():
    code = "import sys, router.sync.routers, replica.publish; assert not {'redis', 'zmq'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_without_redis_the_router_follows_the_engine(engine, monkeypatch):
    monkeypatch.setattr("replica.events.subscriber._MEET_SECS", 30)  # or a slow handshake counts as none
    async with routing(None, engine.source) as (feeds, target):
        await feeds.caught_up(target)
        assert target.cache.complete
        assert feeds.status(target) == ("direct", 1, 0, 0, 0)
        assert not feeds.redis_up


@pytest.mark.parametrize("redis_is", ["unset", "empty", "dead"])
async def test_with_nothing_to_follow_a_target_is_caught_up(redis_server, redis_is):
    if redis_is == "dead":
        redis_server.kill()
    async with routing(None if redis_is == "unset" else redis_server.url) as (feeds, target):
        await asyncio.wait_for(feeds.caught_up(target), 30)
        assert (feeds.status(target).kind, target.cache.updates) == ("none", 0)


@pytest.mark.parametrize("through_redis", [False, True])
async def test_queued_events_never_reach_a_detached_target(engine, redis_url, through_redis):
    router = routing(redis_url) if through_redis else routing(None, engine.source)
    async with publishing(engine, redis_url), router as (feeds, target):
        await target.cache.holds(1)
        engine.send(stored(2))
        feeds.detach(target)
        updates, again = target.cache.updates, recording_target(URL)
        feeds.attach(again, None if through_redis else engine.source)
        await again.cache.holds(1, 2)
        assert target.cache.updates == updates


@pytest.mark.parametrize("through_redis", [False, True])
async def test_resync_loads_the_whole_index_again(engine, redis_url, through_redis):
    router = routing(redis_url) if through_redis else routing(None, engine.source)
    async with publishing(engine, redis_url), router as (feeds, target):
        await target.cache.holds(1)
        target.cache.keys = {7}
        feeds.resync(target)
        await target.cache.holds(1)
        target.cache.keys, target.cache.wants_resync = {7}, True
        await target.cache.holds(1)


async def test_late_routers_and_publishers_have_all_after_the_replay_buffer_rolled(engine, redis_url):
    async with publishing(engine, redis_url), routing(redis_url) as (_, first):
        await engine.subscribed()
        await first.cache.holds(1)
        for number in range(2, 50):
            engine.send(stored(number))
        await first.cache.holds(*range(1, 50))
        async with routing(redis_url, engine.source) as (feeds, late):
            await feeds.caught_up(late)
            assert (feeds.status(late).kind, len(late.cache.keys)) == ("redis", 49)
    engine.send(removed(1))
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(*range(2, 50))


async def test_a_checkpoint_of_another_boot_is_not_resumed(engine, redis_url):
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(1)
    engine.reboot()
    engine.send(stored(2))
    engine.send(stored(3))
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(2, 3)


async def test_a_new_target_never_gets_the_last_boots_snapshot(engine, redis_url):
    async with routing(redis_url) as (feeds, old):
        async with publishing(engine, redis_url):
            await old.cache.holds(1)
        engine.reboot()
        feeds.detach(old)
        new = recording_target(URL)
        feeds.attach(new, None)
        await feeds.caught_up(new)
        assert new.cache.updates == 0
        async with publishing(engine, redis_url):
            await new.cache.holds()


async def test_a_dead_engine_loses_its_lease_and_then_its_keys(engine, redis_url, redis, monkeypatch):
    monkeypatch.setattr(fmt, "DATA_SECS", 2)
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(1)
        await engine.close()
        await target.cache.is_lost()

        async def is_empty():
            return not await redis.keys()

        await eventually_async(is_empty)
        engine.reboot()
        await engine.open()
        await target.cache.holds()


async def test_the_router_follows_the_engine_while_there_is_no_publisher(engine, redis_url):
    async with routing(redis_url, engine.source) as (feeds, target):
        await eventually_async(lambda: feeds.status(target).kind == "direct")
        async with publishing(engine, redis_url):
            await eventually_async(lambda: feeds.status(target).kind == "redis")
        engine.send(stored(2))
        await target.cache.holds(1, 2)
        assert feeds.status(target).kind == "direct"


@pytest.mark.parametrize("fault", ["paused", "killed", "flushed", "full", "demoted", *NAMES._fields])
async def test_the_index_is_exact_again_after_a_redis_fault(engine, redis_server, redis, fault):
    async def last_used_for(*commands):
        return {client["id"] for client in await redis.client_list() if client["cmd"] in commands}

    async with publishing(engine, redis_server.url), routing(redis_server.url) as (feeds, target):
        await engine.subscribed()
        await target.cache.holds(1)
        match fault:
            case "paused":
                redis_server.pause()
            case "killed":
                redis_server.kill()
            case "flushed":
                await redis.flushall()
            case "full":
                await redis.config_set("maxmemory", 1)
            case "demoted":
                await redis.replicaof("127.0.0.1", free_port())
                writers = await last_used_for("set", "xadd", "exec")
            case evicted:
                await redis.delete(getattr(NAMES, evicted))
        for number in range(2, 30):
            engine.send(stored(number), removed(number - 1))
        if fault in ("paused", "killed", "full", "demoted"):
            await target.cache.is_lost()
            await eventually_async(lambda: feeds.redis_up == (fault in ("full", "demoted")))
        match fault:
            case "paused":
                redis_server.resume()
            case "killed":
                redis_server.restart()
            case "full":
                await redis.config_set("maxmemory", 0)
            case "demoted":  # only a new connection would reach the server that was promoted
                assert writers
                assert writers.isdisjoint(client["id"] for client in await redis.client_list())
                await redis.replicaof("NO", "ONE")
        await target.cache.holds(29)
        async with routing(redis_server.url) as (_, late):
            await late.cache.holds(29)
        assert feeds.redis_up


async def test_a_missing_or_damaged_entry_is_never_skipped(engine, redis_url, redis):
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(1)
        for skip, data in [(2, fmt.encode_entry([])), (1, b"\1\1\xc1")]:
            loads, [(last, _)] = target.cache.loads, await redis.xrevrange(NAMES.stream, count=1)
            epoch, sequence = fmt.Cursor.of(last)
            await redis.xadd(NAMES.stream, {fmt.FIELD: data}, f"{epoch}-{sequence + skip}")
            await eventually_async(lambda loads=loads: target.cache.loads > loads)
            await target.cache.holds(1)


async def test_the_publishers_counters_reach_the_router(engine, redis_url):
    async with publishing(engine, redis_url), routing(redis_url) as (feeds, target):
        await engine.subscribed()
        await target.cache.holds(1)
        engine.send(payload=b"\xc1", lost=True)
        engine.send(stored(2))
        await eventually_async(lambda: feeds.status(target) == ("redis", 3, 1, 1, 0))


async def test_an_unknown_version_is_reported_once_and_ignored(engine, redis_url, redis, caplog):
    await redis.set(NAMES.lease, b"\x09\x01 from a later release")
    async with routing(redis_url, engine.source) as (feeds, target):
        await target.cache.holds(1)

        async def polled_often():
            return (await redis.info("commandstats"))["cmdstat_mget"]["calls"] > 3

        await eventually_async(polled_often)
        assert feeds.status(target).kind == "direct"
    assert ["format 9.1" in record.reason for record in caplog.records if hasattr(record, "reason")] == [True]


async def test_of_two_publishers_for_one_url_the_later_holds_it(engine, redis_url, caplog):
    async with EventEngine() as other, publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(1)
        other.send(stored(2))
        async with publishing(other, redis_url):
            await eventually_async(lambda: "another publisher" in caplog.text)
            engine.send(stored(3))
            other.send(stored(4))
            await target.cache.holds(2, 4)
        await target.cache.holds(1, 3)


async def test_churn_keeps_the_stream_short_and_every_router_exact(redis_url, redis, monkeypatch):
    monkeypatch.setattr(writer, "_CHECKPOINT_BATCHES", 20)
    monkeypatch.setattr(reader, "_ENTRIES_PER_PAGE", 2)
    rng, held = random.Random(1), set()
    async with EventEngine() as engine, publishing(engine, redis_url), AsyncExitStack() as stack:
        targets = []
        for step in range(400):
            if step % 100 == 0:
                targets.append((await stack.enter_async_context(routing(redis_url)))[1])
            number = rng.randrange(60)
            engine.send(removed(number) if number in held else stored(number), lost=rng.random() < 0.05)
            held ^= {number}
            await asyncio.sleep(0.005)
        for target in targets:
            await target.cache.holds(*held)
        assert await redis.xlen(NAMES.stream) <= 41


async def test_a_thousand_targets_share_three_connections(engine, redis_url, redis):
    async with publishing(engine, redis_url), routing(redis_url) as (_, target):
        await target.cache.holds(1)
    lease = await redis.get(NAMES.lease)
    targets = [recording_target(URL, rank) for rank in range(1, 1001)]
    async with redis.pipeline() as pipe:
        for names in (fmt.names(URL, target.rank) for target in targets):
            pipe.set(names.lease, lease).copy(NAMES.stream, names.stream).copy(NAMES.snapshot, names.snapshot)
        await pipe.execute()
    async with started_feeds(redis_url) as feeds:
        for target in targets:
            feeds.attach(target, None)
        for target in targets:
            await target.cache.holds(1)
        assert len(await redis.client_list()) <= 3 + 1


async def test_tls_and_passwords_work_and_are_never_logged(engine, tmp_path, caplog):
    (certificate, key), port = certificates.certificate(tmp_path), free_port()
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    address = f"127.0.0.1:{port}/2?ssl_ca_certs={certificate}"
    with RedisServer("--requirepass", "hunter/2", *tls):
        async with publishing(engine, f"rediss://{address}", redis_password="hunter/2\n"):
            async with routing(f"rediss://:hunter%2F2@{address}") as (_, target):
                await target.cache.holds(1)
            for url, password, reason in [
                (f"rediss://{address}", "hunter3", "AuthenticationError"),
                (f"rediss://127.0.0.1:{port}", "hunter/2", "CERTIFICATE_VERIFY_FAILED"),
            ]:
                async with routing(url, password=password) as (feeds, target):
                    await feeds.caught_up(target)
                    assert not feeds.redis_up
                assert reason in caplog.records[-1].reason
    assert "hunter" not in str([vars(record) for record in caplog.records])


async def test_the_router_binds_an_event_port_only_while_its_replica_is_up():
    async with EventEngine(connects=True, replay=False) as engine, started_feeds() as feeds:
        target = recording_target(URL)
        target.available = False
        feeds.attach(target, engine.source)
        await feeds.caught_up(target)
        assert not target.cache.fed
        target.available = True
        await engine.subscribed()
        engine.send(stored(1))
        await target.cache.holds(1)
