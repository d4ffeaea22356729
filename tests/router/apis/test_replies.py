"""What each API makes of a replica's events and replies, and what clients make of our errors."""

import json
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from router.apis.base import Signal, Usage
from router.apis.routes import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES

QUIET, OUTPUT, END, REJECTED, FAILED, ABORTED = Signal
SGLANG = ROUTES["/generate"]


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def data(**value):
    return b"data: %s\n\n" % compact(value)


def named(kind, **value):
    return b"event: %s\n%s" % (kind.encode(), data(type=kind, **value))


def chat(text="a", finish=None, **more):
    return data(choices=[{"index": 0, "delta": {"content": text}, "finish_reason": finish}], **more)


def response(kind, status, tokens):
    usage = {"input_tokens": 79, "output_tokens": tokens, "input_tokens_details": {"cached_tokens": 64}}
    return named(kind, response={"status": status, "usage": usage})


USAGE = {"prompt_tokens": 79, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 64}}
SPLIT = {
    "input_tokens": 5,
    "output_tokens": 6,
    "cache_creation_input_tokens": 10,
    "cache_read_input_tokens": 64,
}
META = {"prompt_tokens": 79, "cached_tokens": 64, "completion_tokens": 6}
COUNTS = Usage(79, 64, 6)
EVENTS = [
    (CHAT, b": keep-alive\n\n", QUIET, None),
    (CHAT, chat(), OUTPUT, None),
    (CHAT, chat(finish="stop"), OUTPUT, None),
    (CHAT, chat(usage=USAGE), OUTPUT, COUNTS),
    (CHAT, data(choices=[], usage=USAGE), OUTPUT, COUNTS),
    (CHAT, chat(finish="abort"), ABORTED, None),
    (CHAT, data(error={"code": 400}), REJECTED, None),
    (CHAT, data(error={"code": 500}), FAILED, None),
    (CHAT, data(error={"code": 429}), FAILED, None),
    (CHAT, b"data: [DONE]\n\n", END, None),
    (CHAT, b"data:[DONE]\r\n\r\n", END, None),
    (CHAT, b"data: {\n\n", OUTPUT, None),
    (MESSAGES, named("ping"), QUIET, None),
    (MESSAGES, named("message_start", message={"stop_reason": None, "usage": SPLIT}), OUTPUT, COUNTS),
    (MESSAGES, named("content_block_delta", delta={"type": "text_delta", "text": "a"}), OUTPUT, None),
    (MESSAGES, named("message_delta", delta={"stop_reason": "end_turn"}, usage=SPLIT), OUTPUT, COUNTS),
    (MESSAGES, named("message_delta", delta={"stop_reason": None}, usage=SPLIT), ABORTED, None),
    (MESSAGES, named("error", error={"type": "api_error"}), FAILED, None),
    (MESSAGES, named("error", error={"type": "invalid_request_error"}), REJECTED, None),
    (MESSAGES, named("message_stop"), END, None),
    (RESPONSES, named("response.created", response={"status": "in_progress", "usage": None}), QUIET, None),
    (RESPONSES, named("response.in_progress"), QUIET, None),
    (RESPONSES, named("response.output_text.delta", delta="a"), OUTPUT, None),
    (RESPONSES, response("response.completed", "completed", 6), END, COUNTS),
    (RESPONSES, response("response.incomplete", "incomplete", 6), END, COUNTS),
    (RESPONSES, response("response.completed", "cancelled", 6), ABORTED, None),
    (RESPONSES, response("response.completed", "completed", 0), ABORTED, None),
    (RESPONSES, named("response.failed"), FAILED, None),
    (RESPONSES, named("error", code="400"), REJECTED, None),
    (SGLANG, data(text="a", meta_info={"finish_reason": None, **META}), OUTPUT, None),
    (SGLANG, data(meta_info={"finish_reason": {"type": "length"}, **META}), OUTPUT, COUNTS),
    (SGLANG, data(meta_info={"finish_reason": {"type": "abort"}, **META}), ABORTED, None),
    (SGLANG, b"data: [DONE]\n\n", END, None),
]
PLAIN = {
    CHAT: chat,
    MESSAGES: lambda text: named("content_block_delta", delta={"text": text}),
    RESPONSES: lambda text: named("response.output_text.delta", delta=text),
    SGLANG: lambda text: data(text=text, meta_info={"finish_reason": None}),
}


@pytest.mark.parametrize(("api", "event", "signal", "usage"), EVENTS)
def test_events(api, event, signal, usage):
    assert api.read_event(event) == (signal, usage)
    if signal is not QUIET and (signal, usage) != (OUTPUT, None):
        assert not api.is_plain(event)


@pytest.mark.parametrize("api", PLAIN)
def test_generated_text_can_neither_fake_a_signal_nor_hide_one(api):
    assert api.is_plain(PLAIN[api]("a") * 3)
    signals = [
        event
        for owner, event, signal, _ in EVENTS
        if owner is api and signal in (END, FAILED, ABORTED, REJECTED)
    ]
    for _, event, *_ in EVENTS:
        quoting = PLAIN[api](event.decode())
        assert api.read_event(quoting) == (OUTPUT, None)
        assert not any(api.is_plain(quoting + signal) for signal in signals)


@pytest.mark.parametrize(
    ("api", "reply", "signal", "usage"),
    [
        (COMPLETIONS, {"choices": [{"finish_reason": "length"}], "usage": USAGE}, END, COUNTS),
        (CHAT, {"choices": [{"finish_reason": "stop"}, {"finish_reason": "abort"}]}, ABORTED, None),
        (MESSAGES, {"type": "message", "stop_reason": "max_tokens", "usage": SPLIT}, END, COUNTS),
        (MESSAGES, {"type": "message", "usage": SPLIT}, ABORTED, None),
        (ROUTES["/v1/messages/count_tokens"], {"input_tokens": 3}, END, None),
        (RESPONSES, {"status": "queued", "usage": None}, END, None),
        (RESPONSES, {"status": "cancelled"}, ABORTED, None),
        (ROUTES["/v1/audio/transcriptions"], "plain text", END, None),
    ],
)
def test_replies(api, reply, signal, usage):
    assert api.read_reply(compact(reply)) == (signal, usage)


def test_captured_streams_and_replies(shared_data):
    lines = (shared_data / "vllm-capture/v0.36-http.jsonl").read_text().splitlines()
    steps = {step["step"]: step for step in map(json.loads, lines)}

    def read(name):
        api, events = ROUTES[steps[name]["path"]], steps[name]["body"].encode().strip().split(b"\n\n")
        return [api.read_event(event + b"\n\n") for event in events]

    assert read("messages_stream")[-2:] == [(OUTPUT, Usage(79, 64, 2)), (END, None)]
    assert [signal for signal, _ in read("sigterm_mid_stream_last_lines")] == [OUTPUT, FAILED, END]
    for name in ("responses", "messages"):
        assert ROUTES[steps[name]["path"]].read_reply(steps[name]["body"].encode()) == (END, Usage(79, 64, 4))


@pytest.mark.integration
@pytest.mark.parametrize("api", [CHAT, MESSAGES, RESPONSES])
async def test_the_official_client_raises_on_our_error_event(api):
    import anthropic
    import openai

    event = api.error_event(502, "The replica died.")
    assert api.read_event(event.split(b"\n\n")[0])[0] is FAILED

    async def reply(_):
        return web.Response(body=event, content_type="text/event-stream")

    async with RawTestServer(reply) as server:
        options = {"api_key": "k", "base_url": str(server.make_url("/"))}
        async with (
            anthropic.AsyncAnthropic(**options)
            if api is MESSAGES
            else openai.AsyncOpenAI(**options) as client
        ):
            if api is MESSAGES:
                stream = await client.messages.create(model="m", messages=[], max_tokens=1, stream=True)
            elif api is CHAT:
                stream = await client.chat.completions.create(model="m", messages=[], stream=True)
            else:
                stream = await client.responses.create(model="m", input="", stream=True)
            with pytest.raises((openai.APIError, anthropic.APIError), match="The replica died"):
                await anext(stream)


def test_no_control_path_is_a_route():
    words = ("reset", "sleep", "wake", "lora", "abort", "pause", "weight", "rpc", "profile", "scale", "fault")
    assert not [path for path in ROUTES if any(word in path for word in words)]


def test_fuzz():
    random = Random(4)
    junk = [b"", b"null", b"[]", b'"', b"\xff", b"1e999", b"[" * 5000, b"\n", b'"\xc2\xb2"', b"{}"]
    for _ in range(3000):
        event = bytearray(random.choice(EVENTS)[1])
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(event) + 1)
            event[at : at + random.randint(0, 5)] = random.choice(junk)
        for api in PLAIN:
            assert api.read_event(bytes(event))[0] in Signal
            assert api.read_reply(bytes(event).partition(b"data:")[2])[0] in (END, FAILED, ABORTED)
