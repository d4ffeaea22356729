"""Reading on the event loop: fields, the text fallback, media, and bad input."""

import asyncio
import base64
import gc
import json
import struct
import weakref
from random import Random

import pytest

from router.apis.routes import ROUTES
from router.http.convoy import Convoy, Rider
from router.prompts import items
from router.prompts.call import Call, Salting, UnsafeBodyError
from router.prompts.files import TemplateOptions, describe
from router.prompts.reader import PromptReader
from router.prompts.tokens.definition import define
from tests.support.prompts import (
    AGENT,
    CHAT,
    COMPLETIONS,
    DUMP,
    MESSAGES,
    RESPONSES,
    ids,
    read,
    reader_with,
    saved_tokenizer,
    spec_with,
    tokenizer_file,
    turns,
)

HI = {"role": "user", "content": "hi"}


async def test_fields():
    body = {
        "model": "m",
        "stream": "true",
        "max_tokens": 5,
        "max_completion_tokens": 7,
        "n": 3,
        "priority": 2,
    }
    body |= {"cache_salt": "s", "prompt_cache_key": "k", "messages": [HI]}
    call = await read(PromptReader(), CHAT, body)
    assert (call.model, call.streamed, call.max_tokens, call.sequences) == ("m", True, 7, 3)
    assert (call.priority, call.salt, call.session) == (2, "s", "k")
    call = await read(PromptReader(), CHAT, body, {b"x-session-id": b"h", b"x-vllm-priority": b"-4"})
    assert (call.priority, call.session) == (-4, "h")
    call = await read(
        PromptReader(), CHAT, body | {"max_completion_tokens": -1, "n": 2**40, "priority": 2**70}
    )
    assert (call.max_tokens, call.sequences, call.priority) == (None, 1, None)
    call = await read(PromptReader(), COMPLETIONS, {"prompt": [[1], [2, 3], [4]], "n": 2})
    assert (ids(call), call.extra_tokens, call.sequences, call.max_tokens) == ([1], 3, 6, 16)
    call = await read(
        PromptReader(), "/generate", {"input_ids": [7], "sampling_params": {"max_new_tokens": 4}}
    )
    assert (ids(call), call.max_tokens) == ([7], 4)
    call = await read(PromptReader(), "/v1/rerank", {"documents": ["b", "c"], "query": "a"})
    assert (call.tokens, call.text, call.fallback) == (b"abc", True, None)


async def test_a_small_body_is_read_without_suspending(monkeypatch):
    monkeypatch.setattr("router.prompts.pace.SLICE_SECS", 60)
    reader = await reader_with(spec_with(AGENT))
    with pytest.raises(StopIteration) as stop:
        read(reader, CHAT, next(turns(CHAT))).send(None)
    assert ids(stop.value.value)


def respelled(value, random):
    if isinstance(value, list):
        return [respelled(inner, random) for inner in value]
    if not isinstance(value, dict):
        return value
    value = {key: respelled(value[key], random) for key in random.sample(list(value), len(value))}
    if value.get("role") == "user" and isinstance(value["content"], str) and random.random() < 0.5:
        value["content"] = [{"type": "text", "text": value["content"]}]
        value["content"][0]["cache_control"] = {"type": "ephemeral"}
    elif value.keys() & {"input_schema", "tool_use_id", "role"} and random.random() < 0.5:
        value["cache_control"] = {"type": "ephemeral"}
    return value


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_later_turns_text_extends_the_earlier(path):
    reader, random, earlier = PromptReader(), Random(2), b""
    for body in turns(path, rounds=5):
        spelling = {"indent": random.choice([None, 2]), "ensure_ascii": random.random() < 0.5}
        call = await read(reader, path, json.dumps(respelled(body, random), **spelling).encode())
        assert (call.text, call.exact_length) == (True, 0)
        assert call.tokens.startswith(earlier)
        assert len(call.tokens) > len(earlier)
        earlier = call.tokens
    assert earlier.index(b"Looks.") < earlier.index(b"<system>") < earlier.index(b"<user>")
    assert reader.fallbacks["no_tokenizer"] == 10


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": [HI, {"role": "system", "content": "late"}]}, "render_error"),
        (CHAT, {"messages": [HI], "chat_template": "{{ 1 }}"}, "unsupported"),
        (CHAT, {"messages": [HI, {"role": "user", "content": [{"type": "new"}]}]}, "unsupported"),
        (CHAT, {"messages": [HI, {"role": "user", "content": "\ud800"}]}, "unsupported"),
        (RESPONSES, {"input": [HI], "previous_response_id": "r"}, "unsupported"),
    ],
)
async def test_what_cannot_be_rendered_is_matched_as_text(path, body, cause):
    reader = await reader_with(spec_with(AGENT))
    call = await read(reader, path, body)
    assert call.text
    assert call.tokens.startswith(b"\n<user>\nhi")
    assert +reader.fallbacks == {cause: 1}


async def test_past_the_deadline_a_prompt_is_matched_as_text(monkeypatch):
    monkeypatch.setattr("router.prompts.pace.SLICE_SECS", -1)
    call = await read(await reader_with(spec_with(AGENT), deadline=0), CHAT, {"messages": [HI]})
    assert (call.fallback, call.tokens) == ("deadline", b"\n<user>\nhi")


async def test_inline_system_text_moves_to_the_front_only_if_the_template_needs_it():
    inline = {"system": "a", "messages": [HI, {"role": "system", "content": "b"}]}
    for template, moved in ((AGENT, True), ("{{ messages }}", False)):
        reader = await reader_with(spec_with(template))
        merged = await read(reader, MESSAGES, {"system": "ab", "messages": [HI]})
        assert (ids(await read(reader, MESSAGES, inline)) == ids(merged)) == moved


def png(width, height, fill=b"a"):
    data = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + fill * 99
    return "data:image/png;base64," + base64.b64encode(data).decode()


def looking_at(url, *later):
    parts = [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]
    return {
        "messages": [HI, {"role": "assistant", "content": "ok"}, {"role": "user", "content": parts}, *later]
    }


@pytest.mark.parametrize("exact", [True, False])
async def test_media_count_by_content(exact):
    reader = await reader_with(spec_with(AGENT)) if exact else PromptReader()
    jpeg = b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", 320, 320)
    urls = [
        png(640, 640),
        png(640, 640, b"b"),
        png(1280, 640),
        "data:;base64," + base64.b64encode(jpeg).decode(),
    ]
    one, other, wide, small = [await read(reader, CHAT, looking_at(url)) for url in urls]
    assert one.tokens != other.tokens
    assert [(len(call.tokens) - len(one.tokens)) // 4 for call in (other, wide, small)] == [0, 400, -300]
    later = await read(reader, CHAT, looking_at(urls[0], {"role": "assistant", "content": "A cat."}, HI))
    assert later.tokens.startswith(one.tokens)
    if exact:
        plain = looking_at(urls[0])
        plain["messages"][-1]["content"].pop()
        before = one.exact_length * 4
        assert (
            one.tokens[:before] == other.tokens[:before] == (await read(reader, CHAT, plain)).tokens[:before]
        )
        assert one.tokens[before : before + 4] != other.tokens[before : before + 4]
        assert before > 40


async def test_which_tokenizer_serves_a_name():
    reader = await reader_with(spec_with(AGENT))
    assert [reader.exact(name) for name in ("m", None, "adapter")] == [True, True, True]
    reader.add(["second"], await reader.build(spec_with(DUMP)))
    assert [reader.exact(name) for name in ("second", None, "adapter")] == [True, True, False]
    first, unnamed, second = [
        ids(await read(reader, CHAT, {"model": name, "messages": [HI]})) for name in ("m", None, "second")
    ]
    assert first == unnamed != second


@pytest.mark.parametrize("name", ["m", "renamed"])
async def test_a_replaced_model_is_freed_and_its_tokens_forgotten(name):
    reader = await reader_with(spec_with(AGENT))
    body = {"prompt": "the cache " * 50}
    before, old = ids(await read(reader, COMPLETIONS, body)), weakref.ref(reader._models.get("m"))
    other = spec_with(AGENT, define(tokenizer_file("metaspace"), {}, None))
    reader.add([name], await reader.build(other))
    reader.keep_only({name})
    gc.collect()
    assert old() is None
    after = ids(await read(reader, COMPLETIONS, body))
    assert before != after == ids(await read(await reader_with(other), COMPLETIONS, body))


async def test_a_models_files(tmp_path):
    file = saved_tokenizer(tmp_path)
    templates = [
        {"name": "default", "template": "a{{ eos_token }}"},
        {"name": "tool_use", "template": "b{{ x }}"},
    ]
    settings = {"eos_token": {"content": "</s>"}, "chat_template": templates}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reader = await reader_with(describe(file, TemplateOptions(arguments={"x": "c"})))
    for body, text in (({"messages": [HI]}, "a</s>"), (next(turns(CHAT)), "bc")):
        expected = await read(reader, COMPLETIONS, {"prompt": text, "add_special_tokens": False})
        assert ids(await read(reader, CHAT, body)) == ids(expected)

    (tmp_path / "chat_template.jinja").write_text("\n{% if %}")
    assert describe(file, TemplateOptions()).problem.startswith("line 2 of the chat template")
    (tmp_path / "config.json").write_text('{"architectures": ["GptOssForCausalLM"]}')
    assert "without a template" in describe(file, TemplateOptions()).problem


JUNK = [None, True, -1, 2**70, 1e99, "", "x", "\ud800", [], [None], [[]], {}, {"type": "text"}, {"role": []}]


def mutated(value, random):
    if random.random() < 0.04:
        return random.choice(JUNK)
    if isinstance(value, dict):
        return {key: mutated(inner, random) for key, inner in value.items() if random.random() < 0.97}
    return [mutated(inner, random) for inner in value] if isinstance(value, list) else value


async def test_fuzz():
    reader, random = await reader_with(spec_with(AGENT)), Random(11)
    extras = {"model": "m", "n": 1, "cache_salt": "s", "vllm_xargs": {"kv_cache_report_mode": "full"}}
    seeds = [(path, body) for path in (CHAT, MESSAGES, RESPONSES) for body in turns(path)]
    seeds += [
        (CHAT, looking_at(png(9, 9))),
        *((COMPLETIONS, {"prompt": p}) for p in ("a", [1, 2], [["a"], [3]])),
    ]
    for _ in range(1200):
        path, body = random.choice(seeds)
        path = path if random.random() < 0.8 else random.choice(list(ROUTES))
        data = bytearray(json.dumps(mutated(body | extras, random)).encode())
        for _ in range(random.choice([0, 0, 0, 1, 3])):
            at = random.randrange(len(data) + 1)
            data[at : at + random.randint(0, 2)] = random.choice(
                [b"", b'"', b"\\", b"\xff", b"}", b",", b"\0"]
            )
        salting = random.choice([None, Salting(b"k", "g")])
        try:
            call = await read(reader, path, bytes(data), salting=salting)
        except UnsafeBodyError:
            assert salting is not None
            continue
        assert call.exact_length * 4 <= len(call.tokens)
        assert call.edited or b"".join(call.body) == data
        try:
            engine_sees = json.loads(b"".join(call.body))
        except ValueError:
            continue
        if isinstance(engine_sees, dict) and not ROUTES[path].upload:
            options = engine_sees.get("vllm_xargs")
            assert not isinstance(options, dict) or "kv_cache_report_mode" not in options
            if salting and ROUTES[path].uses_cache:
                assert engine_sees["cache_salt"] == call.salt != "s"
    assert reader.fallbacks["render_error"] > 0
    reader.close()


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{**HI, "junk": [json.loads("[" * 50 + "]" * 50)] * 500}]},
        {"messages": [{"role": "user", "content": [{"image_url": "a"}] * 1000}]},
        {"messages": [HI], "cache_salt": "own", **dict.fromkeys(map(str, range(20_000)))},
        {"messages": [HI], "odd": float("nan"), **dict.fromkeys(map(str, range(2000)))},
        {"messages": [1] * 60_000},
    ],
    ids=["nesting", "parts", "members to edit", "members to scan", "items"],
)
async def test_a_body_of_very_many_values_leaves_the_loop(body, reader_that_gives_up):
    assert (await read(reader_that_gives_up, CHAT, body, salting=Salting(b"k", "g"))).model == "helper"


@pytest.mark.parametrize("prompt", [[""] * 60_000, [1] * 400_000], ids=["texts", "ids"])
async def test_so_does_a_prompt_of_very_many(prompt, reader_that_gives_up):
    assert (await read(reader_that_gives_up, COMPLETIONS, {"prompt": prompt})).model == "helper"


@pytest.fixture
def reader_that_gives_up(monkeypatch):
    async def in_the_helper(*_):
        return Call([], model="helper")

    def too_late(*_):
        raise AssertionError("the list was split on the loop")

    reader = PromptReader()
    monkeypatch.setattr(reader._helper, "read", in_the_helper)
    monkeypatch.setattr(items, "_decode_list", too_late)
    return reader


@pytest.mark.parametrize(
    ("path", "fields", "may_slice"),
    [
        ("/v1/completions", {}, True),
        ("/v1/completions", {"prompt_logprobs": 0}, False),
        ("/v1/completions", {"prompt_logprobs": 0, "sampling_params": {}}, False),
        ("/inference/v1/generate", {"sampling_params": {"max_tokens": 1}}, True),
        ("/inference/v1/generate", {"sampling_params": {"skip_reading_prefix_cache": True}}, False),
        ("/inference/v1/generate", {"sampling_params": {"prompt_logprob_token_ids": [[1]]}}, False),
        ("/generate", {"extra_key": "private"}, False),
    ],
)
async def test_only_a_request_that_would_find_its_slices_may_have_them(path, fields, may_slice):
    body = {"prompt": [1, 2], "token_ids": [1, 2]} | fields
    call = await read(PromptReader(), path, body)
    assert (ids(call), call.may_slice) == ([1, 2], may_slice)


async def test_a_batch_of_prompts_does_not_queue_behind_other_requests_for_each(monkeypatch):
    async def other():
        nonlocal rounds
        while convoy.waiting:
            rounds += 1
            await convoy.next_phase()

    async def batch():
        body = json.dumps({"prompt": ["hi"] * 500}).encode()
        done.set_result(await reader.read(ROUTES[COMPLETIONS], [body], {}, None, convoy))

    monkeypatch.setattr("router.prompts.pace.SLICE_SECS", 60)
    reader, convoy, rounds = await reader_with(spec_with(AGENT)), Convoy(), 0
    done = asyncio.Future()
    Rider(batch(), convoy)
    Rider(other(), convoy)
    call = await done
    assert (call.sequences, call.fallback) == (500, None)
    assert rounds < 5
