"""Incremental ids against those of the whole text."""

import json
from array import array
from random import Random

import pytest
from tokenizers import Tokenizer

from router.prompts.cache import ENTRY_BYTES, Cache, Value
from router.prompts.conversation import Style
from router.prompts.pace import Pace
from router.prompts.reader import PromptReader
from router.prompts.templates.sandbox import Sandbox
from router.prompts.tokens import definition as definitions
from router.prompts.tokens import incremental
from router.prompts.tokens.cuts import Cuts
from router.prompts.tokens.definition import define
from router.prompts.tokens.encoders import Encoder, load_fast, load_reference
from router.prompts.tokens.incremental import Incremental
from tests.support.prompts import (
    AGENT,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    SPECIALS,
    babble,
    ids,
    read,
    reader_with,
    saved_tokenizer,
    small_definition,
    spec_with,
    tokenizer_file,
    turns,
)

QWEN = {"tokenizer_class": "Qwen2Tokenizer"}


@pytest.mark.parametrize(
    ("kind", "settings", "cuts_words"),
    [
        ("bytes", {}, True),
        ("bytes", QWEN, True),
        ("stripping", {}, True),
        ("prefix-space", {}, False),
        ("unsplit", {}, False),
        ("metaspace", {}, False),
        ("prepend", {}, False),
    ],
)
async def test_pieces_give_the_ids_of_the_whole(kind, settings, cuts_words, monkeypatch):
    monkeypatch.setattr(incremental, "_SLICE_CHARS", 230)
    definition = define(tokenizer_file(kind), settings, None)
    assert "<|image|>" in definition.cuts.tokens
    assert bool(definition.cuts.separators) == cuts_words
    whole = load_reference(definition.text).encode
    cache = Cache(150_000)
    ours = Incremental(definition.encoder(), definition.cuts, cache, None)
    random, pieces = Random(kind), []
    for _ in range(70):
        text = babble(random, random.choice([0, 1, 2, 5, 200]))
        if random.random() < 0.5:
            text = text.replace("<", "")
        cut = random.randint(0, len(text))
        pieces = [*pieces[random.randint(0, 1) : random.randint(3, 9)], text[:cut], (text[cut:], "")]
        step = await ours.encode(pieces, 1, Pace(None))
        assert step.tokens == whole("".join(map("".join, pieces)), False)
        assert cache.bytes <= cache.max_bytes


def test_no_cut_is_made_where_another_added_token_could_reach_across():
    def cuts(*contents, **flags):
        added = [{"content": content, **flags} for content in contents]
        return Cuts.of({**tokenizer_file(), "added_tokens": added})

    assert cuts("<a>", "[b]").tokens == {"<a>", "[b]"}
    assert cuts("<a>", "x<a").tokens == {"x<a"}
    assert "<a>" not in cuts("<a>", "x<").tokens
    assert cuts("<a>", single_word=True) == Cuts()
    assert " " not in cuts("<end of text>").separators


def test_a_cut_that_the_tokenizer_contradicts_is_dropped_at_load(monkeypatch):
    monkeypatch.setattr(Cuts, "of", lambda _: Cuts(frozenset(SPECIALS), " "))
    assert define(tokenizer_file("prepend"), {}, None).cuts == Cuts()


@pytest.mark.parametrize("encode", [lambda text, special: b"\0\0\0\0", lambda text, special: 1 / 0])
def test_a_library_that_disagrees_is_not_used(encode):
    definition = small_definition()
    right = load_fast(definition.text, on_loop=True)
    assert definition.encoder(fast=right) is right
    chosen = definition.encoder(fast=Encoder(encode, 1))
    assert chosen.encode("the cache", False) == right.encode("the cache", False)


async def test_the_router_loads_a_tokenizer_once(tmp_path, monkeypatch):
    monkeypatch.setattr(definitions, "load_fast", None)
    monkeypatch.setattr(definitions, "load_reference", None)
    reader = PromptReader()
    assert await reader.load(["m"], str(saved_tokenizer(tmp_path))) is None
    assert ids(await read(reader, COMPLETIONS, {"prompt": "the cache"}))
    reader.close()


async def test_each_turn_equals_a_full_render_and_encodes_only_what_is_new():
    reader = await reader_with(spec_with(AGENT))
    tokenizer = reader._models.get("m").tokenizer
    encode, encoded = tokenizer._encoder.encode, []
    tokenizer._encoder = Encoder(
        lambda text, special: encoded.append(len(text)) or encode(text, special), 9999
    )
    reference, template = Tokenizer.from_str(json.dumps(tokenizer_file())), Sandbox().from_string(AGENT)
    random, style = Random(5), Style(parts=True)
    for body in turns(CHAT, lambda: babble(random, 60), rounds=8):
        encoded.clear()
        text = template.render(
            messages=[style.message(message) for message in body["messages"]],
            tools=[style.tool(tool["function"]) for tool in body["tools"]],
            add_generation_prompt=True,
        )
        assert ids(await read(reader, CHAT, body)) == reference.encode(text, add_special_tokens=False).ids
    assert 0 < sum(encoded) < len(text) / 5

    prompt = babble(random, 20_000).replace("<", "")
    await read(reader, COMPLETIONS, {"prompt": prompt})
    encoded.clear()
    assert (
        ids(await read(reader, COMPLETIONS, {"prompt": prompt + "er"})) == reference.encode(prompt + "er").ids
    )
    assert sum(encoded) < len(prompt) / 5

    encoded.clear()
    await read(reader, COMPLETIONS, {"prompt": prompt, "cache_salt": "another tenant"})
    assert sum(encoded) > len(prompt) / 2


@pytest.mark.parametrize("separators", [(",", ":"), (" , ", ": ")])
async def test_token_ids_need_no_tokenizer_and_may_grow(separators):
    reader = await reader_with(spec_with(AGENT))
    reader._models.add_missing(["other"])
    for count in (1, 4000, 9000):
        prompt = list(range(count))
        body = json.dumps({"model": "other", "prompt": prompt}, separators=separators).encode()
        assert (await read(reader, COMPLETIONS, body)).tokens == array("I", prompt).tobytes()


async def test_truncation_keeps_the_opening_token():
    reader = await reader_with(spec_with(AGENT))
    body = {"prompt": "a, b, c, d, e"}
    whole = ids(await read(reader, COMPLETIONS, body))
    assert ids(await read(reader, COMPLETIONS, {**body, "add_special_tokens": False})) == whole[1:]
    assert (
        ids(await read(reader, COMPLETIONS, {**body, "truncate_prompt_tokens": 3})) == whole[:1] + whole[-2:]
    )


def test_the_cache_keeps_what_is_used():
    cache = Cache(10 * ENTRY_BYTES)
    for key in range(100):
        cache.put(key, Value(key), 0)
        cache.get(0).used = True
    assert [key for key in range(100) if cache.get(key)] == [0, *range(91, 100)]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_short_chats_that_never_go_on_push_nothing_out_of_the_caches(path):
    reader = await reader_with(spec_with("{% for message in messages %}{{ message.content }}{% endfor %}"))
    reference, caches = Tokenizer.from_str(json.dumps(tokenizer_file())), reader._caches
    kept = []
    for question in ("Why?", "How?", "When?", "Where? " * 300):
        messages = [{"role": "user", "content": text} for text in ("Hi. ", question)]
        call = await read(reader, path, {"input" if path == RESPONSES else "messages": messages})
        assert ids(call) == reference.encode("Hi. " + question, add_special_tokens=path == RESPONSES).ids
        kept.append((caches.items.bytes, caches.steps.bytes))
    assert kept[0] == kept[1] == kept[2]
    assert all(long > short for short, long in zip(kept[2], kept[3], strict=True))
