import asyncio

import aiohttp
import msgspec
import pytest

from tests.support.emulated import (
    cached_tokens,
    complete,
    data_of,
    events_of,
    one_replica,
    replayed,
    subscribed,
)
from tests.support.waiting import eventually_async

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8}
STREAM = HELLO | {"stream": True}
PROMPT = list(range(100))


async def streamed(client, path=CHAT, body=STREAM):
    async with client.post(path, json=body) as response:
        assert response.status == 200
        return data_of(await response.text())


async def test_a_refusal_strikes_as_often_as_told():
    async with one_replica(refuse=429, retry_after=7, fault_count=2) as (_, client):
        replies = [await client.post(CHAT, json=HELLO) for _ in range(3)]
        assert [reply.status for reply in replies] == [429, 429, 200]
        assert replies[0].headers["Retry-After"] == "7"
        assert (await replies[0].json())["error"]["code"] == 429


async def test_a_hung_engine_looks_healthy_and_goes_on_when_released():
    async with one_replica(hang=True) as (replica, client):
        response = await client.post(CHAT, json=STREAM)
        assert response.status == 200
        assert (await client.get("/health")).status == 200
        assert (replica.in_flight, response.content.total_bytes) == (1, 0)
        replica.faults.hang = False
        assert data_of(await response.text())[-2]["choices"][0]["finish_reason"] == "length"


async def test_a_frozen_server_answers_only_its_controls():
    async with one_replica(freeze=True) as (_, client):
        health = asyncio.ensure_future(client.get("/health"))
        assert not (await asyncio.wait([health], timeout=0.05))[0]
        await client.post("/emulator/clear")
        assert (await health).status == 200


@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_stream_dies_after_the_tokens_given(tokens):
    async with one_replica(die_after=tokens) as (_, client):
        response = await client.post(CHAT, json=STREAM)
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
        assert response.status == 200
        assert response.content.total_bytes > 0 or tokens == 0
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await client.post(CHAT, json=HELLO)


async def test_an_abort_looks_like_success_on_every_api():
    async with one_replica(abort_after=2) as (_, client):
        chunks = await streamed(client)
        assert (chunks[-2]["choices"][0]["finish_reason"], chunks[-1]) == ("abort", "[DONE]")
        whole = await (await client.post(CHAT, json=HELLO)).json()
        assert (whole["choices"][0]["finish_reason"], whole["usage"]["completion_tokens"]) == ("abort", 2)
        assert (await streamed(client, "/v1/messages"))[-2]["delta"]["stop_reason"] is None
        responses = await streamed(
            client, "/v1/responses", {"input": "hi", "max_output_tokens": 8, "stream": True}
        )
        assert responses[-1]["type"] == "response.completed"


async def test_a_late_error_follows_a_200():
    async with one_replica(error_after=2, error_status=400) as (_, client):
        chunks = await streamed(client)
        assert (len(chunks), chunks[-2]["error"]["code"], chunks[-1]) == (5, 400, "[DONE]")
        assert (await client.post(CHAT, json=HELLO)).status == 400


async def test_only_a_reused_connection_is_closed():
    async with one_replica(close_reused=True) as (_, client):
        assert "choices" in await complete(client, PROMPT)
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await complete(client, PROMPT)
        assert "choices" in await complete(client, PROMPT)


async def test_poison_kills_the_engine_and_its_other_requests():
    async with one_replica(instant=False, poison="venom") as (replica, client):
        bystander = await client.post(CHAT, json=STREAM | {"max_tokens": 5000})
        assert (await complete(client, "some venom"))["error"]["code"] == 500
        assert data_of(await bystander.text())[-2]["error"]["code"] == 500
        assert (await client.get("/health")).status == 503
        await replica.restart()
        await eventually_async(lambda: complete_or_none(client))


async def complete_or_none(client):
    try:
        return "choices" in await complete(client, PROMPT)
    except aiohttp.ClientError:
        return None


async def test_a_dropped_batch_can_be_replayed_and_a_corrupt_one_cannot():
    async with one_replica() as (replica, client), subscribed(replica) as next_batch:
        replica.faults.drop_batches = 1
        await complete(client, PROMPT)
        replica.faults.corrupt_batches = 1
        await complete(client, PROMPT[1:])
        number, payload = await next_batch()
        assert number == 1
        with pytest.raises(msgspec.DecodeError):
            events_of(payload)
        batches = await replayed(replica)
        assert (events_of(batches[0])[0]["token_ids"], batches[1]) == (PROMPT[:96], payload)


@pytest.mark.parametrize(("path", "told"), [("/reset_prefix_cache", True), ("/emulator/silent_reset", False)])
async def test_a_reset_is_announced_with_the_next_request_or_never(path, told):
    async with one_replica() as (replica, client):
        await complete(client, PROMPT)
        assert await (await client.post(path)).json() == {"success": True}
        assert list(await replayed(replica)) == [0]
        assert await cached_tokens(client, PROMPT) == 0
        assert (events_of((await replayed(replica))[1])[0]["type"] == "AllBlocksCleared") == told


async def test_a_restart_keeps_the_ports_and_nothing_else():
    async with (
        one_replica(instant=False, time_scale=10) as (replica, client),
        subscribed(replica) as next_batch,
    ):
        await complete(client, PROMPT)
        assert (await next_batch())[0] == 0
        addresses = (replica.url, replica.publishers[0].endpoint)
        running = await client.post(CHAT, json=STREAM | {"max_tokens": 5000, "messages": [{"role": "user"}]})
        await replica.kill()
        with pytest.raises(aiohttp.ClientError):
            await running.read()
        with pytest.raises(aiohttp.ClientError):
            await client.get("/health")
        await replica.start()
        await eventually_async(lambda: replica.subscriptions)
        assert (replica.url, replica.publishers[0].endpoint) == addresses
        assert await cached_tokens(client, PROMPT) == 0
        assert (await next_batch())[0] == 0


async def test_faults_are_set_and_checked_over_http():
    async with one_replica() as (replica, client):
        state = await (await client.post("/emulator/faults", json={"slowdown": 4})).json()
        assert (state["faults"]["slowdown"], replica.ranks[0].engine.speed) == (4, 0.25)
        wrong = await client.post("/emulator/faults", json={"hung": True})
        assert (wrong.status, "did you mean hang" in await wrong.text()) == (400, True)
        before = replica.metrics
        await client.post("/emulator/restart")
        await eventually_async(lambda: replica.metrics is not before)
