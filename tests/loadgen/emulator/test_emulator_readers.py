"""Real readers against the emulator: our ledger, the official clients, and a shell."""

import json
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.emulated import cached_tokens, complete, events_of, one_replica, replayed
from tests.support.index import Index
from tests.support.modelled import branching_traffic

TURNS = [{"role": "user", "content": "Tell me about caches. " * 20}]


@pytest.mark.parametrize("host_cache", [0, 3])
@pytest.mark.parametrize("profile", ["dense-8b", "hybrid-27b"])
async def test_a_ledger_fed_its_events_predicts_every_hit(profile, host_cache):
    options = {
        "profile": profile,
        "block_size": 16,
        "gpu_blocks": 60,
        "host_cache": host_cache,
        "lora_modules": ["a"],
    }
    async with one_replica(**options) as (replica, client):
        index, hits, read = Index(), [], 0
        for number, arrival in enumerate(branching_traffic(3, 40, 4)):
            salt, adapter = "s" if number % 8 > 5 else None, "a" if number % 16 > 12 else None
            expected = index.cached(arrival.tokens, salt=salt, adapter=adapter)
            fields = {"max_tokens": arrival.outputs, "cache_salt": salt, "model": adapter}
            hits.append(await cached_tokens(client, arrival.tokens, **fields))
            assert hits[-1] == expected
            for payload in (await replayed(replica, read)).values():
                index.feed(payload)
                read += 1
        assert len(set(hits)) > 3
        assert (index.ledger.counters.broken_events, index.ledger.counters.removed > 0) == (0, True)


async def test_events_have_the_fields_of_vllms():
    async with one_replica(gpu_blocks=3) as (replica, client):
        await complete(client, [1] * 33, cache_salt="s")
        await complete(client, [2] * 33)
        (stored,), (removed, *_) = map(events_of, (await replayed(replica)).values())
    assert stored == {
        "type": "BlockStored",
        "block_hashes": stored["block_hashes"],
        "parent_block_hash": None,
        "token_ids": [1] * 32,
        "block_size": 16,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [["s"], None],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    assert removed == {
        "type": "BlockRemoved",
        "block_hashes": stored["block_hashes"][1:],
        "medium": "GPU",
        "group_idx": 0,
    }


@pytest.mark.integration
async def test_the_official_clients_read_every_api():
    import anthropic
    import openai

    async with (
        one_replica() as (replica, _),
        openai.AsyncOpenAI(base_url=f"{replica.url}/v1", api_key="k") as client,
        anthropic.AsyncAnthropic(base_url=replica.url, api_key="k") as claude,
    ):
        ask = {"model": replica.model, "messages": TURNS, "max_tokens": 5}
        text = (await client.chat.completions.create(**ask)).choices[0].message.content
        chunks = await client.chat.completions.create(**ask, stream=True)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == text
        async with client.responses.stream(model=replica.model, input=TURNS, max_output_tokens=5) as stream:
            assert (await stream.get_final_response()).output_text == text
        async with claude.messages.stream(**ask) as stream:
            message = await stream.get_final_message()
        assert (message.content[0].text, message.usage.cache_read_input_tokens) == (text, 112)
        replica.faults.error_after = 2
        with pytest.raises(openai.APIError):
            [chunk async for chunk in await client.chat.completions.create(**ask, stream=True)]
        with pytest.raises(anthropic.APIError):
            [event async for event in await claude.messages.create(**ask, stream=True)]


@pytest.mark.vllm
async def test_a_real_tokenizer_gives_the_models_own_ids():
    from transformers import AutoTokenizer

    from tests.support.vllm import MODEL

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    async with one_replica(tokenizer=MODEL) as (_, client):
        body = {"model": MODEL, "messages": TURNS, "max_tokens": 30, "return_token_ids": True}
        reply = await (await client.post("/v1/chat/completions", json=body)).json()
    rendered = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True, tokenize=False)
    assert reply["prompt_token_ids"] == tokenizer.encode(rendered, add_special_tokens=False)
    assert tokenizer.decode(reply["choices"][0]["token_ids"]) == reply["choices"][0]["message"]["content"]


@pytest.mark.integration
def test_the_command_prints_its_addresses_and_ends_streams_on_sigterm():
    command = [sys.executable, "-m", "loadgen", "emulate", "--replicas", "2", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            first, second = json.loads(process.stdout.readline())["replicas"]
            assert first["events"] != second["events"]
            body = {"prompt": "hello", "max_tokens": 9000, "stream": True}
            with httpx.stream(
                "POST", f"{second['url']}/v1/completions", json=body, timeout=60, trust_env=False
            ) as reply:
                lines = filter(None, reply.iter_lines())
                next(lines)
                process.send_signal(signal.SIGTERM)
                *_, error, done = lines
            assert ('"code":500' in error, done, process.wait(60)) == (True, "data: [DONE]", 0)
        finally:
            process.kill()
