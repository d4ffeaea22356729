"""Emulated replicas that each have their own flags, behind a router in the test's process."""

import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from tests.support.ports import free_port
from tests.support.prompts import AGENT, saved_tokenizer
from tests.support.scripted import rig


def write_tokenizer(folder, kind="bytes", template=AGENT):
    folder.mkdir()
    saved_tokenizer(folder, kind)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return str(folder)


@asynccontextmanager
async def emulated(*changes, **common):
    """A replica for each of `changes`, which it lays over the common options."""
    common = {"model": "m", "profile": "dense-8b", "instant": True, "replicas": 1} | common
    common["port"] = free_port(len(changes))
    async with Emulator(EmulatorOptions(**common | changes[0])) as emulator:
        for change in changes[1:]:
            emulator.options = options = EmulatorOptions(**common | change)
            emulator.model, emulator.profile = options.model, options.engine_profile()
            await emulator.add()
        yield emulator.replicas


def router_for(replicas, *flags):
    """`rig`, for replicas that something else stops. However busy the machine, every miss is studied."""
    flags = "--misses-cpu-percent", 100, *flags
    return rig([SimpleNamespace(url=replica.url, kill=lambda: None) for replica in replicas], *flags)


def new_ids(length):
    return random.choices(range(300, 600), k=length)


async def complete(router, prompt, **fields):
    reply = await router.post({"model": "m", "prompt": prompt, "max_tokens": 1} | fields, "/v1/completions")
    assert reply.status == 200, reply.data
    return reply
