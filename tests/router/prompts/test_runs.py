"""A reader that skips the messages it knows must read each body as one that knows nothing."""

import json
from random import Random

import pytest

from router.apis.routes import ROUTES
from router.prompts.bodies import runs
from router.prompts.cache import Cache
from router.prompts.call import Salting, UnsafeBodyError
from router.prompts.items import Run
from router.prompts.pace import Pace
from tests.support.prompts import (
    AGENT,
    CHAT,
    MESSAGES,
    RESPONSES,
    babble,
    read,
    reader_with,
    spec_with,
    turns,
)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(runs, "RUN_BYTES", 256)
    monkeypatch.setattr(runs, "_SAMPLE_BYTES", 8)


def skipped(body, cache, group=None, path=CHAT):
    fields = runs.decode(ROUTES[path], json.dumps(body).encode(), cache, group, Pace(None))
    return sum(len(turn) for turn in getattr(fields, fields.turns) if isinstance(turn, Run))


def chat(length, **more):
    return {**more, "messages": [{"role": "user", "content": f"{turn} " * 40} for turn in range(length)]}


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_most_of_a_later_turn_is_skipped(path):
    cache, random = Cache(1 << 24), Random(1)
    for body in turns(path, lambda: babble(random, 20), rounds=12):
        known = skipped(body, cache, path=path)
    assert known > 0.8 * len(json.dumps(body))


def test_runs_are_not_shared_between_groups_nor_kept_from_a_salted_body():
    cache = Cache(1 << 24)
    assert [bool(skipped(chat(9), cache, group)) for group in ("a", "a", "b", None, "a")] == [0, 0, 0, 0, 1]
    cache = Cache(1 << 24)
    assert skipped(chat(9, cache_salt="s"), cache) == cache.bytes == 0


def test_an_edited_history_takes_the_place_of_the_old_one():
    cache, body = Cache(1 << 24), chat(9)
    assert [skipped(body, cache), skipped(body, cache)] == [0, 0]
    whole, weight = skipped(body, cache), cache.bytes
    body["messages"][0]["role"] = "tool"
    assert [skipped(body, cache), skipped(body, cache), cache.bytes] == [0, whole, weight]


def disguises(body, key, random):
    """The same known bytes in other places, and with other things after them."""
    text = json.dumps(body, indent=random.choice([None, None, 1]))
    other = json.dumps([{"role": "user", "content": "other"}])
    yield text
    yield json.dumps({"metadata": {key: body[key]}, **body, key: body[key][:1]})
    yield json.dumps({"metadata": {key: body[key]}, **body, key: "text"})
    yield json.dumps({**body, key: body[key][: random.randrange(len(body[key]))]})
    yield f'{text[:-1]},"{key}":{other}}}'
    yield f'{{"{key}":{other},{text[1:]}'
    yield f'{text[:-1]},"vllm_xargs":{{"kv_cache_report_mode":"full"}}}}'
    for _ in range(4):
        at = random.randrange(len(text))
        yield text[:at] + random.choice(['"', "]", ",", "1", ""]) + text[at + random.randint(0, 1) :]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_body_reads_the_same_with_and_without_runs(path, monkeypatch):
    random, key = Random(3), ROUTES[path].fields.turns
    knowing, plain = await reader_with(spec_with(AGENT)), await reader_with(spec_with(AGENT))

    async def outcome(reader, run_bytes, text, salting):
        monkeypatch.setattr(runs, "RUN_BYTES", run_bytes)
        try:
            return await read(reader, path, text.encode(), salting=salting)
        except UnsafeBodyError as error:
            return error.message

    for body in turns(path, lambda: babble(random, 20), rounds=5):
        for text in disguises({"model": "m", **body}, key, random):
            salting = random.choice([None, None, Salting(b"k", "g")])
            assert await outcome(knowing, 256, text, salting) == await outcome(plain, 1 << 30, text, salting)
    assert knowing._caches.items.bytes > plain._caches.items.bytes
