"""Reads vLLM's output for how far it has come and, if it fails, why."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

from replica.command.errors import UsageError

_PREFIXES = re.compile(r"\x1b\[[\d;]*m|\([\w -]+ pid=\d+\) ?|[A-Z]+ \d\d-\d\d [\d:.]+ \[[^\]]*\] ?")
_STAGES = (
    ("starting the engine", re.compile(r"Initializing a V1 LLM engine")),
    ("loading weights", re.compile(r"Starting to load model|Loading safetensors")),
    ("compiling", re.compile(r"Dynamo bytecode|Compiling a graph|torch\.compile t")),
    ("capturing CUDA graphs", re.compile(r"Capturing CUDA graphs")),
    ("starting its server", re.compile(r"init engine \(")),
)
_ERROR = re.compile(r"[\w.]*(Error|Exception): |.*\berror: |(Value error|Assertion failed), ")
# Each process above the one that failed adds an error of its own, which names no cause.
_ECHO = re.compile(r"root cause|EngineDeadError|initialization failed|validation errors? for|Triton kernels")
_LONGEST_LINE = 1 << 16


class EngineLog:
    """One run of vLLM."""

    def __init__(self, on_stage: Callable[[str], None]) -> None:
        self._on_stage = on_stage
        self._stages_passed = 0
        self.error = self._last_line = ""

    @property
    def stage(self) -> str:
        return _STAGES[self._stages_passed - 1][0] if self._stages_passed else "importing vLLM"

    @property
    def cause(self) -> str:
        return (self.error or self._last_line or "it wrote nothing")[:1000]

    def started(self) -> None:
        """What it complained of so far did it no harm, so it is not why it dies later."""
        self.error = ""

    def read(self, line: str) -> None:
        message = _PREFIXES.sub("", line).strip()
        self._last_line = message or self._last_line
        if _ERROR.match(message) and not _ECHO.search(message):
            self.error = message.partition(" [type=")[0].removeprefix("Value error, ")
        for passed, (stage, sign) in enumerate(_STAGES, 1):
            if passed > self._stages_passed and sign.search(message):
                self._stages_passed = passed
                self._on_stage(stage)

    def follow(self, output: IO[str], copy: Callable[[str], object]) -> None:
        """Blocks until the last process that holds the pipe has gone."""
        with output:
            while line := output.readline(_LONGEST_LINE):
                self.read(line)
                # If we stopped reading, vLLM would block on its next line.
                with suppress(OSError):
                    copy(line)


def log_file(path: Path) -> Callable[[str], object]:
    """Appends lines to a file that is bounded in size. A full disk loses lines and stops nothing."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handler = RotatingFileHandler(path, maxBytes=32 << 20, backupCount=1, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; choose another --log-dir") from None
    handler.terminator = ""
    return lambda line: handler.handle(logging.makeLogRecord({"msg": line}))
