"""Planted changes on real vLLM, with its own renderer, cache and events but no weights."""

import pytest

from tests.support import misses as planted
from tests.support.misses import Writer, misses, play, routed
from tests.support.vllm import MODEL, TOOL_FLAGS, run_vllm
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.vllm

WORDS = "the a cache holds each block of text until new work needs its room and so on for most days".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=["own", "qwen3.6"])
def served(request, tmp_path_factory):
    if request.param == "own":
        template = tmp_path_factory.mktemp("template") / "forgetful.jinja"
        template.write_text(planted.FORGETFUL)
    else:
        template = request.getfixturevalue("shared_data") / "templates" / "qwen3.6.jinja"
    with run_vllm("--chat-template", template, *TOOL_FLAGS, env={"KVROUTE_CPU_NO_MODEL": "0,0"}) as (
        replica,
    ):
        yield replica, template


async def report(served, bodies):
    replica, template = served
    flags = ("--tokenizer", MODEL, "--chat-template", template, *replica.event_flags)
    async with routed([replica.url], *flags) as router:
        await eventually_async(lambda: router.router.reader.exact(MODEL))
        usages = await play(router, bodies, model=MODEL)
        found = await misses(router)
        assert not any(router.router.reader.fallbacks.values())
    assert found["prompt_tokens"] == sum(usage["prompt_tokens"] for usage in usages)
    assert found["cached"]["gpu"] == sum(u["prompt_tokens_details"]["cached_tokens"] or 0 for u in usages)
    return found


@pytest.mark.parametrize(
    ("workload", "kind", "where"),
    [
        (planted.timestamps, "timestamp", "messages[0]"),
        (planted.reordered_tools, "reordered_tools", "tools[0]"),
        (planted.agent, "dropped_reasoning", "template"),
    ],
)
async def test_a_planted_change_is_named_first(served, workload, kind, where):
    found = await report(served, workload(Writer(kind, words=WORDS)))
    assert found["alarms"] == ["prompt_changed"]
    assert [found["causes"][0][key] for key in ("cause", "kind", "where")] == ["prompt_changed", kind, where]


async def test_the_same_agent_with_its_reasoning_kept_raises_no_alarm(served):
    writer = Writer("kept", words=WORDS)
    bodies = [
        *planted.agent(writer, chat_template_kwargs={"preserve_thinking": True}),
        *planted.chats(writer),
    ]
    found = await report(served, bodies)
    assert found["alarms"] == []
    assert {each["cause"] for each in found["causes"]} <= {"block_rounding"}
