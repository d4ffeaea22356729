"""`helm test`: each model answers through the Service, and a repeated prompt hits the cache."""

import os
import secrets
import sys
import time

import httpx

WAIT_SECS = 240
LONGEST_PROMPT = 2500  # a hybrid model's blocks can be hundreds of tokens long
REPEATS = 3

url, *expected = sys.argv[1:]
key = os.environ.get("API_KEY", "").strip()
headers = {"authorization": f"Bearer {key}"} if key else {}
client = httpx.Client(base_url=url, headers=headers, timeout=WAIT_SECS, trust_env=False)


def served_models():
    deadline = time.monotonic() + WAIT_SECS
    while True:
        try:
            cards = client.get("/v1/models").raise_for_status().json()["data"]
            missing = set(expected) - {card["id"] for card in cards}
            if cards and not missing:
                return [card for card in cards if not card.get("parent")]
            problem = f"no replica serves {', '.join(sorted(missing)) or 'any model'}"
        except httpx.HTTPError as error:
            problem = f"{url}: {error}"
        if time.monotonic() > deadline:
            sys.exit(problem)
        time.sleep(1)


def check(card):
    model, length = card["id"], min(LONGEST_PROMPT, (card.get("max_model_len") or 2048) // 2)
    body = {"model": model, "prompt": secrets.token_hex(8) + " the" * length, "max_tokens": 1}
    for _ in range(1 + REPEATS):
        reply = client.post("/v1/completions", json=body)
        if reply.status_code == 404:
            return f"{model} is listed, but does not generate text"
        if reply.is_error:
            sys.exit(f"{model}: {reply.status_code} {reply.text}")
        usage = reply.json()["usage"]
        details = usage.get("prompt_tokens_details")
        if details is None and model not in expected:
            return f"{model} answers; without --enable-prompt-tokens-details it reports no hits"
        if details and details["cached_tokens"]:
            return (
                f"{model}: {details['cached_tokens']} of {usage['prompt_tokens']} prompt tokens were cached"
            )
    sys.exit(f"{model}: a repeated prompt never hit the cache")


for card in served_models():
    print(check(card))
