"""Request bodies of real English and code, cut from the Python installation's own docs and source."""

import random
import sysconfig
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import msgspec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAIL_BYTES = 200
_MARK = "@new@"


@cache
def _text() -> str:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(topics.values()) + "".join(path.read_text("utf-8") for path in sources)


def passage(rng: random.Random, size: int) -> str:
    text = _text() * (size // len(_text()) + 1)
    start = rng.randrange(len(text) - size)
    return text[start : start + size]


def body(**fields: Any) -> bytes:
    return msgspec.json.encode({"model": MODEL, "max_tokens": 16, **fields})


def history(rng: random.Random, size: int, messages: int) -> list[dict[str, Any]]:
    """A system message and then turns, with room for a last user message, in about `size` bytes of JSON."""
    each = int((size - TAIL_BYTES) / (messages - 1) / 1.04) - 35
    roles = ["system", *(("user", "assistant")[turn % 2] for turn in range(messages - 2))]
    return [{"role": role, "content": passage(rng, each)} for role in roles]


def with_new_tails(rng: random.Random, earlier: list[dict[str, Any]], **fields: Any) -> Iterator[bytes]:
    """The same history again and again, each time with a last message that was never sent before."""
    start, _, end = body(messages=[*earlier, {"role": "user", "content": _MARK}], **fields).rpartition(
        _MARK.encode()
    )
    for turn in count():
        yield b"%b%d %b%b" % (start, turn, msgspec.json.encode(passage(rng, TAIL_BYTES))[1:-1], end)


def later_turns(rng: random.Random, size: int, messages: int) -> Iterator[bytes]:
    return with_new_tails(rng, history(rng, size, messages))


def new_chats(rng: random.Random, size: int, messages: int) -> Iterator[bytes]:
    while True:
        yield next(later_turns(rng, size, messages))


def agent_turns(rng: random.Random, tools: int = 30, calls: int = 60) -> Iterator[bytes]:
    """A coding agent's session: many tools, and a long loop of reasoning, calls and results."""

    def tool(number: int) -> dict[str, Any]:
        fields = {f"argument_{n}": {"type": "string", "description": passage(rng, 120)} for n in range(5)}
        schema = {"type": "object", "properties": fields, "required": ["argument_0"]}
        function = {"name": f"tool_{number}", "description": passage(rng, 600), "parameters": schema}
        return {"type": "function", "function": function}

    earlier = history(rng, 12_000, 3)
    for number in range(calls):
        arguments = msgspec.json.encode({"argument_0": passage(rng, 80), "argument_1": passage(rng, 200)})
        function = {"name": f"tool_{number % tools}", "arguments": arguments.decode()}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        earlier.append(
            {"role": "assistant", "content": None, "reasoning": passage(rng, 300), "tool_calls": [call]}
        )
        earlier.append({"role": "tool", "tool_call_id": call["id"], "content": passage(rng, 2500)})
    return with_new_tails(rng, earlier, tools=[tool(number) for number in range(tools)])


def token_turns(rng: random.Random, tokens: int) -> Iterator[bytes]:
    start = body(prompt=rng.choices(range(100, 49_000), k=tokens)).removesuffix(b"]}")
    while True:
        yield b"%b,%b}" % (start, msgspec.json.encode(rng.choices(range(100, 49_000), k=50))[1:])


def foreign_chats(rng: random.Random, characters: int) -> Iterator[bytes]:
    """Made-up words in Chinese, Russian and Arabic script."""
    scripts = [range(0x4E00, 0x5A00), range(0x430, 0x450), range(0x627, 0x64A)]
    words = ["".join(map(chr, rng.choices(rng.choice(scripts), k=rng.randint(2, 7)))) for _ in range(20_000)]
    while True:
        yield body(messages=[{"role": "user", "content": " ".join(rng.choices(words, k=characters // 5))}])


def image_chats(rng: random.Random, size: int, images: int = 10) -> Iterator[bytes]:
    while True:
        urls = [f"data:image/png;base64,{rng.randbytes(size // images // 2).hex()}" for _ in range(images)]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        yield body(messages=[{"role": "user", "content": [{"type": "text", "text": "Compare."}, *parts]}])
