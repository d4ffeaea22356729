"""Faults between the router and real vLLM, as the official clients see them."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tests.support.scripted import rig
from tests.support.vllm import MODEL

pytestmark = pytest.mark.vllm


@asynccontextmanager
async def cutting(url, after):
    """The URL of a wire to the replica that breaks the first stream to carry so many events."""
    cuts, wires = [], []

    async def pump(reader, writer, counted):
        events = 0
        with suppress(OSError):
            while line := await reader.read(64):
                events += counted and line.count(b"\n\n")
                if events > after and not cuts:
                    cuts.append(events)
                    break
                writer.write(line)
        writer.close()

    async def join(reader, writer):
        wires.append((writer, asyncio.current_task()))
        from_replica, to_replica = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pump(reader, to_replica, False), pump(from_replica, writer, True))

    server = await asyncio.start_server(join, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()
    for writer, joined in wires:
        writer.close()
        await joined
    assert cuts


# Asked at temperature 0, so the reply is always long. vLLM joins tokens into one event when its front end
# lags, so a cut comes right after the first text, and far from the end.
QUESTION = [{"role": "user", "content": "Write a long story about a lighthouse."}]
FIRST_TEXT_EVENT = {"chat": 2, "responses": 5, "messages": 3}
LONG = 200


def openai_client(url):
    http = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_cut_stream_raises_in_the_client(vllm_pair, api):
    asked = {"model": MODEL, "stream": True, "extra_body": {"temperature": 0}}
    async with cutting(vllm_pair[0].url, FIRST_TEXT_EVENT[api]) as url, rig(0, "--worker-urls", url) as r:
        if api == "messages":
            http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
            client = anthropic.AsyncAnthropic(base_url=r.url, api_key="none", max_retries=0, http_client=http)
            stream = await client.messages.create(messages=QUESTION, max_tokens=LONG, **asked)
        elif api == "responses":
            client = openai_client(r.url)
            stream = await client.responses.create(input=QUESTION, max_output_tokens=LONG, **asked)
        else:
            client = openai_client(r.url)
            stream = await client.chat.completions.create(messages=QUESTION, max_tokens=LONG, **asked)
        with pytest.raises((openai.APIError, anthropic.APIError), match="incomplete"):
            _ = [event async for event in stream]
        await client.close()


async def test_a_resumed_stream_reads_like_an_unbroken_one(vllm_pair):
    async def converse(url):
        async with openai_client(url) as client:
            stream = await client.chat.completions.create(
                model=MODEL,
                messages=QUESTION,
                max_tokens=32,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            *chunks, last = [chunk async for chunk in stream]
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        return (
            text,
            last.usage.prompt_tokens,
            last.usage.completion_tokens,
            len({c.id for c in (*chunks, last)}),
        )

    async with (
        cutting(vllm_pair[0].url, after=3) as url,
        rig(0, "--resume-streams", "--worker-urls", url) as r,
    ):
        assert await converse(r.url) == await converse(vllm_pair[1].url)
