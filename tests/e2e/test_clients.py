"""What works against one vLLM works through the router: each API, with its official client."""

import gzip
import json
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import anthropic
import httpx
import openai
import pytest

from tests.support.chats import client_for
from tests.support.routers import run_router
from tests.support.vllm import BLOCK_SIZE, MODEL, TOOL_FLAGS, run_vllm

pytestmark = pytest.mark.vllm

TEMPLATE = str(Path(__file__).with_name("tools.jinja"))
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
RESULT = "The file holds a long list of rivers and the towns that lie on them. " * 3


@pytest.fixture(scope="module")
def replicas():
    """Everything but the forward pass is real. They keep responses, and their template renders tools."""
    env = {"KVROUTE_CPU_NO_MODEL": "1,0.001", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    flags = ("--chat-template", TEMPLATE, "--allowed-origins", '["https://app.example"]')
    with run_vllm(*TOOL_FLAGS, *flags, env=env, count=2) as started:
        yield [replica.url for replica in started]


@pytest.fixture(scope="module")
def router(replicas):
    with run_router("--chat-template", TEMPLATE, "--worker-urls", *replicas) as started:
        yield started


@pytest.fixture(scope="module")
def blind_router(replicas):
    with run_router("--tokenizer", "none", "--worker-urls", *replicas) as started:
        yield started


def claude(url, key="none"):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)


# Each gives, for a conversation with that many rounds of tool calls: (headers, text, prompt tokens, cached).


def chat(url, system, rounds, stream, **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Read the files."}]
    for n in range(rounds):
        call = {
            "id": f"c{n}",
            "type": "function",
            "function": {"name": "read", "arguments": f'{{"path":"{n}"}}'},
        }
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"c{n}", "content": RESULT},
        ]
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads", "parameters": SCHEMA}}]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with client_for(url) as client:
        raw = client.chat.completions.with_raw_response.create(
            **{"model": MODEL, "messages": messages, "tools": tools, "max_tokens": 4} | options | more
        )
        parts = list(raw.parse()) if stream else [raw.parse()]
    texts = [
        (choice.delta if stream else choice.message).content for part in parts for choice in part.choices
    ]
    usage = parts[-1].usage
    return (
        raw.headers,
        "".join(filter(None, texts)),
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
    )


def messages(url, system, rounds, stream, **more):
    turns = [{"role": "user", "content": "Read the files."}]
    for n in range(rounds):
        call = {"type": "tool_use", "id": f"c{n}", "name": "read", "input": {"path": str(n)}}
        result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": RESULT}
        if n == rounds - 1:  # as Claude Code moves its marker along
            result["cache_control"] = {"type": "ephemeral"}
        turns += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [{"name": "read", "description": "Reads", "input_schema": SCHEMA}]
    body = {"model": MODEL, "system": system, "messages": turns, "tools": tools, "max_tokens": 4} | more
    with claude(url) as client:
        if stream:
            with client.messages.stream(**body) as events:
                headers, reply = events.response.headers, events.get_final_message()
        else:
            raw = client.messages.with_raw_response.create(**body)
            headers, reply = raw.headers, raw.parse()
    cached = reply.usage.cache_read_input_tokens or 0
    written = reply.usage.cache_creation_input_tokens or 0
    return headers, reply.content[0].text, reply.usage.input_tokens + cached + written, cached


def responses(url, system, rounds, stream, max_tokens=4, **more):
    items = [{"role": "user", "content": "Read the files."}]
    for n in range(rounds):
        items += [
            {"type": "function_call", "call_id": f"c{n}", "name": "read", "arguments": f'{{"path":"{n}"}}'},
            {"type": "function_call_output", "call_id": f"c{n}", "output": RESULT},
        ]
    tools = [{"type": "function", "name": "read", "description": "Reads", "parameters": SCHEMA}]
    body = {
        "model": MODEL,
        "instructions": system,
        "input": items,
        "tools": tools,
        "max_output_tokens": max_tokens,
    }
    with client_for(url) as client:
        raw = client.responses.with_raw_response.create(**body | {"stream": stream} | more)
        reply = list(raw.parse())[-1].response if stream else raw.parse()
    usage = reply.usage
    return raw.headers, reply.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens


APIS = pytest.mark.parametrize("api", [chat, messages, responses])
STREAMED = pytest.mark.parametrize("stream", [False, True])


@APIS
@STREAMED
def test_a_tool_calling_conversation_hits_as_expected(router, api, stream):
    system, before = uuid4().hex, 0
    for rounds in range(4):
        headers, _, prompt_tokens, cached = api(router.url, system, rounds, stream)
        assert int(headers["x-kvroute-expected-cached-tokens"]) == cached >= before // BLOCK_SIZE * BLOCK_SIZE
        before = prompt_tokens


@APIS
def test_every_later_turn_hits_with_no_tokenizer(blind_router, api):
    systems, before = [f"{uuid4().hex} You read files for people. " * 3 for _ in range(5)], {}
    for rounds in range(3):
        for system in systems:
            _, _, prompt_tokens, cached = api(blind_router.url, system, rounds, rounds == 1)
            assert cached >= before.get(system, 0) // BLOCK_SIZE * BLOCK_SIZE
            before[system] = prompt_tokens


@APIS
@STREAMED
def test_results_and_errors_are_the_same_as_direct(router, replicas, api, stream):
    def outcome(url, system, **more):
        try:
            return api(url, system, 1, stream, **more)[1:3]
        except (openai.APIStatusError, anthropic.APIStatusError) as error:
            return type(error), error.body

    system = uuid4().hex
    cases = [(system, {}), (system, {"model": "nope"}), ("far too long " * 4000, {})]
    direct = [outcome(replicas[0], system, **more) for system, more in cases]
    assert [isinstance(first, str) for first, _ in direct] == [True, False, False]
    assert [outcome(router.url, system, **more) for system, more in cases] == direct


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["one", "two"], "n": 2, "max_tokens": 3, "temperature": 1, "seed": 1}),
        ("/v1/completions", {"prompt": [[5, 6], [7, 8]], "max_tokens": 3}),
        ("/v1/completions", {"prompt": [10**7], "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": "wrong"}),
        ("/v1/embeddings", {"input": "a generating model has none"}),
        ("/tokenize", {"prompt": "Hello there"}),
        ("/detokenize", {"tokens": [5, 600]}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_other_requests_are_the_same_as_direct(router, replicas, path, body):
    def gist(url):
        reply = httpx.post(url + path, json={"model": MODEL, **body}, timeout=60, trust_env=False)
        return reply.status_code, {
            k: v for k, v in reply.json().items() if k not in ("id", "created", "usage")
        }

    assert gist(router.url) == gist(replicas[0])


def test_models_cors_and_a_compressed_body(router, replicas):
    with httpx.Client(timeout=60, trust_env=False) as http, client_for(router.url) as client:
        assert [model.id for model in client.models.list()] == [MODEL]
        asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
        direct, through = (
            http.options(f"{url}/v1/messages", headers=asking) for url in (replicas[0], router.url)
        )
        assert through.headers["access-control-allow-origin"] == direct.headers["access-control-allow-origin"]
        packed = gzip.compress(json.dumps({"model": MODEL, "prompt": "Hi", "max_tokens": 2}).encode())
        headers = {"content-encoding": "gzip", "content-type": "application/json"}
        reply = http.post(f"{router.url}/v1/completions", content=packed, headers=headers)
        assert reply.json()["usage"]["completion_tokens"] == 2


@pytest.fixture(scope="module")
def tenant_routers(replicas, tmp_path_factory):
    path = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    path.write_text("{secret: 0123456789abcdef, tenants: {a: {keys: [none]}, b: {keys: [key-b]}}}")
    flags = ("--tenants-file", path, "--chat-template", TEMPLATE, "--worker-urls")
    with ExitStack() as stack:
        yield [stack.enter_context(run_router(*flags, *urls)).url for urls in (replicas[:1], replicas[::-1])]


@APIS
def test_one_tenant_gets_no_hit_on_anothers_prompt(tenant_routers, api):
    one_replica, system = tenant_routers[0], uuid4().hex
    as_b = {"extra_headers": {"authorization": "Bearer key-b", "x-api-key": "key-b"}}
    turns = [api(one_replica, system, 1, False, **who) for who in ({}, {}, as_b, as_b)]
    assert [cached > 0 for *_, cached in turns] == [False, True, False, True]
    assert [int(headers["x-kvroute-expected-cached-tokens"]) for headers, *_ in turns] == [
        t[3] for t in turns
    ]


def test_a_stored_response_is_found_from_any_router_and_only_by_its_tenant(tenant_routers):
    with client_for(tenant_routers[0]) as first, client_for(tenant_routers[1]) as second:
        made = first.responses.create(model=MODEL, input=uuid4().hex, max_output_tokens=4)
        assert second.responses.retrieve(made.id).output_text == made.output_text
        for _ in range(4):
            follows = second.responses.create(
                model=MODEL, input="On.", previous_response_id=made.id, max_output_tokens=4
            )
            assert follows.usage.input_tokens > made.usage.input_tokens
        long = {"background": True, "max_output_tokens": 7000, "extra_body": {"ignore_eos": True}}
        assert (
            second.responses.cancel(first.responses.create(model=MODEL, input="Go.", **long).id).status
            == "cancelled"
        )
        stranger = second.with_options(api_key="key-b").responses
        for attempt in (stranger.retrieve, stranger.cancel):
            with pytest.raises(openai.NotFoundError):
                attempt(made.id)
        with pytest.raises(openai.NotFoundError):
            stranger.create(model=MODEL, input="On.", previous_response_id=made.id)
