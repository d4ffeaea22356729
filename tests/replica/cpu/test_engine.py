"""The CPU engine, through real vLLM's API."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest

from tests.support.vllm import MODEL

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def post(vllm_pair):
    with httpx.Client(base_url=vllm_pair[0].url, timeout=300, trust_env=False) as client:
        yield lambda path="/v1/completions", **body: client.post(path, json=body)


@pytest.fixture(scope="module")
def complete(post):
    def first_choice(**body):
        reply = post(**{"prompt": "Once upon a time", "max_tokens": 6, "return_token_ids": True} | body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]

    return first_choice


def test_tokens_and_logprobs_agree_with_transformers(complete, reference):
    import torch

    shared = f"Report {uuid4().hex}. The river rises in the hills and runs through three towns to the sea."
    prompts = [f"{shared} {end}" for end in ("Its name is", "In winter it", "1, 2, 3, 4,")]
    with ThreadPoolExecutor() as pool:
        choices = pool.map(
            lambda text: complete(prompt=text, temperature=0, logprobs=1, max_tokens=12), prompts
        )
    for choice in choices:
        prompt, output = choice["prompt_token_ids"], choice["token_ids"]
        with torch.inference_mode():
            expected = (
                reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
            )
        chosen = expected[range(len(output)), output].tolist()
        # The margin is for CPUs on which the engine computes in bfloat16.
        assert chosen == pytest.approx(expected.max(1).values.tolist(), abs=0.5)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(chosen, abs=0.5)


def test_a_seed_repeats_and_its_choices_differ(post):
    def texts(seed):
        reply = post(prompt="A", seed=seed, n=3, max_tokens=6, temperature=1.5)
        return [choice["text"] for choice in reply.json()["choices"]]

    assert texts(1) == texts(1) != texts(-100)
    assert len(set(texts(1))) == 3


def test_min_tokens_holds_back_the_end(complete):
    end = 2
    tokens = complete(logit_bias={end: 100}, min_tokens=3)["token_ids"]
    assert tokens.index(end) == 3


def test_a_json_schema_is_followed(post):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    reply = post(
        "/v1/chat/completions",
        model=MODEL,
        messages=[{"role": "user", "content": "Is water wet?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        temperature=0,
        max_tokens=40,
    )
    assert json.loads(reply.json()["choices"][0]["message"]["content"]) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("body", [{"prompt_logprobs": 1}, {"echo": True, "logprobs": 1}])
def test_what_it_cannot_do_is_a_400(post, body):
    reply = post(prompt="A", **body)
    assert reply.status_code == 400
    assert "does not support prompt_logprobs" in reply.text


@pytest.mark.parametrize(
    "body",
    [
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": 1e300},
        {"temperature": 1e-30, "top_p": 1e-30, "min_p": 1, "top_k": 10**9},
        {"seed": -(2**63), "logprobs": 0},
        {"allowed_token_ids": [2], "min_tokens": 2, "logprobs": 2},
        {"allowed_token_ids": [10**9]},
        {"stop_token_ids": [10**9, -1], "min_tokens": 2},
        {"logit_bias": {"-1": 1, "99999999": 1}},
    ],
)
def test_no_setting_takes_the_engine_down(post, complete, body):
    assert post(prompt="A", max_tokens=2, **body).status_code in (200, 400)
    assert complete(max_tokens=1)["token_ids"]
