"""Loading, and the work that leaves the router's process."""

import asyncio
import gzip
import json
import subprocess
import sys
from random import Random

import psutil
import pytest
from huggingface_hub import try_to_load_from_cache

from router.prompts import pace
from router.prompts import reader as readers
from router.prompts.call import Salting, UnsafeBodyError
from router.prompts.files import locate
from router.prompts.helper import parent
from router.prompts.reader import PromptReader
from tests.support.prompts import (
    AGENT,
    CHAT,
    MESSAGES,
    RESPONSES,
    babble,
    ids,
    read,
    reader_with,
    saved_tokenizer,
    spec_with,
    turns,
)
from tests.support.waiting import eventually, eventually_async

pytestmark = pytest.mark.integration


def saying(text):
    return {"model": "m", "messages": [{"role": "user", "content": text}]}


def helper_of(reader):
    return psutil.Process(reader._helper._process._popen.pid)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_load(tmp_path):
    saved_tokenizer(tmp_path)
    (tmp_path / "own.jinja").write_text(AGENT)
    reader = PromptReader(deadline=120, chat_template=str(tmp_path / "own.jinja"))
    problem = await reader.load(["m", "other"], str(tmp_path / "absent"))
    assert problem.startswith("cannot load the tokenizer of")
    assert "\n" not in problem
    assert not reader.exact("m")
    assert await reader.load(["m"], str(tmp_path)) is None
    assert await reader.load(["m"], str(tmp_path)) is None
    assert (reader.exact("m"), reader.exact("other")) == (True, False)
    expected = await read(await reader_with(spec_with(AGENT)), CHAT, saying("hi"))
    assert ids(await read(reader, CHAT, saying("hi"))) == ids(expected)
    reader.close()


@pytest.mark.parametrize("place", ["added_tokens", "vocab"])
async def test_a_tokenizer_with_an_absurd_id_does_not_bring_the_router_down(tmp_path, place):
    reader, file = PromptReader(chat_template=AGENT), saved_tokenizer(tmp_path)
    content = json.loads(file.read_text())
    if place == "vocab":
        content["model"]["vocab"]["absurd"] = 4_000_000_000
    else:
        content["added_tokens"][0]["id"] = 4_000_000_000
    file.write_text(json.dumps(content))
    problem = await reader.load(["m"], str(file))
    assert "has the id 4000000000" in problem
    reader.close()


async def test_a_tokenizer_that_was_foreseen_is_read_once(tmp_path):
    reader, file = PromptReader(chat_template=AGENT), saved_tokenizer(tmp_path)
    reader.foresee(str(file))
    await eventually_async(reader._foreseen[str(file)].done)
    (tmp_path / "tokenizer.json").unlink()
    assert await reader.load(["m"], str(file)) is None
    assert "there is no" in await reader.load(["other"], str(file), 100)
    reader.close()


def test_a_hub_name_is_found_where_the_library_finds_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: tmp_path / "download")
    home = tmp_path / "models--a--b"
    for folder in ("refs", "snapshots/123abc", "../download"):
        (home / folder).mkdir(parents=True)
    (tmp_path / "download/tokenizer.json").touch()
    for file in ("refs/main", "snapshots/123abc/tokenizer.json", "snapshots/123abc/tokenizer_config.json"):
        assert locate("a/b") == tmp_path / "download/tokenizer.json"
        (home / file).write_text("123abc")
    assert str(locate("a/b")) == try_to_load_from_cache("a/b", "tokenizer.json", cache_dir=tmp_path)


async def test_the_helper_reads_as_the_loop_does_and_is_replaced_if_it_dies(monkeypatch):
    reader, random = await reader_with(spec_with(AGENT)), Random(1)
    cases = [
        (CHAT, b"{", {}, None),
        (CHAT, {**saying("a"), "vllm_xargs": {"kv_cache_report_mode": 1}}, {}, None),
    ]
    cases += [(CHAT, gzip.compress(json.dumps(saying("a")).encode()), {b"content-encoding": b"gzip"}, None)]
    cases += [
        ("/v1/embeddings", {"input": "a"}, {}, None),
        (CHAT, {"messages": [{"role": "user"}, 3]}, {}, None),
    ]
    for path in (CHAT, MESSAGES, RESPONSES):
        body = list(turns(path, lambda: babble(random, 50)))[-1]
        cases.append((path, {"model": "m", **body}, {b"x-session-id": b"s"}, Salting(b"k", "g")))
    on_loop = [await read(reader, *case) for case in cases]
    assert reader._helper._process is None

    monkeypatch.setattr(readers, "MOST_BYTES_ON_LOOP", 0)
    assert [await read(reader, *case) for case in cases] == on_loop
    assert reader._helper._process is not None
    with pytest.raises(UnsafeBodyError, match="not a JSON object"):
        await read(reader, CHAT, b"[]", salting=Salting(b"k", "g"))
    helper_of(reader).kill()
    assert await read(reader, *cases[-1]) == on_loop[-1]
    helper = helper_of(reader)
    reader.close()
    eventually(lambda: is_gone(helper))


@pytest.mark.parametrize(
    ("greed", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "deadline"),
        ("{{ 'a'.center(9999999999) }}", "render_error"),
    ],
)
async def test_a_greedy_template_costs_one_request_its_tokens(greed, cause):
    template = f"{{% if messages[0].content == 'go' %}}{greed}{{% endif %}}{{{{ messages[0].content }}}}"
    reader = await reader_with(spec_with(template), deadline=1 if cause == "deadline" else 120)
    call = await read(reader, CHAT, saying("go"))
    assert (call.fallback, call.tokens) == (cause, b"\n<user>\ngo")
    if cause == "deadline":
        eventually(lambda: reader._helper._process is None)
        reader._deadline = 120
    assert ids(await read(reader, CHAT, saying("stay")))
    reader.close()


async def test_a_late_body_still_gets_its_edits_and_text():
    reader = await reader_with(spec_with(AGENT), deadline=0)
    for _ in range(2):
        call = await read(reader, CHAT, saying("word " * 500_000), salting=Salting(b"k", "g"))
        assert (call.fallback, call.tokens[:12]) == ("deadline", b"\n<user>\nword")
        assert json.loads(b"".join(call.body)) == {**saying("word " * 500_000), "cache_salt": call.salt}
    reader.close()


async def test_starting_the_helper_does_not_count_against_the_deadline(monkeypatch):
    clock = [0.0]
    for module in (pace, parent):
        monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    start = parent._Process.__init__

    def start_slowly(process):
        clock[0] += 500
        start(process)

    monkeypatch.setattr(parent._Process, "__init__", start_slowly)
    monkeypatch.setattr(readers, "MOST_BYTES_ON_LOOP", 0)
    reader = await reader_with(spec_with(AGENT), deadline=120)
    calls = await asyncio.gather(*(read(reader, CHAT, saying(text)) for text in ("first", "queued")))
    assert [call.fallback for call in calls] == [None, None]
    reader.close()


def test_the_helper_ends_with_the_router():
    script = """
import asyncio, os
from tests.support.prompts import *
reader = PromptReader()
asyncio.run(read(reader, CHAT, b" " * 3_000_000))
print(reader._helper._process._popen.pid, flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as router:
        helper = psutil.Process(int(router.stdout.readline()))
        router.kill()
    eventually(lambda: is_gone(helper))
