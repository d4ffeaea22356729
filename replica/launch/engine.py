"""The command line and environment of one `vllm serve`."""

from replica import cpu

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cpu_environment(threads: int) -> dict[str, str]:
    return {cpu.ENGINE: "1", "OMP_NUM_THREADS": str(threads), "VLLM_HOST_IP": "127.0.0.1"}
