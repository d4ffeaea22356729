import asyncio
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from router.insight import recorder
from router.insight.options import InsightOptions
from tests.support.misses import Writer, admin, chats, emulated, play, tokenizer_folder
from tests.support.scripted import chat, rig
from tests.support.traffic import ideal_hits, played
from tests.support.waiting import eventually_async


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.integration
async def test_a_recording_replays_with_the_same_lengths_and_sharing(tmp_path):
    trace, tokenizer = tmp_path / "trace.jsonl", tokenizer_folder(tmp_path)
    async with emulated("--record-trace", trace, tokenizer=tokenizer, replicas=1) as router:
        usages = await play(router, chats(Writer(size=0.3)), max_tokens=7, ignore_eos=True)
    requests = played(trace=trace)
    hits = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert [r.prompt_tokens for r in requests] == [usage["prompt_tokens"] for usage in usages]
    assert {r.output_tokens for r in requests} == {7}
    assert ideal_hits(requests) == hits

    async with emulated(replicas=1) as router:
        for command in (["simulate"], ["run", "--url", router.url]):
            argv = [Path(sys.executable).with_name("kvroute-loadgen"), *command, "--trace", trace]
            process = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.DEVNULL)
            assert await process.wait() == 0
        assert (await admin(router, "/misses"))["requests"] >= len(requests)


async def test_it_starts_and_stops_live_holds_no_text_and_overwrites_nothing(tmp_path):
    (tmp_path / "day.jsonl").write_text("precious")
    async with rig(1, "--record-folder", tmp_path) as router:
        await router.post(chat("before"))
        paths = []
        for _ in range(2):
            paths.append((await admin(router, "/recording", "POST", json={"name": "day.jsonl"}))["path"])
            assert (await router.admin("/recording", "POST")).status == 409
            await router.post(chat("a secret " * 40), headers={"x-session-id": "alice"})
            status = await admin(router, "/recording", "DELETE")
            assert (status["recording"], status["requests"], status["ended"]) == (False, 1, "stopped")
    assert [Path(path).name for path in paths] == ["day-2.jsonl", "day-3.jsonl"]
    assert (tmp_path / "day.jsonl").read_text() == "precious"
    (one,), (other,) = map(rows, paths)
    assert "secret" not in str(one)
    assert "alice" not in str(one)
    assert (one["version"], one["model"]) == (1, "m")
    assert len(one["hash_ids"]) == one["input_length"] // one["block_size"] > 0
    assert set(one["hash_ids"]).isdisjoint(other["hash_ids"])  # each recording has its own secret


@pytest.mark.parametrize("body", [{"name": "../up"}, {"name": ""}, {"path": "x"}, {"duration_secs": 0}, []])
async def test_a_bad_start_is_refused(tmp_path, body):
    async with rig(1, "--record-folder", tmp_path) as router:
        assert (await router.admin("/recording", "POST", json=body)).status == 400
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", ["disk", "size", "time"])
async def test_a_limit_ends_the_recording_with_whole_rows_and_fails_no_request(tmp_path, monkeypatch, limit):
    write = os.write

    def filling(descriptor, data):
        if os.fstat(descriptor).st_size == 1000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[: 1000 - os.fstat(descriptor).st_size])

    if limit == "disk":
        monkeypatch.setattr("router.insight.trace.os.write", filling)
    async with rig(
        1, "--record-folder", tmp_path, *["--record-max-size", 1000] * (limit == "size")
    ) as router:
        await router.admin("/recording", "POST", json={"duration_secs": 0.001 if limit == "time" else None})
        for _ in range(10):
            assert (await router.post(chat("word " * 100))).status == 200
        await eventually_async(lambda: not router.router.insight.recorder.busy)
        status = await admin(router, "/recording")
        assert (await router.post()).status == 200
    assert {"disk": "No space", "size": "size limit", "time": "time"}[limit] in status["ended"]
    assert len(rows(status["path"])) == status["requests"]
    assert limit == "time" or 0 < status["requests"] < 10


async def test_a_writer_that_falls_behind_drops_and_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_QUEUED_BYTES", 2000)
    monkeypatch.setattr(recorder, "FLUSH_SECS", 600)
    async with rig(1, "--record-folder", tmp_path) as router:
        await router.admin("/recording", "POST")
        await play(router, [chat()] * 5)
        status = await admin(router, "/recording", "DELETE")
    assert (status["requests"], status["dropped"]) == (2, 3)


def test_a_path_that_cannot_be_a_new_file_is_refused_at_the_start(tmp_path):
    for path, problem in ((tmp_path, "is a folder"), (tmp_path / "no" / "trace.jsonl", "there is no folder")):
        with pytest.raises(UsageError, match=problem):
            parse(InsightOptions, ["--record-trace", str(path)], "kvroute")
