"""Prints what the installed vLLM requires, less what only a GPU needs."""

import re
from importlib.metadata import requires

FOR_GPUS = (
    "apache-tvm-ffi",
    "fastsafetensors",
    "flashinfer",
    "humming",
    "instanttensor",
    "nvidia",
    "nvtx",
    "pynv",
    "quack",
    "tilelang",
    "tokenspeed",
    "torch",
)

for requirement in requires("vllm") or []:
    if not requirement.lower().startswith(FOR_GPUS) and not re.search(r"\bextra ==", requirement):
        print(requirement)
