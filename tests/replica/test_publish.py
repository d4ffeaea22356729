"""`kvroute-replica publish` as a process, beside vLLM itself and beside stand-ins."""

import random
import sys
from array import array
from contextlib import aclosing, asynccontextmanager

import httpx
import pytest
from aiohttp import web

from policies.keys import TokenPrompt, root_key
from policies.target import Target
from replica.command.errors import UsageError
from replica.command.options import parse
from replica.events.sources import EventSource, boot_time, discover
from replica.publish import PublishOptions
from replica.store import format as fmt
from replica.store.connection import connect
from tests.support.events import EventEngine, recording_target, removed, started_feeds, stored
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.redis_server import RedisServer
from tests.support.vllm import BLOCK_SIZE, MODEL
from tests.support.waiting import eventually_async

REDIS = ["--redis-url", "redis://127.0.0.1"]


def publisher(*flags, env=None):
    return Process([sys.executable, "-c", "from replica.cli import main; main()", "publish", *flags], env)


@asynccontextmanager
async def naming(port, *engines):
    async def sources(_):
        return web.json_response(
            {
                rank: {"endpoint": engine.source.endpoint, "replay_endpoint": engine.source.replay_endpoint}
                for rank, engine in enumerate(engines)
            }
        )

    app = web.Application()
    app.router.add_get("/kv_event_sources", sources)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    try:
        yield
    finally:
        await runner.cleanup()


def test_flags_give_a_source_for_each_rank():
    flags = ["--kv-event-source", "tcp://*:5557", "--kv-event-replay-source", "tcp://*:6000,tcp://*:7000"]
    assert parse(PublishOptions, [*REDIS, *flags, "--data-parallel-size", "2"], "publish").sources() == {
        0: EventSource("tcp://127.0.0.1:5557", "tcp://127.0.0.1:6000"),
        1: EventSource("tcp://127.0.0.1:5558", "tcp://127.0.0.1:7000"),
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--redis-url is required"),
        (["--redis-url", "127.0.0.1:6379"], "--redis-url: write it like redis://"),
        ([*REDIS, "--kv-event-source", "5557"], "--kv-event-source: '5557' is not an event endpoint"),
        ([*REDIS, "--kv-event-replay-source", "tcp://*:1"], "needs --kv-event-source"),
        ([*REDIS, "--kv-event-source", "ipc:///a", "--data-parallel-size", "2"], "cannot serve rank 1"),
    ],
)
def test_wrong_flags_are_named(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(PublishOptions, flags, "publish")


@pytest.mark.integration
async def test_it_waits_for_the_server_publishes_every_rank_and_resumes_after_a_kill():
    port, name = free_port(), "http://replica-0:8000"
    flags = ["--worker-url", f"http://127.0.0.1:{port}", "--advertise-url", name]
    with (
        RedisServer("--requirepass", "hunter2") as server,
        publisher(
            *flags, env={"KVROUTE_REDIS_URL": server.url, "KVROUTE_REDIS_PASSWORD": "hunter2"}
        ) as process,
    ):
        process.wait_until(lambda: "waiting for the server" in process.log)
        async with (
            EventEngine(buffer=3) as first,
            EventEngine() as second,
            naming(port, first, second),
            started_feeds(server.url, "hunter2") as feeds,
            aclosing(connect(server.url, "hunter2")) as redis,
        ):
            targets = [recording_target(name, 0), recording_target(name, 1)]
            for target in targets:
                feeds.attach(target, None)
            await first.subscribed()
            await targets[0].cache.holds()
            second.send(stored(100))
            for number in range(20):
                first.send(stored(number))
            await targets[1].cache.holds(100)

            async def is_saved():
                saved = fmt.decode(await redis.get(fmt.names(name, 0).checkpoint), fmt.Checkpoint)
                return saved.position and saved.position[0] == 19

            await eventually_async(is_saved)
            process.kill()
            await targets[0].cache.is_lost()
            assert all([0 < await redis.ttl(key) <= fmt.DATA_SECS for key in await redis.keys("*[mt]")])
            first.send(removed(0))
            process.start()
            await targets[0].cache.holds(*range(1, 20))
        assert process.stop() == 0
        assert "hunter2" not in process.log
        assert "Traceback" not in process.log


@pytest.mark.vllm
async def test_real_vllm_reaches_a_router_with_and_without_redis(vllm_pair, redis_url):
    url, rng = vllm_pair[0].url, random.Random()
    before, after = ([rng.randrange(100, 40_000) for _ in range(4 * BLOCK_SIZE + 3)] for _ in range(2))
    async with httpx.AsyncClient(trust_env=False, timeout=120) as client:

        async def cached_tokens(tokens):
            reply = await client.post(
                f"{url}/v1/completions", json={"model": MODEL, "prompt": tokens, "max_tokens": 1}
            )
            return (reply.raise_for_status().json()["usage"]["prompt_tokens_details"] or {}).get(
                "cached_tokens"
            )

        await cached_tokens(before)
        assert await boot_time(client, url)
        with publisher("--worker-url", url, "--redis-url", redis_url):
            async with started_feeds(redis_url) as shared, started_feeds() as alone:
                targets = {shared: Target(url), alone: Target(url)}
                shared.attach(targets[shared], None)
                alone.attach(targets[alone], (await discover(client, url))[0])
                await eventually_async(lambda: all(f.status(t).kind != "none" for f, t in targets.items()))
                await cached_tokens(after)
                for tokens in (before, after):
                    prompt = TokenPrompt(array("I", tokens).tobytes(), root_key(), len(tokens))
                    await eventually_async(
                        lambda p=prompt: (
                            {t.cache.match(p).cached for t in targets.values()} == {4 * BLOCK_SIZE}
                        )
                    )
                    assert await cached_tokens(tokens) == 4 * BLOCK_SIZE
                assert [feeds.status(target)[2:] for feeds, target in targets.items()] == [(0, 0, 0)] * 2
