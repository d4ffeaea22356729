import asyncio
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from replica.command.errors import UsageError
from tests.support.emulated import cached_tokens, complete, data_of, one_replica
from tests.support.waiting import eventually_async

CHAT = "/v1/chat/completions"
PROMPT = list(range(100))
TURNS = [{"role": "user", "content": "Tell me about caches. " * 20}]


async def metrics(client):
    families = text_string_to_metric_families(await (await client.get("/metrics")).text())
    return {sample.name: sample for family in families for sample in family.samples}


async def chat(client, messages, **fields):
    return await (await client.post(CHAT, json={"messages": messages} | fields)).json()


async def test_salts_and_adapters_have_caches_of_their_own():
    async with one_replica(lora_modules=["a"]) as (_, client):
        ways = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": "a"}]
        assert [await cached_tokens(client, PROMPT, **way) for way in ways * 2] == [0] * 4 + [96] * 4
        models = (await (await client.get("/v1/models")).json())["data"]
        assert [(m["id"], m["parent"]) for m in models] == [("dense-8b", None), ("a", "dense-8b")]


async def test_ranks_have_caches_of_their_own():
    async with one_replica(data_parallel_size=2) as (_, client):
        ranks = [{"X-data-parallel-rank": rank} for rank in "0110"]
        assert [await cached_tokens(client, PROMPT, headers=rank) for rank in ranks] == [0, 0, 96, 96]
        assert (await complete(client, PROMPT, {"X-data-parallel-rank": "2"}))["error"]["code"] == 400
        assert list(await (await client.get("/kv_event_sources")).json()) == ["0", "1"]


async def test_a_reply_continues_from_its_own_tokens_or_text():
    async with one_replica() as (_, client):
        whole = await chat(client, TURNS, max_tokens=12, return_token_ids=True)
        ids, text = whole["choices"][0]["token_ids"], whole["choices"][0]["message"]["content"]
        assert len(set(ids)) > 3
        rest = await complete(client, whole["prompt_token_ids"] + ids[:5], max_tokens=7)
        assert rest["choices"][0]["text"] == text[20:]
        begun = [*TURNS, {"role": "assistant", "content": text[:20]}]
        rest = await chat(client, begun, max_tokens=7, continue_final_message=True)
        assert rest["choices"][0]["message"]["content"] == text[20:]


async def test_the_next_turn_hits_the_reply():
    async with one_replica() as (_, client):
        first = await chat(client, TURNS, max_tokens=64)
        second = await chat(client, [*TURNS, first["choices"][0]["message"], *TURNS])
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - 17
        assert second["choices"][0]["finish_reason"] == "stop"


async def test_a_paced_stream_says_what_a_whole_reply_does():
    async with one_replica(instant=False, time_scale=4) as (_, client):
        body = {"messages": TURNS, "max_tokens": 40, "n": 2, "stream": True}
        response = await client.post(CHAT, json=body | {"stream_options": {"include_usage": True}})
        *chunks, usage, done = data_of(await response.text())
        text = "".join(c["choices"][0]["delta"]["content"] for c in chunks if c["choices"][0]["index"] == 1)
        assert text == (await chat(client, TURNS, max_tokens=40))["choices"][0]["message"]["content"]
        assert (usage["usage"]["completion_tokens"], done) == (80, "[DONE]")


async def test_a_request_takes_at_least_its_modelled_time():
    async with one_replica(instant=False, time_scale=10) as (_, client):
        clock = asyncio.get_running_loop().time
        start = clock()
        await complete(client, list(range(32_768)))
        assert clock() - start > 0.12


async def test_leaving_aborts_the_request():
    async with one_replica(instant=False) as (replica, client):
        response = await client.post(CHAT, json={"messages": TURNS, "max_tokens": 9000, "stream": True})
        await response.content.readline()
        seen = await metrics(client)
        assert seen["vllm:num_requests_running"].value == 1
        assert 0 < seen["vllm:generation_tokens_total"].value < 9000
        assert await (await client.post("/reset_prefix_cache")).json() == {"success": False}
        response.close()
        await eventually_async(lambda: replica.ranks[0].engine.gauges() == (0, 0, 0), interval=0.005)
        assert (replica.in_flight, replica.disconnects) == (0, 1)


async def test_a_client_that_is_gone_before_a_write_is_no_error(caplog):
    async with one_replica(instant=False) as (replica, client):
        response = await client.post(CHAT, json={"messages": TURNS, "max_tokens": 9000, "stream": True})
        await response.content.readline()
        (connection,) = replica._runner.server.connections
        transport = connection.transport
        # aiohttp cancels a handler a turn of the loop after its transport has begun to close.
        connection.transport = SimpleNamespace(is_closing=lambda: True, close=transport.close)
        await eventually_async(lambda: (replica.in_flight, replica.disconnects) == (0, 1), interval=0.005)
        await eventually_async(transport.is_closing)
        assert not caplog.records


async def test_metrics_have_vllms_names():
    async with one_replica(profile="hybrid-27b", max_model_len=131_072) as (_, client):
        for _ in range(2):
            await complete(client, list(range(2000)))
        seen = await metrics(client)
        assert seen["vllm:prefix_cache_queries_total"].value == 4000
        assert seen["vllm:prefix_cache_hits_total"].value == 1568
        assert seen["process_start_time_seconds"].value > 0
        # As the real H100 replica reported them.
        real = {"block_size": "784", "num_gpu_blocks": "882", "kv_cache_size_tokens": "664399"}
        assert real.items() <= seen["vllm:cache_config_info"].labels.items()


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"{nope", 400),
        (CHAT, b'{"messages": [{"content": "\xff"}]}', 400),
        (CHAT, b"{}", 400),
        (CHAT, b'{"messages": [{}], "model": "nope"}', 404),
        (CHAT, b'{"messages": [{}], "temperature": -1, "stream": true}', 400),
        (CHAT, b'{"messages": [{}], "stream_options": {}}', 400),
        (CHAT, b'{"messages": [{}], "max_tokens": 999999}', 400),
        ("/v1/completions", b'{"prompt": [-1]}', 400),
        ("/v1/completions", b'{"prompt": [[], 1.5]}', 400),
        ("/v1/responses", b'{"input": "x", "previous_response_id": "resp_1"}', 404),
        (f"{CHAT}/render", b'{"messages": [{}]}', 403),
    ],
)
async def test_bad_requests_get_vllms_error_body(path, body, status):
    async with one_replica(events=False) as (_, client):
        response = await client.post(path, data=body)
        error = (await response.json())["error"]
        assert (response.status, error["code"], list(error)) == (
            status,
            status,
            ["message", "type", "param", "code"],
        )


async def test_render_and_tokenize_give_the_engines_ids():
    async with one_replica(render=True) as (_, client):
        ids = (await chat(client, TURNS, return_token_ids=True))["prompt_token_ids"]
        assert (await (await client.post(f"{CHAT}/render", json={"messages": TURNS})).json())[
            "token_ids"
        ] == ids
        assert (await (await client.post("/tokenize", json={"messages": TURNS})).json())["tokens"] == ids


async def test_the_api_key_covers_inference_and_controls():
    async with one_replica(api_key="k") as (_, client):
        statuses = [
            (await client.get(path)).status for path in ("/v1/models", "/emulator", "/health", "/nope")
        ]
        assert statuses == [401, 401, 200, 404]
        assert "choices" in await complete(client, PROMPT, {"Authorization": "Bearer k"})


async def test_a_stored_response_can_be_continued():
    async with one_replica(responses_store=True) as (_, client):
        first = await (await client.post("/v1/responses", json={"input": TURNS})).json()
        assert await (await client.get(f"/v1/responses/{first['id']}")).json() == first
        body = {"input": "more", "previous_response_id": first["id"]}
        second = await (await client.post("/v1/responses", json=body)).json()
        assert second["usage"]["input_tokens_details"]["cached_tokens"] > 100


@pytest.mark.parametrize("instant", [True, False])
async def test_nothing_hits_without_prefix_caching(instant):
    async with one_replica(prefix_caching=False, instant=instant, time_scale=10) as (_, client):
        assert [await cached_tokens(client, PROMPT) for _ in range(2)] == [0, 0]


async def test_a_taken_port_is_named():
    async with one_replica() as (replica, _):
        for taken in ({"port": replica.port}, {"event_port": replica.publishers[0].ports[0]}):
            with pytest.raises(UsageError, match="Address already in use"):
                await Emulator(EmulatorOptions(**taken)).__aenter__()
