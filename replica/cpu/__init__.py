"""A vLLM platform that runs small models on a plain CPU. It is inert unless we ask for it."""

import os

ENGINE = "KVROUTE_CPU_ENGINE"
"""Any value turns the platform on."""
NO_MODEL = "KVROUTE_CPU_NO_MODEL"
"""`STEP_MS,TOKEN_MS`: sleep for that long instead of running a model."""
LAYOUT = "KVROUTE_CPU_LAYOUT"
"""`mamba` or `swa:WINDOW`: the kind of every second layer, with no model."""


def register() -> str | None:
    """vLLM calls this at start-up wherever kvroute is installed."""
    return "replica.cpu.platform.CpuPlatform" if os.environ.get(ENGINE) else None
