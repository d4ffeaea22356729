"""Small tokenizers, templates of our own, and conversations on each API, for the tests of prompt reading."""

import json
from array import array
from functools import cache

from router.apis.routes import ROUTES
from router.prompts.files import ModelSpec
from router.prompts.reader import PromptReader
from router.prompts.templates.template import find_style
from router.prompts.tokens.definition import define

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"

# Shows all that a template receives, with content as a string or, since it has such a loop, as parts.
DUMP = (
    "{{ messages|tojson }}<|im_end|>{{ tools|tojson }}{{ documents|tojson }}{{ add_generation_prompt }}"
    "{{ enable_thinking }} {{ reasoning_effort }} {{ flavour is defined }}{{ flavour }}{{ eos_token }}"
    "{# vLLM continues a final message only if a template names its content #}"
)
DUMP_PARTS = (
    DUMP + "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}{# 'developer' #}"
)
# Like many real ones, it rewrites history: reasoning is shown only after the last question.
AGENT = """
{%- macro text(content) %}
  {%- if content is string %}{{ content }}{% else %}{% for part in content %}{{ part.text }}
  {%- if part.type == 'image' %}<|image|>{% endif %}{% endfor %}{% endif %}
{%- endmacro %}
{%- set seen = namespace(question=-1) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for tool in tools or [] %}{{ '<|im_start|>tool ' + tool|tojson + '\n' }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}
  {%- if not loop.previtem or loop.previtem.role != message.role %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
  {%- endif %}
  {%- if message.reasoning and loop.index0 > seen.question %}({{ message.reasoning }}){% endif %}
  {{- text(message.content)|trim }}
  {%- for call in message.tool_calls %} {{ call.function.name }}
    {{- call.function.arguments|tojson(indent=1) }}
  {%- endfor %}
  {%- if loop.last or loop.nextitem.role != message.role %}<|im_end|>\n{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ ' quick' if enable_thinking is false }}\n{% endif %}
"""
OWN_TEMPLATES = {"dump": DUMP, "dump-parts": DUMP_PARTS, "agent": AGENT}

SPECIALS = ["<|im_start|>", "<|im_end|>", "<|image|>", "<s>", "</s>"]
WORDS = [
    *(
        "the",
        "cache",
        "It's",
        "we'll",
        "CamelCase",
        "12345",
        "3.14",
        "a",
        "x=1;",
        "(ok)",
        "...",
        "'",
        '"',
        "\\",
    ),
    *(
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        ", ",
        ". ",
        "<",
        "<|",
        "|>",
        "<|im_",
        "end|>",
        "</think>",
    ),
    *("\u4f60\u597d", "\uff0c", "\u3002", "\u043c\u0438\u0440", "e\u0301", "\u0301", "\U0001f600", "\u00a0"),
    *SPECIALS,
]
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "string", "description": "\u00e9<b>"}, "a": {"type": "integer"}},
}


def babble(random, words):
    return "".join(random.choices(WORDS, k=words))


@cache
def tokenizer_file(kind="bytes"):
    """A tokenizer.json, trained on `WORDS` so that it has merges across every boundary that it allows."""
    from random import Random

    from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    if kind in ("bytes", "prefix-space", "stripping", "unsplit"):
        options = {"add_prefix_space": kind == "prefix-space", "use_regex": kind != "unsplit"}
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(**options)
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    alphabet = pre_tokenizers.ByteLevel.alphabet() + list("".join(WORDS))
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    random = Random(1)
    tokenizer.train_from_iterator([babble(random, 30) for _ in range(150)], trainer)
    strips = (
        [{"lstrip": True}, {"rstrip": True}, {}, {"rstrip": True}, {}] if kind == "stripping" else [{}] * 5
    )
    tokenizer.add_special_tokens(
        [AddedToken(text, normalized=False, **strip) for text, strip in zip(SPECIALS, strips, strict=True)]
    )
    opening = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=opening)
    return json.loads(tokenizer.to_str())


@cache
def small_definition():
    return define(tokenizer_file(), {}, None)


def saved_tokenizer(folder, kind="bytes"):
    (file := folder / "tokenizer.json").write_text(json.dumps(tokenizer_file(kind)))
    return file


def spec_with(template, definition=None, defaults=None, content_format="auto"):
    defaults = defaults or {"bos_token": "<s>", "eos_token": "</s>"}
    templates = {"default": (template, find_style(template, content_format, defaults))}
    return ModelSpec(definition or small_definition(), templates, defaults)


async def reader_with(spec, **options):
    """Skips the process that `load` starts."""
    reader = PromptReader(**{"deadline": 120, **options})
    reader.add(["m"], await reader.build(spec))
    return reader


async def read(reader, path, body, headers=None, salting=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return await reader.read(ROUTES[path], [data[:7], data[7:]], headers or {}, salting)


def ids(call):
    assert not call.text, call.fallback
    assert call.exact_length * 4 == len(call.tokens)
    return list(array("I", call.tokens))


def turns(path, text=lambda: "Some text, \u00e9  12 <b>.\n", rounds=2):
    """The bodies of one tool-calling conversation, each a turn longer than the last."""
    function = {"name": "look", "description": "Looks."}
    if path == CHAT:
        tools = [{"type": "function", "function": {"parameters": SCHEMA, **function}}]
        body, key = {"tools": tools, "messages": [{"role": "system", "content": text()}]}, "messages"
    elif path == MESSAGES:
        body = {
            "tools": [{**function, "input_schema": SCHEMA}],
            "system": text(),
            "max_tokens": 9,
            "messages": [],
        }
        key = "messages"
    else:
        tools = [{"type": "function", "parameters": SCHEMA, **function}]
        body, key = {"tools": tools, "instructions": text(), "input": []}, "input"
    for number in range(rounds):
        question = [{"role": "user", "content": text()}]
        answer = [{"role": "assistant", "content": text()}]
        body = {**body, key: body[key] + (answer if number else []) + question}
        yield body
        body = {**body, key: body[key] + _tool_round(path, f"call0000{number}", text)}
        yield body


def _tool_round(path, call_id, text):
    arguments = {"z": text(), "a": [1, {"b": None}]}
    function = {"name": "look", "arguments": json.dumps(arguments)}
    if path == CHAT:
        call = {"type": "function", "id": call_id, "function": function}
        return [
            {"role": "assistant", "content": None, "reasoning_content": text(), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": text()},
        ]
    if path == MESSAGES:
        thought = {"type": "thinking", "thinking": text(), "signature": "s"}
        use = {"type": "tool_use", "id": call_id, "name": "look", "input": arguments}
        result = {
            "type": "tool_result",
            "tool_use_id": call_id,
            "content": [{"type": "text", "text": text()}],
        }
        return [{"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result]}]
    return [
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": text()}],
        },
        {"type": "function_call", "call_id": call_id, **function},
        {"type": "function_call_output", "call_id": call_id, "output": text()},
    ]
