"""Puts a real router under the pressure at which it has long prompts computed in slices."""

import random

import httpx

from tests.support.waiting import eventually


def ids(count):
    return random.SystemRandom().choices(range(1000, 30_000), k=count)


def complete(url, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    return httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)


def metric_of(url, name):
    lines = httpx.get(f"{url}/metrics", timeout=30, trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if name in line and not line.startswith("#"))


def metric(router, name):
    return metric_of(router.admin_url, name)


def press(router, tokens):
    """A conversation misses its target at every turn. Then the target is half the time of so many tokens."""
    with httpx.Client(base_url=router.admin_url, timeout=30, trust_env=False) as admin:
        admin.patch("/settings", json={"ttft_target_secs": 1e-4}).raise_for_status()
        complete(router.url, ids(tokens // 4), stream=True).raise_for_status()
        chat = ids(128)
        for _ in range(70):
            chat += ids(17)
            complete(router.url, chat, stream=True).raise_for_status()
        eventually(lambda: complete(router.url, chat, stream=True) and metric(router, '"protecting"'))
        (target,) = admin.get("/workers").json()["workers"][0]["targets"]
        secs = tokens / target["learned"]["prefill_tokens_per_sec"] / 2
        admin.patch("/settings", json={"ttft_target_secs": secs}).raise_for_status()
