"""Workloads with one cause of misses planted in each, and a router in front of emulated replicas."""

import json
import uuid
from contextlib import asynccontextmanager
from random import Random
from string import ascii_lowercase
from types import SimpleNamespace

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from tests.support.prompts import saved_tokenizer
from tests.support.scripted import rig
from tests.support.waiting import eventually_async

# As Qwen3.6's does, it shows reasoning only after the last question unless told to keep it.
FORGETFUL = """
{%- set seen = namespace(question=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ '<|im_start|>tool ' + tool|tojson + '<|im_end|>' }}{% endfor %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning and (preserve_thinking or loop.index0 > seen.question) %}
    {{- '(' + message.reasoning + ')' }}
  {%- endif %}
  {{- message.content }}
  {%- for call in message.tool_calls %} {{ call.function.name }}{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' + ('(' if enable_thinking else '') }}{% endif %}
"""


class Writer:
    """Made-up prose. `size` scales every length, for tokenizers that make more of it."""

    def __init__(self, seed=0, size=1.0, words=None):
        self.random, self.size = Random(seed), size
        letters = (self.random.choices(ascii_lowercase, k=self.random.randint(2, 7)) for _ in range(2000))
        self.words = words or ["".join(word) for word in letters]

    def text(self, words):
        return " ".join(self.random.choices(self.words, k=max(1, int(words * self.size)))) + "."

    def tools(self, count):
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
        functions = [
            {"name": f"tool_{n}", "description": self.text(80), "parameters": parameters}
            for n in range(count)
        ]
        return [{"type": "function", "function": function} for function in functions]


def message(role, content, **rest):
    return {"role": role, "content": content, **rest}


def asking(system, question, **rest):
    return {"messages": [message("system", system), message("user", question)], **rest}


def chats(writer, users=4, turns=5, stamp=lambda: ""):
    """A shared system prompt, and conversations that only grow."""
    system, histories = writer.text(400), [[] for _ in range(users)]
    for _ in range(turns):
        for history in histories:
            history.append(message("user", writer.text(100)))
            yield {"messages": [message("system", stamp() + system), *history]}
            history.append(message("assistant", writer.text(40)))


def questions(writer, count=30):
    system, closing = writer.text(1200), writer.text(50)
    return [asking(system, f"{writer.text(25)} {closing}") for _ in range(count)]


def timestamps(writer, count=8):
    system = writer.text(500)
    return [asking(f"It is 2027-03-01 09:{n:02}:17. {system}", writer.text(20)) for n in range(count)]


def request_ids(writer, count=8):
    system = writer.text(500)
    ids = [uuid.UUID(int=writer.random.getrandbits(128)) for _ in range(count)]
    return [asking(f"Request {each}. {system}", writer.text(20)) for each in ids]


def reordered_tools(writer, count=6):
    tools, system = writer.tools(count), writer.text(100)
    return [asking(system, writer.text(20), tools=tools[n:] + tools[:n]) for n in range(count)]


def reordered_documents(writer, count=6):
    passages, system = [writer.text(100) for _ in range(count)], writer.text(50)
    return [asking(system, "\n\n".join([*passages[n:], *passages[:n], writer.text(9)])) for n in range(count)]


def agent(writer, rounds=4, **rest):
    """Each question takes two tool calls, with reasoning."""
    history, tools = [message("system", writer.text(100))], writer.tools(1)
    for _ in range(rounds):
        history.append(message("user", writer.text(20)))
        for _ in range(2):
            yield {"messages": list(history), "tools": tools, **rest}
            call = {"id": f"c{len(history)}", "type": "function"}
            call["function"] = {"name": "tool_0", "arguments": json.dumps({"query": writer.text(3)})}
            history.append(message("assistant", "", reasoning_content=writer.text(60), tool_calls=[call]))
            history.append(message("tool", writer.text(150), tool_call_id=call["id"]))
        yield {"messages": list(history), "tools": tools, **rest}
        history.append(message("assistant", writer.text(20), reasoning_content=writer.text(30)))


def tokenizer_folder(folder, template=FORGETFUL):
    saved_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)


@asynccontextmanager
async def routed(urls, *flags):
    replicas = [SimpleNamespace(url=url, kill=lambda: None) for url in urls]
    async with rig(replicas, "--misses-cpu-percent", 100, *flags) as router:
        await eventually_async(lambda: sum(e.available for e in router.router.fleet.engines) == len(urls))
        yield router


@asynccontextmanager
async def emulated(*flags, tokenizer=None, **options):
    """The router has exact tokens and events if there is a `tokenizer`, and otherwise only text."""
    options = {"replicas": 2, "profile": "dense-8b", "instant": True, "model": "m"} | options
    async with (
        Emulator(EmulatorOptions(tokenizer=tokenizer, **options)) as emulator,
        routed(emulator.urls, *(("--tokenizer", tokenizer) if tokenizer else ()), *flags) as router,
    ):
        if tokenizer:
            await eventually_async(lambda: router.router.reader.exact("m"))
        yield router


async def play(router, bodies, headers=None, **fields):
    """One after another. Returns the usage of each that was not streamed."""
    usages, headers = [], {"content-type": "application/json"} | (headers or {})
    for body in bodies:
        reply = await router.post({"max_tokens": 1, **body, **fields}, headers=headers)
        assert reply.status == 200, reply.data
        usages += [] if fields.get("stream") else [json.loads(reply.data)["usage"]]
    return usages


async def admin(router, path, method="GET", **options):
    return json.loads((await router.admin(path, method, **options)).data)


async def misses(router):
    await eventually_async(lambda: not router.load)
    found = await admin(router, "/misses")
    parts = [
        *found["cached"].values(),
        *(each["tokens"] for each in (found["unavoidable"], *found["causes"])),
    ]
    assert sum(parts) == found["prompt_tokens"]
    assert min(parts) >= 0
    return found
