import bz2
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile
from compression import zstd
from itertools import islice

import pytest

from loadgen.workloads.options import WorkloadOptions, open_traffic
from replica.command.errors import UsageError
from tests.support.traffic import facts, ideal_hit_rate, ideal_hits, jsonl, mooncake_row, played

ROWS = [
    mooncake_row(5000, 1000, [1, 2]),
    mooncake_row(6500, 1100, [1, 7, 8]),
    mooncake_row(8000, 1536, [1, 7, 9]),
]
CLEAN = jsonl(ROWS)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def locked(archive):
    flags = archive.index(b"PK\x01\x02") + 8
    return archive[:flags] + b"\x01" + archive[flags + 1 :]


@pytest.fixture
def save(tmp_path):
    def write(content, name="trace"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_mooncake_plays_at_its_own_pace_or_at_a_rate(save):
    requests = played(trace=save(CLEAN))
    assert [(r.time, r.prompt_tokens) for r in requests] == [(0, 1000), (1.5, 1100), (3, 1536)]
    assert ideal_hits(requests) == [0, 512, 1024]
    assert [r.time for r in played(trace=save(CLEAN), rate=2)] == [0, 0.75, 1.5]


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"skip": 1, "requests": 1}, [1100]),
        ({"duration": 2}, [1000, 1100]),
        ({"max_context": 1110}, [1000]),
        ({"users": 2}, [1000, 1100, 1536]),
    ],
)
def test_a_part_of_a_trace(save, options, lengths):
    assert [r.prompt_tokens for r in played(trace=save(jsonl(ROWS[::-1])), **options)] == lengths


def as_strings(row):
    return {key: [str(n) for n in v] if isinstance(v, list) else str(v) for key, v in row.items()}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        "".join("\ufeff" + jsonl([row]) for row in ROWS),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", "\n\t\n"),
        CLEAN.rstrip(),
        jsonl(map(as_strings, ROWS)),
        CLEAN.replace("1000", "1000.0"),
        jsonl(ROWS[::-1]),
        json.dumps(ROWS, indent=2),
        gzip.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
        bz2.compress(CLEAN.encode()),
        zstd.compress(CLEAN[:50].encode()) + zstd.compress(CLEAN[50:].encode()),
        zipped({"day/": "", "day/a.jsonl": CLEAN, "__MACOSX/day/._a.jsonl": "x", "day/.DS_Store": "x"}),
        zipped({"a.jsonl.gz": gzip.compress(CLEAN.encode())}),
        zstd.compress(tarred("a.jsonl", CLEAN.encode())),
    ],
    ids=range(17),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(save, content):
    assert facts(played(trace=save(content))) == facts(played(trace=save(CLEAN, "clean")))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (mooncake_row("soon", 10, [1]), "timestamp: expected float"),
        (mooncake_row("nan", 10, [1]), "timestamp"),
        (mooncake_row(0, float("nan"), [1]), "not one whole JSON object, at or after the field input_length"),
        (mooncake_row(0, -5, [1]), "input_length"),
        (mooncake_row(0, 10**12, [1]), "input_length"),
        (mooncake_row(0, 10, ["x"]), r"hash_ids\[0\]"),
        (mooncake_row(0, 10, [1, 2, 3]), "hash_ids: found 3.*--trace-block-size"),
        (mooncake_row(0, 10, [1], version=2), "version: 2 is newer"),
        ({"timestamp": 0, "input_length": 4, "hash_ids": [1]}, ".*missing required field output_length"),
        ([1, 2], "expected object"),
    ],
)
def test_a_bad_row_names_the_file_the_line_and_the_field(save, row, message):
    with pytest.raises(UsageError, match=f"bad.jsonl, line 5: {message}"):
        open_traffic(WorkloadOptions(trace=save(CLEAN + "\n" + jsonl([row]), "bad.jsonl")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        ("[]", "holds no requests"),
        (CLEAN[:-9], "line 3: not one whole JSON object"),
        (json.dumps(ROWS, indent=0)[:-9], r"line \d\d: not valid JSON"),
        ("time,length\n1,2\n", "line 1: not one whole JSON object"),
        ('{"a": 1}', "not a known trace format"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot read"),
        (zstd.compress(CLEAN.encode())[:-12], "cannot read"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 20, "cannot read"),
        (zipped({"a": CLEAN})[:-12], "cannot read"),
        (zipped({"a": CLEAN, "b": CLEAN}), "holds 2 files, such as a; give --trace one"),
        (zipped({"a": CLEAN[:-9]}), "trace:a, line 3"),
        (locked(zipped({"a": CLEAN})), "trace:a; unpack it first"),
        (jsonl([mooncake_row(0, 9, {})]), "has no 1_sys_prompt.jsonl, which a RAGPulse trace needs"),
    ],
    ids=range(15),
)
def test_a_bad_file_names_the_cause(save, content, message):
    with pytest.raises(UsageError, match=message):
        open_traffic(WorkloadOptions(trace=save(content)))


def test_rows_that_the_router_records(save):
    extra = {"version": 1, "block_size": 16, "tenant": "acme", "session_id": "s", "stream": False}
    ids = [2**64 - 1, 2**63 + 5]
    requests = played(trace=save(jsonl(mooncake_row(t, 40, ids, **extra) for t in (0, 1))))
    assert ideal_hits(requests) == [0, 32]
    assert [(r.prompt_tokens, r.tenant, r.session, r.streamed) for r in requests] == [
        (40, "acme", "s", False)
    ] * 2


def test_memory_does_not_grow_with_a_file_that_runs_backwards(save):
    def peak(rows):
        path = save(jsonl(mooncake_row(-n, 600, [n, 0]) for n in range(rows)))
        tracemalloc.start()
        assert sum(1 for _ in open_traffic(WorkloadOptions(trace=path)).at().requests()) == rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # for its imports
    assert peak(3000) < peak(1500) + 50_000  # both are larger than a file's buffer


def test_a_kept_trace_plays_like_a_streamed_one(save):
    options = WorkloadOptions(trace=save(jsonl(ROWS[::-1])))
    kept, streamed = open_traffic(options, keep=True), open_traffic(options)
    options.trace.unlink()
    for rate in (1, 7):
        assert facts(kept.at(rate).requests()) == facts(streamed.at(rate).requests())


def turn(t, length, **rest):
    return {"t": t, "type": "s", "in": length, "out": 5, "hash_ids": list(range(1, length // 64 + 1))} | rest


SUBAGENT = {"t": 150, "type": "subagent", "requests": [turn(0, 200, hash_ids=[50, 51, 52])]}
SESSIONS = jsonl(
    {"block_size": 64, "hash_id_scope": "local", "requests": requests}
    for requests in (
        [turn(0, 300, api_time=4), turn(10, 400), SUBAGENT, turn(200, 500, think_time=180)],
        [turn(0, 330)],
    )
)


def test_claude_code_sessions_share_only_the_common_prefix_and_pause_as_recorded(save):
    requests = played(trace=save(SESSIONS), users=1, common_prefix=128)
    assert [r.prompt_tokens for r in requests] == [300, 400, 200, 500, 330]
    assert ideal_hits(requests) == [0, 256, 128, 384, 128]
    assert [r.time for r in requests[1:]] == [6, 0, 60, 0]
    assert len(played(trace=save(SESSIONS), seed=3)) == 5


def test_a_recording_played_again_is_new_content(save):
    options = WorkloadOptions(trace=save(SESSIONS), users=1, common_prefix=128, duration=1000, skip=1)
    assert ideal_hits(islice(open_traffic(options).at().users()[0], 3)) == [0, 128, 128]


def test_sessions_are_read_no_further_than_needed_unless_ahead(save):
    path = save(SESSIONS + jsonl([{"requests": [{"t": 0, "in": 64, "out": 1, "hash_ids": ["x"]}]}]))
    assert len(played(trace=path, users=1, requests=3)) == 3
    with pytest.raises(UsageError, match=r"line 3: requests\[0\].hash_ids"):
        open_traffic(WorkloadOptions(trace=path), read_ahead=True)


def test_ragpulse_as_a_folder_a_file_or_an_archive(save, tmp_path):
    (tmp_path / "rag").mkdir()
    kinds = "sys_prompt", "passages", "history", "user_input", "web_search"
    for number, kind in enumerate(kinds, 1):
        chunk = {f"{kind.removesuffix('s')}_id": number, "token_length": 100 * number}
        save(jsonl([chunk]) + "\n", f"rag/{number}_{kind}.jsonl")
    late = mooncake_row("9", 708, {"user_input": [4], "passages_ids": [2], "sys_prompt": [1]})
    early = mooncake_row("7", 610, {"sys_prompt": [1], "passages_ids": [2], "history": [3]})
    trace = save(jsonl([late, early]), "rag/0_trace.jsonl")
    with tarfile.open(tmp_path / "packed", "w:xz", preset=0) as archive:
        archive.add(trace.parent, "rag")
    as_zip = save(zipped({file.name: file.read_bytes() for file in trace.parent.iterdir()}))
    for path in (trace, trace.parent, tmp_path / "packed", as_zip):
        requests = played(trace=path)
        assert [(r.time, r.prompt_tokens) for r in requests] == [(0, 610), (2, 708)]
        assert ideal_hits(requests) == [0, 300]


def test_a_long_sharegpt_list_gives_a_request_for_each_reply(save):
    turns = [
        ("human", "q" * 90_000),
        ("gpt", "a" * 40),
        ("human", "more"),
        ("gpt", "b" * 80),
        ("human", "bye"),
    ]
    chat = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    first, second = played(trace=save(json.dumps([{"conversations": []}, chat])))
    assert (first.output_tokens, second.output_tokens) == (10, 20)
    assert [m["role"] for m in second.body["messages"]] == ["user", "assistant", "user"]
    assert ideal_hits([first, second]) == [0, first.prompt_tokens]


def test_openai_bodies_are_kept_as_they_are(save):
    system = {"role": "system", "content": "s" * 633}
    bodies = [
        {
            "model": "m",
            "messages": [system, {"role": "user", "content": "one"}],
            "max_tokens": 9,
            "seed": 2**70,
        },
        {"model": "m", "messages": [system, {"role": "user", "content": [{"type": "text", "text": "two"}]}]},
        {"model": "m", "prompt": list(range(50))},
    ]
    requests = played(
        trace=save(jsonl([bodies[0], {"custom_id": "b", "body": bodies[1]}, bodies[2]])), users=1
    )
    assert [r.body for r in requests] == bodies
    assert ideal_hits(requests) == [0, 160, 0]
    assert (requests[0].output_tokens, requests[2].prompt_tokens) == (9, 50)


def test_swe_agent_steps_are_sorted_by_their_microseconds(save):
    steps = [
        {"timestamp": 3_500_000, "input": "a" * 900, "output": "x"},
        {"timestamp": 10**6, "input": "a" * 635, "output": "x"},
    ]
    requests = played(trace=save(jsonl(steps)))
    assert [r.time for r in requests] == [0, 2.5]
    assert ideal_hits(requests) == [0, 160]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "options", "count", "ideal"),
    [
        ("mooncake-conversation.jsonl.xz", {}, 12_031, 0.374),
        ("mooncake-synthetic.jsonl.xz", {}, 3_993, 0.651),
        ("ragpulse.tar.xz", {}, 7_106, 0.315),
        ("swe-agent.jsonl.xz", {}, 402, 0.935),
        ("claude-code.jsonl.xz", {"common_prefix": 0, "users": 1}, 49_334, 0.963),
    ],
)
def test_public_traces_have_their_known_hit_rates(shared_data, name, options, count, ideal):
    requests = played(trace=shared_data / "traces" / name, **options)
    assert (len(requests), ideal_hit_rate(requests)) == (count, pytest.approx(ideal, abs=0.002))


def test_a_missing_tokenizer_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(UsageError, match=r"there is no .*absent"):
        WorkloadOptions(tokenizer=str(tmp_path / "absent")).encode()


def test_a_recording_of_several_models_is_played_one_model_at_a_time(save):
    trace = save(jsonl([row | {"model": model} for row, model in zip(ROWS, "aba", strict=True)]))
    with pytest.raises(UsageError, match="line 2: model: 'b' follows 'a'; choose one with --trace-model"):
        played(trace=trace)
    assert [r.prompt_tokens for r in played(trace=trace, trace_model="a")] == [1000, 1536]
    assert open_traffic(WorkloadOptions(trace=trace, trace_model="b")).model == "b"
    with pytest.raises(UsageError, match="no requests left after --trace-model"):
        played(trace=trace, trace_model="c")
