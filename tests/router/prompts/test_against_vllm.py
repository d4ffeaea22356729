"""Our ids against those of vLLM's own renderer."""

import os
import sys
from pathlib import Path
from random import Random
from unittest.mock import patch

import httpx
import pytest

from replica.launch.engine import cpu_environment
from router.prompts.files import TemplateOptions, describe, locate
from router.prompts.reader import PromptReader
from router.prompts.tokens.encoders import load_fast
from router.prompts.tokens.incremental import Incremental
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.prompts import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    OWN_TEMPLATES,
    RESPONSES,
    SCHEMA,
    babble,
    ids,
    read,
    reader_with,
    spec_with,
    turns,
)
from tests.support.vllm import MODEL, START_SECS, TOOL_FLAGS

pytestmark = pytest.mark.vllm

CONTEXT = 8192
HI = {"role": "user", "content": "hi"}


def text(value, kind="text", **more):
    return {"type": kind, "text": value, **more}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(arguments, **more):
    call = {"function": {"name": "f", "arguments": arguments}, "type": "function", "id": "call00000", **more}
    return said("assistant", "", tool_calls=[call])


MARKED = {"cache_control": {"type": "ephemeral"}}
ODD_TOOLS = [
    {"function": {"extra": 1, "name": "f"}, "type": "function"},
    {
        "type": "function",
        "defer_loading": True,
        "function": {"strict": True, "name": "g", "parameters": SCHEMA},
    },
]
BILLING = "x-anthropic-billing-header: 1"
CASES = {
    CHAT: [
        {"messages": [HI]},
        {"messages": [HI, said("assistant", " a "), HI], "add_generation_prompt": False, "tools": []},
        {"messages": [said("user", [text("a", **MARKED), text(""), text("b")], name="al", junk=1)]},
        {"messages": [said("user", ""), said("assistant", None, refusal="No."), HI]},
        {"messages": [HI], "tools": ODD_TOOLS, "tool_choice": "none"},
        {"messages": [HI, called("{oops"), said("tool", [text("x"), text("y")], tool_call_id="call00000")]},
        {"messages": [HI, called("[1]", index=0), said("tool", "", tool_call_id="call00000")]},
        {
            "messages": [HI, said("assistant", "<think>r</think>a", tool_calls=[]), HI],
            "reasoning_effort": "none",
        },
        {"messages": [HI, said("assistant", "a", reasoning="r"), HI], "reasoning_effort": "high"},
        {"messages": [HI], "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [HI], "chat_template_kwargs": {"flavour": "auto", "enable_thinking": None}},
        {
            "messages": [HI],
            "chat_template_kwargs": {"flavour": [1.5]},
            "documents": [{"title": "t", "text": "d"}],
        },
        {"messages": [said("developer", "d"), HI]},
        {"messages": [said("system", "s"), HI, said("developer", [text("d"), text("e")])]},
        {"messages": [said("system", f"{BILLING}\nreal"), HI], "add_special_tokens": True},
        {"messages": [said("system", [text(BILLING), text("real")]), HI]},
        {
            "messages": [HI, said("assistant", "So ")],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
        {"messages": [HI], "truncate_prompt_tokens": 5},
        {"messages": [HI], "truncate_prompt_tokens": 5, "truncation_side": "right"},
    ],
    MESSAGES: [
        {"messages": [HI], "tools": []},
        {"messages": [HI], "system": [text(BILLING), text("a", **MARKED), text("b")]},
        {"messages": [said("user", [text("a", **MARKED), text(""), text("b")]), said("assistant", []), HI]},
        {"messages": [HI, said("system", [text("note")]), HI, said("system", BILLING)], "system": "s"},
        {"messages": [HI], "thinking": {"type": "disabled"}},
        {"messages": [HI], "output_config": {"effort": "high"}},
        {"messages": [HI], "tools": [{"name": "f", "input_schema": {"properties": {}}, **MARKED}]},
        {"messages": [said("user", [text("a"), {"type": "tool_result", "tool_use_id": "call00000"}])]},
        {
            "tools": [{"name": name, "input_schema": SCHEMA, "defer_loading": True} for name in "fgh"],
            "messages": [
                HI,
                said("system", [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "g"}}]),
                said("system", [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}]),
            ],
        },
    ],
    RESPONSES: [
        {"input": "hi"},
        {"input": "hi", "instructions": "s", "reasoning": {"effort": "none"}},
        {"input": [said("developer", "d"), said("user", [text("a", "input_text"), text("b", "input_text")])]},
        {"input": [HI, said("assistant", [text("a", "output_text")]), said("assistant", "b"), HI]},
        {"input": [HI, said("assistant", [text("So", "output_text")], type="message", status="incomplete")]},
        {"input": "hi", "chat_template_kwargs": {"flavour": "auto"}},
        {
            "tools": [
                {
                    "type": "custom",
                    "name": "c",
                    "format": {"type": "grammar", "syntax": "lark", "definition": "x"},
                },
                {
                    "type": "namespace",
                    "name": "n",
                    "description": "",
                    "tools": [{"type": "function", "name": "f"}],
                },
                {"type": "web_search"},
            ],
            "input": [
                HI,
                said("assistant", "a"),
                {"type": "custom_tool_call", "call_id": "call00000", "name": "c", "input": "x"},
                {
                    "type": "function_call",
                    "call_id": "call00001",
                    "name": "f",
                    "namespace": "n",
                    "arguments": "",
                },
                {"type": "reasoning", "summary": [text("r", "summary_text")]},
                {"type": "custom_tool_call_output", "call_id": "call00000", "output": "y"},
            ],
        },
    ],
}


@pytest.fixture(scope="module")
def renderer():
    """Set KVROUTE_TEST_RENDERER to the URL of such a server to save starting one."""
    if url := os.environ.get("KVROUTE_TEST_RENDERER"):
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
            yield client
        return
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [Path(sys.executable).with_name("vllm"), "launch", "render", MODEL, *TOOL_FLAGS]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--trust-request-chat-template",
        "--max-model-len",
        CONTEXT,
    ]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with Process(command, cpu_environment(threads=1) | quiet) as process:
        process.wait_for_200(f"{url}/health", START_SECS)
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as client:
            yield client


@pytest.fixture(scope="module")
def own_spec(renderer):
    return describe(locate(MODEL), TemplateOptions())


async def compare(renderer, reader, path, extra, odd=True):
    """Returns how many bodies vLLM rendered. It refuses those that the template does."""
    random = Random(7)
    rendered = 0
    for case in [*(CASES[path] if odd else ()), *turns(path), *turns(path, lambda: babble(random, 40))]:
        body = {"model": MODEL, "max_tokens": 9, **case}
        kwargs = {**body.get("chat_template_kwargs", {}), **extra.get("chat_template_kwargs", {})}
        reply = renderer.post(f"{path}/render", json={**body, **extra, "chat_template_kwargs": kwargs})
        call = await read(reader, path, body)
        if reply.status_code == 200:
            assert ids(call) == reply.json()["token_ids"], case
            with patch.object(Incremental, "at_once", return_value=b""):  # as a longer chat is read
                assert ids(await read(reader, path, body)) == ids(call), case
            rendered += 1
        else:
            assert call.fallback == "render_error", (case, reply.text)
    return rendered


async def compare_template(renderer, own_spec, template, odd=True):
    """`odd` adds the other APIs' odd cases, which test their conversion more than the template."""
    spec = spec_with(template, own_spec.definition, own_spec.defaults)
    reader = await reader_with(spec)
    rendered = await compare(renderer, reader, CHAT, {"chat_template": template})
    # The other APIs take a template only as an argument, and then shape messages for the server's own.
    spec.templates["default"] = template, own_spec.templates["default"][1]
    reader.add([MODEL], await reader.build(spec))
    for path in (MESSAGES, RESPONSES):
        rendered += await compare(
            renderer, reader, path, {"chat_template_kwargs": {"chat_template": template}}, odd
        )
    reader.close()
    assert rendered >= 20


async def test_the_models_own_template_and_completions(renderer):
    reader = PromptReader(deadline=120)
    assert await reader.load([MODEL], MODEL, CONTEXT) is None
    for path in CASES:
        assert await compare(renderer, reader, path, {}) == len(CASES[path]) + 8
    definition = reader._models.get(MODEL).spec.definition
    assert load_fast(definition.text, on_loop=True).agrees(definition.probes)
    long = babble(Random(1), 3000)
    for body in [
        {"prompt": "Two spaces before a digit:  1"},
        {"prompt": "A byte that the vocabulary lacks: =\x04="},
        {"prompt": long[:9000]},
        {"prompt": long},
        {"prompt": long * 2, "truncate_prompt_tokens": -1},
        {"prompt": long, "truncate_prompt_tokens": 7, "truncation_side": "right"},
        {"prompt": list(range(5000)), "truncate_prompt_tokens": 4000},
        {"prompt": ["one prompt", "and a longer one"], "add_special_tokens": False},
        {"prompt": [[1, 2], [3, 4, 5]]},
    ]:
        first, *others = renderer.post(f"{COMPLETIONS}/render", json=body).raise_for_status().json()
        call = await read(reader, COMPLETIONS, body)
        assert ids(call) == first["token_ids"]
        assert call.extra_tokens == sum(len(other["token_ids"]) for other in others)
    reader.close()


@pytest.mark.parametrize("name", OWN_TEMPLATES)
async def test_our_templates(renderer, own_spec, name):
    await compare_template(renderer, own_spec, OWN_TEMPLATES[name])


async def test_public_templates(shared_data, renderer, own_spec):
    files = sorted(shared_data.glob("templates/*.jinja"))
    assert files
    for file in files:
        print(file.name)
        await compare_template(renderer, own_spec, file.read_text(), odd="qwen3.6" in file.name)
