import pytest

from replica.launch.engine_log import EngineLog

HARMLESS = (
    "(APIServer pid=1) ERROR 01-02 11:39:55 [mxfp4.py:73] Failed to import Triton kernels. Error: No module\n"
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "\x1b[0;36m(Worker_TP1 pid=3)\x1b[0m ERROR 01-02 03:04:05 [worker.py:9] "
            "ValueError: Free memory is low\n"
            "(EngineCore pid=2) Exception: WorkerProc initialization failed due to an exception.\n"
            "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
            "ValueError: Free memory is low",
        ),
        (
            "(APIServer pid=1) pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "(APIServer pid=1)   Value error, the context is too long [type=value_error, input=...]\n"
            "(APIServer pid=1)     For further information visit the docs",
            "the context is too long",
        ),
        (
            "usage: vllm [-h]\nvllm: error: unrecognized arguments: --oops",
            "vllm: error: unrecognized arguments: --oops",
        ),
        ("Segmentation fault\n\n", "Segmentation fault"),
    ],
)
def test_the_cause_is_the_error_that_the_others_echo(text, cause):
    log = EngineLog(lambda stage: None)
    for line in (HARMLESS + text).splitlines(keepends=True):
        log.read(line)
    assert log.cause == cause


def test_each_stage_is_told_once_and_in_order():
    stages = []
    log = EngineLog(stages.append)
    for line in [
        "Loading safetensors 1/2",
        "Loading safetensors 2/2",
        "Capturing CUDA graphs",
        "Compiling a graph",
    ]:
        log.read(line)
    assert stages == ["loading weights", "capturing CUDA graphs"]
