"""A stream carried on at another replica reads like one that was never cut."""

import json

import pytest

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from router.apis.routes import CHAT, COMPLETIONS
from router.prompts.call import Call
from router.proxy.resume import Transcript
from tests.support.scripted import DONE, rig
from tests.support.waiting import eventually_async

PROMPTS = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Count for me."}]},
    "/v1/completions": {"prompt": "Count for me."},
}


def chunks_of(data):
    assert data.endswith(DONE)
    return [json.loads(event.removeprefix(b"data: ")) for event in data.split(b"\n\n")[:-2]]


def gist(data):
    chunks = chunks_of(data)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    usage = chunks[-1]["usage"]
    return {
        "text": "".join(c["delta"].get("content", "") if "delta" in c else c["text"] for c in choices),
        "ids": [token for choice in choices for token in choice.get("token_ids") or ()],
        "finishes": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]),
        "names": len({(chunk["id"], chunk["object"], chunk["created"]) for chunk in chunks}),
    }


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("fault", ["abort_after", "error_after"])
async def test_nothing_is_lost_or_repeated(path, with_ids, fault):
    body = PROMPTS[path] | {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 20}
    body["return_token_ids"] = with_ids
    options = EmulatorOptions(replicas=3, profile="dense-8b", instant=True, events=False)
    async with Emulator(options) as fleet, rig(0, "--resume-streams", "--worker-urls", *fleet.urls) as r:
        unbroken = gist((await r.call("POST", fleet.urls[0] + path, json=body)).data)
        for replica in fleet.replicas:  # so it is cut twice, after 8 and 16 tokens
            setattr(replica.faults, fault, 8)
        assert gist((await r.call("POST", r.url + path, json=body)).data) == unbroken
        assert sum(sum(engine.tally.faults.values()) for engine in r.router.fleet.engines) == 2
        await eventually_async(lambda: r.idle)


def transcript(api=CHAT, **fields):
    body = {"messages": [{"role": "user", "content": "hi"}], "stream": True, **fields}
    return Transcript.of(api, Call([json.dumps(body).encode()], streamed=True))


def event(text="", ids=(), finish=None, **more):
    choice = {
        "delta": {"content": text, **more.pop("delta", {})},
        "token_ids": list(ids),
        "finish_reason": finish,
    }
    return b"data: %b\n\n" % json.dumps({"id": "first", "choices": [choice], **more}).encode()


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["\n"]},
        {"tools": [{}]},
        {"response_format": {"type": "json_object"}},
        {"presence_penalty": 0.5},
        {"logprobs": True},
        {"an_option_that_we_do_not_know": 1},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
    ],
)
def test_options_that_would_not_survive_rule_it_out(fields):
    assert transcript(presence_penalty=0, stop=None)
    assert transcript(**fields) is None


def test_half_a_character_is_made_again():
    kept = transcript(max_completion_tokens=10, min_tokens=3)
    assert kept.pass_on(event(prompt_token_ids=[1, 2])) == b""
    assert kept.pass_on(event("a", [3])).count(b"data:") == 2
    assert kept.pass_on(event("", [4])) == b""
    rest = json.loads(kept.request()[1][0])
    assert (rest["prompt"], rest["max_tokens"], rest["min_tokens"]) == ([1, 2, 3], 9, 2)


def test_a_completion_keeps_its_default_limit():
    kept = transcript(COMPLETIONS)
    kept.pass_on(event("a", [3], prompt_token_ids=[1]))
    assert json.loads(kept.request()[1][0])["max_tokens"] == 15


@pytest.mark.parametrize("second", [event("", [3], delta={"reasoning": "hm"}), event("no ids")])
def test_reasoning_or_text_without_ids_passes_at_once_and_rules_it_out(second):
    kept = transcript()
    kept.pass_on(event(prompt_token_ids=[1, 2]))
    assert kept.pass_on(second).count(b"data:") == 2
    assert not kept.resumable


def test_a_stream_cut_after_its_finish_reason_gets_its_usage():
    kept = transcript(stream_options={"include_usage": True})
    kept.pass_on(event("a", [3, 4], "stop", prompt_token_ids=[1, 2]))
    assert kept.finished
    assert chunks_of(kept.ending())[0]["usage"] == {
        "completion_tokens": 2,
        "prompt_tokens": 2,
        "total_tokens": 4,
    }
