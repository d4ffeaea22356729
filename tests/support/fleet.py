"""A whole deployment on one machine: routers, Redis and publishers as processes, replicas emulated here."""

import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.emulated import restartable
from tests.support.processes import Process
from tests.support.redis_server import RedisServer
from tests.support.routers import Router
from tests.support.waiting import eventually_async

OUTPUT_TOKENS = 24
GAUGES = ("replica_requests_in_flight", "replica_prefill_backlog_tokens", "held_requests", "buffered_bytes")


@dataclass
class Sent:
    router: Router
    began: float
    ended: float
    result: str
    """`whole`, `left` (the client did), `cut` (a stream ended in an error event), or what went wrong."""


class Deployment:
    def __init__(self, emulator, redis, routers, publishers, http):
        self.replicas, self.redis, self.routers, self.publishers = (
            emulator.replicas,
            redis,
            routers,
            publishers,
        )
        self.http = http
        self.serving = list(routers)
        """Those that clients pick from, as a load balancer would keep them."""
        self.sent = []

    async def get(self, url):
        async with self.http.get(url) as response:
            return response.status, await response.text()

    async def ready(self, router):
        async def says_so():
            return (await self.get(router.url + "/readiness"))[0] == 200

        await self.until(says_so)

    async def published(self, router):
        """Until then a publisher may still be starting, and the router may yet change its feed."""

        async def says_so():
            workers = json.loads((await self.get(router.admin_url + "/workers"))[1])["workers"]
            feeds = [target["events"]["kind"] for worker in workers for target in worker["targets"]]
            return feeds == ["redis"] * len(self.replicas)

        await self.until(says_so)

    async def until(self, check):
        async def patient():
            try:
                return await check()
            except aiohttp.ClientError:
                return False

        await eventually_async(patient, timeout=90, interval=0.1)

    async def metrics(self, router):
        """Each name's samples, added up."""
        totals = Counter()
        for family in text_string_to_metric_families((await self.get(router.admin_url + "/metrics"))[1]):
            for sample in family.samples:
                totals[sample.name.removeprefix("kvroute_")] += sample.value
        return totals

    async def settled(self):
        """Every counter is at zero, and every router has every replica with an exact index."""
        for router in self.routers:

            async def is_settled(router=router):
                metrics = await self.metrics(router)
                assert [metrics[name] for name in GAUGES] == [0] * len(GAUGES)
                assert metrics["replica_up"] == metrics["index_exact"] == len(self.replicas)
                assert (metrics["redis_up"], metrics["routers"]) == (1, len(self.routers))
                return True

            await self.until(is_settled)

    @asynccontextmanager
    async def load(self, users, seed, leaving=0.05):
        """Users hold conversations until the block ends, and then finish their last request."""
        stop = asyncio.Event()
        tasks = [
            asyncio.create_task(self._user(random.Random(f"{seed} {n}"), stop, leaving)) for n in range(users)
        ]
        try:
            yield
        finally:
            stop.set()
            await asyncio.gather(*tasks)

    async def _user(self, rng, stop, leaving):
        prompt = []
        while not stop.is_set():
            prompt = (prompt if len(prompt) < 1500 else []) + rng.choices(range(100, 30_000), k=200)
            router, began = rng.choice(self.serving), time.monotonic()
            body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": rng.random() < 0.6}
            try:
                async with asyncio.timeout(rng.uniform(0, 0.2) if rng.random() < leaving else None):
                    result = await self._ask(router, body)
            except TimeoutError:
                result = "left"
            except aiohttp.ClientError as error:
                result = type(error).__name__
            self.sent.append(Sent(router, began, time.monotonic(), result))
            await asyncio.sleep(rng.uniform(0, 0.2))

    async def _ask(self, router, body):
        async with self.http.post(router.url + "/v1/completions", json=body) as response:
            text = await response.text()
        if response.status != 200:
            return f"{response.status} {text}"
        events = (
            [line[6:] for line in text.splitlines() if line.startswith("data: {")]
            if body["stream"]
            else [text]
        )
        chunks = list(map(json.loads, events))
        if "error" in chunks[-1]:
            return "cut" if len(chunks) > 1 else "an error before any output"
        characters = sum(len(chunk["choices"][0]["text"]) for chunk in chunks)
        return "whole" if characters == 4 * OUTPUT_TOKENS else "looked complete but was not"


@asynccontextmanager
async def deployment(replicas, *flags, gpu_blocks=2000):
    async with AsyncExitStack() as stack:
        emulator = restartable(replicas=replicas, profile="dense-8b", gpu_blocks=gpu_blocks)
        await stack.enter_async_context(emulator)
        redis = stack.enter_context(RedisServer())
        publish = [sys.executable, "-m", "replica", "publish", "--redis-url", redis.url, "--worker-url"]
        publishers = [stack.enter_context(Process([*publish, url])) for url in emulator.urls]
        flags = ["--redis-url", redis.url, "--tokenizer", "none", *flags, "--worker-urls", *emulator.urls]
        routers = [stack.enter_context(Router(flags)) for _ in range(2)]
        # Each request has a connection of its own, so that none fails on one that a dead router left.
        connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(None)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, timeout=timeout))
        deployed = Deployment(emulator, redis, routers, publishers, http)
        for router in routers:
            await deployed.ready(router)
            await deployed.published(router)
        yield deployed
