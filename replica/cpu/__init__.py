"""A vLLM platform that runs small models on a plain CPU. It is inert unless we ask for it."""

import os


def register() -> str | None:
    """vLLM calls this at start-up wherever kvroute is installed."""
    return "replica.cpu.platform.CpuPlatform" if os.environ.get("KVROUTE_CPU_ENGINE") else None
