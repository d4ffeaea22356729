"""Warm-ups from a real router, to emulated replicas and to vLLM."""

import json
import random
import socket
from contextlib import asynccontextmanager

import aiohttp
import httpx
import pytest

from replica.command.options import parse
from router.app import Router
from router.settings import Settings
from tests.support.emulated import restartable
from tests.support.routers import run_router
from tests.support.vllm import MODEL
from tests.support.waiting import eventually, eventually_async


def ids(count):
    return random.Random().choices(range(100, 20_000), k=count)


def is_warm_up(received):
    return received.headers.get("x-request-id", "").startswith("kvroute-warm-up")


@asynccontextmanager
async def fleet(*flags, **options):
    """Two replicas, and a router that knows of the first."""
    options = {"replicas": 2, "profile": "dense-8b", "instant": True, "keep_requests": 200} | options
    async with restartable(**options) as emulator:
        router = Router(
            parse(Settings, ["--worker-urls", emulator.urls[0], "--tokenizer", "none", *flags], "test")
        )
        main, admin = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        url, admin_url = (f"http://127.0.0.1:{sock.getsockname()[1]}" for sock in (main, admin))
        try:
            await router.start()
            await router.listen(main, admin)
            await router.gateway.ready.wait()
            async with aiohttp.ClientSession(raise_for_status=True) as client:
                yield Fleet(emulator, router, client, url, admin_url)
        finally:
            await router.close()


class Fleet:
    def __init__(self, emulator, router, client, url, admin_url):
        self.emulator, self.router, self.client, self.url, self.admin_url = (
            emulator,
            router,
            client,
            url,
            admin_url,
        )

    async def cached(self, prefix, url=None, **fields):
        body = {"model": self.emulator.model, "prompt": prefix + ids(20), "max_tokens": 1} | fields
        async with self.client.post(f"{url or self.url}/v1/completions", json=body) as reply:
            return (await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    async def state(self):
        async with self.client.get(f"{self.admin_url}/scaling") as reply:
            return (await reply.json())["models"][0]

    async def make_hot(self, prefix, **fields):
        known = (await eventually_async(self.state))["shared_prefixes"]

        async def is_known():
            await self.cached(prefix, **fields)
            return (await self.state())["shared_prefixes"] > known

        await eventually_async(is_known)

    async def warmed(self, replica):
        async def is_done():
            is_warming = any(each["warming"] for each in (await self.state())["replicas"])
            return any(map(is_warm_up, replica.received)) and not is_warming

        await eventually_async(is_done)


@pytest.mark.integration
@pytest.mark.parametrize(("profile", "hit"), [("dense-8b", 2000), ("hybrid-27b", 2 * 784)])
async def test_a_new_replica_is_warmed_under_the_same_salt_and_adapter(profile, hit):
    async with fleet(profile=profile, lora_modules=["tuned"]) as it:
        plain, salted, tuned = ids(2000), ids(2000), ids(2000)
        await it.make_hot(plain)
        await it.make_hot(salted, cache_salt="pepper")
        await it.make_hot(tuned, model="tuned")
        new = it.emulator.replicas[1]
        it.router.fleet.add(new.url)
        await it.warmed(new)

        assert {json.loads(each.body)["max_tokens"] for each in new.received if is_warm_up(each)} == {1}
        assert await it.cached(plain, new.url) == hit
        assert await it.cached(salted, new.url) == await it.cached(tuned, new.url) == 0
        assert await it.cached(salted, new.url, cache_salt="pepper") == hit
        assert await it.cached(tuned, new.url, model="tuned") == hit
        assert not any(engine.bookings for engine in it.router.fleet.engines)
        async with it.client.get(f"{it.admin_url}/metrics") as reply:
            metrics = await reply.text()
        assert f'kvroute_desired_replicas{{model="{it.emulator.model}"}}' in metrics
        assert 'outcome="served"' in metrics
        assert "pepper" not in metrics


@pytest.mark.integration
async def test_a_restarted_replica_is_warmed_again():
    async with fleet("--health-check-interval-secs", "0.2") as it:
        await it.make_hot(prefix := ids(2000))
        assert (await it.state())["replicas"][0]["cache_worth_secs"] > 0
        replica = it.emulator.replicas[0]
        assert not any(map(is_warm_up, replica.received))
        await replica.restart(0.5)
        await it.warmed(replica)
        assert await it.cached(prefix, replica.url) == 2000


@pytest.mark.integration
async def test_warming_can_be_turned_off():
    async with fleet("--no-warm-replicas") as it:
        await it.make_hot(ids(2000))
        it.router.fleet.add(it.emulator.urls[1])
        await eventually_async(lambda: sum(engine.available for engine in it.router.fleet.engines) == 2)
        await it.make_hot(ids(2000))
        assert not any(is_warm_up(each) for replica in it.emulator.replicas for each in replica.received)


@pytest.mark.vllm
def test_on_vllm_a_warmed_replica_gives_its_first_chat_a_hit(vllm_pair):
    old, new = vllm_pair
    system = " ".join(map(str, ids(25)))

    def cached(url, question, salt="pepper"):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": MODEL, "messages": messages, "max_tokens": 1, "cache_salt": salt}
        reply = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def is_warmed():
        state = client.get(f"{router.admin_url}/scaling").json()["models"][0]
        sent = "kvroute_warm_ups_total{" in client.get(f"{router.admin_url}/metrics").text
        return sent and not any(replica["warming"] for replica in state["replicas"])

    with run_router("--worker-urls", old.url) as router, httpx.Client(timeout=120, trust_env=False) as client:
        hit = [cached(router.url, question) for question in ("Who?", "Why?", "When?")][-1]
        client.post(f"{router.admin_url}/workers", json={"url": new.url}).raise_for_status()
        eventually(is_warmed, timeout=120, interval=0.2)
        assert cached(new.url, "Where?") == hit > 100
        assert cached(new.url, "Where?", salt="another") == 0
