import asyncio
import json
import signal
import socket
import sys
import time

import pytest

from loadgen.client.live import LiveTest
from loadgen.client.options import ClientOptions
from loadgen.client.reply import Reply
from loadgen.report.summary import Targets
from loadgen.report.table import progress_bars
from loadgen.workloads.base import Traffic
from loadgen.workloads.loops import Replay, Workers
from replica.command.errors import UsageError
from tests.support.openai_server import PROBES, PlainServer, event
from tests.support.traffic import jsonl, mooncake_row, request

TOKEN = event({"choices": [{"delta": {"content": "x"}}]})


async def play(url, requests, users=0, recorded_on=None, **options):
    def recorded():
        return iter(requests)

    workload = Workers(recorded, users, 60) if users else Replay(recorded, 0, 1, 60)
    traffic = Traffic("test", bool(users), 1, lambda _: workload, model=recorded_on)
    return await LiveTest(traffic, ClientOptions(**options), Targets(), 0, progress_bars()).run(
        "it", url, 1, None
    )


@pytest.mark.parametrize("form", ["chat", "text", "ids"])
async def test_the_server_counts_the_stated_tokens(form):
    async with PlainServer().running() as server:
        run = await play(
            server.url, [request((1, 100), output=6), request((1, 100), (2, 50))], 1, prompts=form
        )
    counts = [(r.prompt_tokens, r.output_tokens, r.ideal_cached_tokens, r.error) for r in run.results]
    assert counts == [(100, 6, 0, None), (150, 4, 100, None)]
    assert (run.kind, run.summary.hit_rate) == ("real", None)


@pytest.mark.parametrize(("recorded_on", "listed"), [("plain", ("other", "plain")), ("gone", ("plain",))])
async def test_a_recording_goes_to_its_own_model_if_the_server_has_it(recorded_on, listed):
    async with PlainServer(models=listed).running() as server:
        run = await play(server.url, [request((1, 20))], recorded_on=recorded_on)
    assert (run.summary.completed, server.bodies[-1]["model"]) == (1, "plain")


async def test_the_role_chunk_is_not_the_first_token():
    async with PlainServer(first_token_secs=0.05).running() as server:
        run = await play(server.url, [request((1, 20))])
    assert run.summary.ttft_s.p50 >= 0.05


async def test_a_late_client_counts_from_the_schedule_and_owns_up():
    def requests():
        time.sleep(0.2)
        yield request((1, 20))

    async with PlainServer().running() as server:
        run = await play(server.url, requests())
    assert run.summary.ttft_s.p50 >= 0.2
    assert any("client was the bottleneck" in note for note in run.notes)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (429, "refused"),
        (503, "http_503"),
        ("hang", "timeout"),
        ("drop", "cut_short"),
        (TOKEN, "cut_short"),
        (TOKEN + event({"error": {"code": 500}}) + b"data: [DONE]\n\n", "stream_error"),
        (event({"choices": [{"finish_reason": "abort"}]}) + b"data: [DONE]\n\n", "aborted"),
        (b"data: <html>\n\n", "bad_reply"),
    ],
)
async def test_a_failure_is_never_good(step, error):
    async with PlainServer(script=[step]).running() as server:
        run = await play(server.url, [request((1, 20))], timeout=0.05 if step == "hang" else 60)
    assert (run.summary.error_kinds, run.summary.good) == ({error: 1}, 0)


async def test_a_refused_user_tries_twice_more_and_moves_on():
    async with PlainServer(script=[429] * 4).running() as server:
        run = await play(server.url, [request((1, 20)), request((2, 30))], users=1)
    tries = [(r.prompt_tokens, r.error) for r in run.results]
    assert tries == [(20, "refused")] * 3 + [(30, "refused"), (30, None)]


async def test_a_prompt_over_the_context_is_counted_and_not_sent():
    async with PlainServer(context=100).running() as server:
        run = await play(server.url, [request((1, 96)), request((1, 97))])
    assert (len(server.bodies) - PROBES, run.summary.error_kinds) == (1, {"over_context": 1})
    assert any("--max-context 100" in note for note in run.notes)


async def test_the_server_judges_the_length_of_recorded_text():
    requests = [request((1, 200), body={"prompt": "word " * words}) for words in (50, 150)]
    async with PlainServer(context=100).running() as server:
        run = await play(server.url, requests, users=1)
    assert [result.error for result in run.results] == [None, "over_context"]


@pytest.mark.parametrize("unknown", [("ignore_eos",), ("ignore_eos", "stream_options")])
async def test_a_strict_server_gets_only_what_it_knows(unknown):
    async with PlainServer(unknown_fields=unknown).running() as server:
        run = await play(server.url, [request((1, 20), output=3)])
    assert (run.summary.completed, run.summary.tokens.decode) == (1, 3)


async def test_an_unstreamed_reply_has_no_first_token():
    async with PlainServer().running() as server:
        run = await play(server.url, [request((1, 20), streamed=False)])
    assert (run.summary.completed, run.summary.ttft_s.p50, run.summary.tokens.decode) == (1, None, 4)


async def test_a_session_has_one_id_in_a_run_and_another_in_the_next():
    requests = [request((1, 20), session=name) for name in ("a\né", "b", "a\né", None)]
    async with PlainServer().running() as server:
        for _ in range(2):
            await play(server.url, requests, users=1)
    first, other, again, none, *later = (each.get("X-Session-Id") for each in server.headers[PROBES:])
    assert (first == again != other, none, first in later) == (True, None, False)


async def test_each_tenant_sends_its_own_key():
    requests = [request((1, 20), tenant=name) for name in ("x", "batch", "y", "z", "x", "")]
    async with PlainServer(api_key="b==").running() as server:
        await play(server.url, requests, users=1, api_key=None, tenant_keys=["batch=b==", "*=k1", "*=k2"])
    keys = [each["Authorization"].removeprefix("Bearer ") for each in server.headers[PROBES:]]
    assert keys == ["k1", "b==", "k2", "k1", "k1", "b=="]


async def test_what_stops_a_run_is_named_before_it_starts():
    async with PlainServer(api_key="secret").running() as server:
        with pytest.raises(UsageError, match="give --api-key"):
            await play(server.url, [], api_key=None)
        with pytest.raises(UsageError, match="did you mean plain"):
            await play(server.url, [], api_key="secret", model="plan")
        with pytest.raises(UsageError, match=f"one endpoint; did you mean {server.url}[?]"):
            await play(f"{server.url}/v1/chat/completions", [])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="cannot reach"):
            await play(f"http://127.0.0.1:{deaf.getsockname()[1]}", [])


def test_a_stream_reads_the_same_however_it_is_split():
    usage = event(
        {"choices": [], "usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 4}}}
    )
    stream = (b": keep-alive\n\n" + TOKEN * 3 + usage + b"data:[DONE]\n\n").replace(b"\n", b"\r\n")
    for size in (1, 7, len(stream)):
        reply = Reply()
        for start in range(0, len(stream), size):
            reply.feed(stream[start : start + size])
        assert (reply.outputs, reply.usage.prompt_tokens_details.cached_tokens, reply.error) == (3, 4, None)


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupted_run_keeps_its_results(tmp_path, number):
    (tmp_path / "trace").write_text(jsonl(mooncake_row(n, 20, [n]) for n in range(5)))
    async with PlainServer(script=[None, None, None, "hang"], api_key="hunter2").running() as server:
        flags = f"--url {server.url}/v1 --users 1 --json --api-key hunter2".split()
        paths = "--trace", tmp_path / "trace", "--out", tmp_path / "out"
        command = sys.executable, "-m", "loadgen", "run", *flags, *paths
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        while len(server.bodies) < PROBES + 4 and process.returncode is None:
            await asyncio.sleep(0.02)
        process.send_signal(number)
        figures = json.loads((await process.communicate())[0])
    assert (process.returncode, figures["completed"], figures["interrupted"]) == (130, 3, True)
    assert len((tmp_path / "out/requests.jsonl").read_text().splitlines()) == 3
    assert not any("hunter2" in path.read_text() for path in (tmp_path / "out").iterdir())


@pytest.mark.vllm
@pytest.mark.parametrize("form", ["chat", "text", "ids"])
async def test_vllm_counts_the_stated_tokens_and_hits_the_stated_prefix(vllm_pair, form):
    requests = [request((1, 104), (2, 20), output=3), request((1, 104), (3, 30), output=2)]
    run = await play(vllm_pair[0].url, requests, users=1, prompts=form)
    assert [(r.prompt_tokens, r.output_tokens, r.error) for r in run.results] == [
        (124, 3, None),
        (134, 2, None),
    ]
    assert (run.kind, run.results[1].cached_tokens) == ("real", 96)
