"""A long prompt under pressure, which the router has computed in slices."""

import asyncio
import random

import httpx
import pytest

from tests.support.chats import client_for
from tests.support.emulated import data_of
from tests.support.fleet import deployment
from tests.support.routers import run_router
from tests.support.vllm import MODEL
from tests.support.waiting import eventually, eventually_async


def ids(count):
    return random.SystemRandom().choices(range(1000, 30_000), k=count)


def complete(url, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    return httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def metric_of(url, name):
    lines = httpx.get(f"{url}/metrics", timeout=30, trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if name in line and not line.startswith("#"))


def metric(router, name):
    return metric_of(router.admin_url, name)


def press(router, tokens):
    """A conversation misses its target at every turn. Then the target is half the time of so many tokens."""
    with httpx.Client(base_url=router.admin_url, timeout=30, trust_env=False) as admin:
        admin.patch("/settings", json={"ttft_target_secs": 1e-4}).raise_for_status()
        complete(router.url, ids(tokens // 4), stream=True).raise_for_status()
        chat = ids(128)
        for _ in range(70):
            chat += ids(17)
            complete(router.url, chat, stream=True).raise_for_status()
        eventually(lambda: complete(router.url, chat, stream=True) and metric(router, '"protecting"'))
        (target,) = admin.get("/workers").json()["workers"][0]["targets"]
        secs = tokens / target["learned"]["prefill_tokens_per_sec"] / 2
        admin.patch("/settings", json={"ttft_target_secs": secs}).raise_for_status()


@pytest.mark.vllm
def test_vllm_finds_the_slices_and_gives_the_same_reply(vllm_pair):
    replica = vllm_pair[0]
    complete(replica.url, ids(32))
    with run_router("--worker-urls", replica.url, *replica.event_flags) as router:
        press(router, 1200)
        hits_before = metric(router, "kvroute_cached_tokens_total")
        engine_hits = metric_of(replica.url, "vllm:prefix_cache_hits_total")
        text = " ".join(f"Item {number} weighs {number % 7} kg." for number in ids(110))
        asked = {"model": MODEL, "messages": [{"role": "user", "content": text}], "temperature": 0}
        with client_for(router.url) as client:
            raw = client.chat.completions.with_raw_response.create(
                **asked, max_tokens=2, extra_body={"cache_salt": "ours"}
            )
        with client_for(replica.url) as client:
            direct = client.chat.completions.create(**asked, max_tokens=2, extra_body={"cache_salt": "other"})
        usage, sliced = raw.parse().usage, int(raw.headers["x-kvroute-sliced-tokens"])
        assert metric_of(replica.url, "vllm:prefix_cache_hits_total") - engine_hits >= sliced
        assert sliced > usage.prompt_tokens / 2
        assert usage.prompt_tokens_details.cached_tokens == 0
        assert raw.headers["x-kvroute-expected-cached-tokens"] == "0"
        assert raw.parse().choices[0].message.content == direct.choices[0].message.content
        assert metric(router, "kvroute_cached_tokens_total") == hits_before
        assert metric(router, "sliced_tokens_total") >= sliced


@pytest.mark.integration
async def test_slices_keep_their_salt_and_neither_a_failure_nor_a_client_that_leaves_loses_anything():
    async with deployment(1, gpu_blocks=25_000) as deployed:
        router, (replica,) = deployed.routers[0], deployed.replicas
        await asyncio.to_thread(complete, replica.url, ids(32))
        await deployed.settled()
        await asyncio.to_thread(press, router, 20_000)

        prompt = ids(14_000)
        await asyncio.to_thread(complete, router.url, prompt[:801], cache_salt="ours")
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        reply = await asyncio.to_thread(complete, router.url, prompt, cache_salt="ours", **streaming)
        assert int(reply.headers["x-kvroute-sliced-tokens"]) > 5000
        assert data_of(reply.text)[-2]["usage"]["prompt_tokens_details"]["cached_tokens"] == 800
        assert cached(await asyncio.to_thread(complete, replica.url, prompt)) == 0

        scored = await asyncio.to_thread(complete, router.url, ids(20_000), prompt_logprobs=0)
        assert (cached(scored), "x-kvroute-sliced-tokens" in scored.headers) == (0, False)

        replica.faults.refuse, replica.faults.fault_count = 500, 1
        reply = await asyncio.to_thread(complete, router.url, ids(20_000))
        assert (reply.status_code, cached(reply)) == (200, 0)
        assert "a slice failed" in router.log

        replica.faults.hang, before = True, replica.requests
        asking = asyncio.ensure_future(
            deployed.http.post(f"{router.url}/v1/completions", json={"prompt": ids(20_000)})
        )
        await eventually_async(lambda: replica.in_flight)
        assert (await deployed.metrics(router))["replica_prefill_backlog_tokens"] < 10_000
        asking.cancel()
        await eventually_async(lambda: not replica.in_flight)
        replica.faults.hang = False
        await deployed.settled()
        assert replica.requests == before + 1
