import json

import pytest

from loadgen.client.prompts import Dialect, PromptWriter
from tests.support.traffic import ideal_hits, played, request, shared_length


def tokens(writer, sent, dialect):
    body = json.loads(writer.call(sent, dialect).body)
    if dialect.form == "ids":
        return body["prompt"]
    return ["<template>"] * dialect.template_tokens + body["messages"][0]["content"].split()


@pytest.mark.parametrize("dialect", [Dialect("m", "ids"), Dialect("m", template_tokens=9)])
@pytest.mark.parametrize("workload", ["chat", "rag", "documents"])
def test_prompts_have_the_stated_lengths_and_sharing(workload, dialect):
    requests = played(workload=workload, users=1, requests=16, length_scale=0.1)
    prompts = [tokens(PromptWriter("salt"), r, dialect) for r in requests]
    assert [len(prompt) for prompt in prompts] == [r.prompt_tokens for r in requests]
    shared = [shared_length(p, prompts[:n]) for n, p in enumerate(prompts)]
    # Different pieces begin with the same word now and then.
    assert shared == pytest.approx(ideal_hits(requests), abs=2)


def test_prompts_that_differ_only_under_the_template_share_nothing():
    dialect = Dialect("m", template_tokens=9)
    prompts = [tokens(PromptWriter("salt"), request((first, 3), (9, 200)), dialect) for first in (1, 2)]
    assert shared_length(prompts[0], prompts[1:]) <= 11


def test_another_salt_shares_nothing():
    prompts = [tokens(PromptWriter(salt), request((1, 50)), Dialect("m", "ids")) for salt in "ab"]
    assert shared_length(prompts[0], prompts[1:]) == 0


def test_words_that_a_tokenizer_splits_are_not_used():
    writer = PromptWriter("salt", lambda word: [1, 2] if "a" in word else [ord(word[1])])
    assert "a" not in "".join(tokens(writer, request((1, 500)), Dialect("m")))
    assert max(tokens(writer, request((1, 500)), Dialect("m", "ids"))) <= ord("z")


def test_a_recorded_body_keeps_its_text_and_gets_a_fresh_salt():
    recorded = {"model": "gone", "messages": [{"role": "user", "content": "héllo"}], "top_k": 3}
    call = PromptWriter("salt").call(request((1, 2), body=recorded), Dialect("m"))
    added = {"max_tokens": 4, "cache_salt": "salt", "stream": True, "stream_options": {"include_usage": True}}
    assert (call.path, json.loads(call.body)) == ("/v1/chat/completions", recorded | {"model": "m"} | added)
