"""A long prompt under pressure, which the router has computed in slices."""

import asyncio
from uuid import uuid4

import pytest

from tests.support.chats import client_for
from tests.support.emulated import data_of
from tests.support.fleet import deployment
from tests.support.pressure import complete, ids, metric, metric_of, press
from tests.support.routers import run_router
from tests.support.vllm import MODEL
from tests.support.waiting import eventually_async


def cached(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.vllm
def test_vllm_finds_the_slices_and_gives_the_same_reply(vllm_pair):
    replica = vllm_pair[0]
    complete(replica.url, ids(32))
    with run_router("--worker-urls", replica.url, *replica.event_flags) as router:
        press(router, 800)
        hits_before = metric(router, "kvroute_cached_tokens_total")
        engine_hits = metric_of(replica.url, "vllm:prefix_cache_hits_total")
        text = " ".join(f"Item {number} weighs {number % 7} kg." for number in range(10_000, 10_110))
        ours, other = uuid4().hex, uuid4().hex
        asked = {"model": MODEL, "messages": [{"role": "user", "content": text}], "temperature": 0}
        with client_for(router.url) as client:
            raw = client.chat.completions.with_raw_response.create(
                **asked, max_tokens=2, extra_body={"cache_salt": ours}
            )
        with client_for(replica.url) as client:
            direct = client.chat.completions.create(**asked, max_tokens=2, extra_body={"cache_salt": other})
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
        await asyncio.to_thread(press, router, 10_000)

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
