"""The router's side of the helper. One thread talks to it, so jobs take turns and the loop copies nothing."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from router.prompts.bodies.opening import Splice
from router.prompts.call import Call, UnsafeBodyError
from router.prompts.files import ModelSpec
from router.prompts.helper.wire import OPEN_SECS, PENDING, Describe, Draft, Read, receive, send
from router.prompts.models import ByName
from router.prompts.tokens.encoders import Encoder, load_fast

_START = "import sys; sys.path[:] = sys.argv[1:]; from router.prompts.helper.child import main; main()"
_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_MOST_WAIT_SECS = 2 * OPEN_SECS


class Wait(NamedTuple):
    """A request's wait for its tokens."""

    since: float
    secs: float


class Described(NamedTuple):
    spec: ModelSpec
    fast: Encoder | None


class _Process:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C lets the router drain. Its errors could quote a prompt.
        self._popen = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_QUIET | dict(os.environ),
            start_new_session=True,
            pipesize=1 << 18,
        )
        self.specs: ByName[ModelSpec] | None = None

    def send(self, message: Any, *blobs: list[bytes]) -> None:
        assert self._popen.stdin is not None
        send(self._popen.stdin, message, *blobs)

    def receive(self) -> tuple[Any, list[bytes]]:
        assert self._popen.stdout is not None
        return receive(self._popen.stdout)

    def kill(self) -> None:
        self._popen.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self._popen:
            pass


class Helper:
    """Starts its process when first needed, and again after that has ended."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvroute-helper")
        self._process: _Process | None = None
        self._closed = False
        self._built_at = -inf

    def describe(self, job: Describe) -> asyncio.Future[Described | str]:
        return asyncio.wrap_future(self._thread.submit(self._describe, job))

    async def read(self, job: Read, body: list[bytes], specs: ByName[ModelSpec], wait: Wait) -> Call:
        """Waits for the edits and the text however late they are, and for the tokens as `wait` says."""
        opened: Future[Call] = Future()
        try:
            whole = self._thread.submit(self._read, job, body, specs, wait, opened)
            async with asyncio.timeout(_MOST_WAIT_SECS):
                call = await asyncio.wrap_future(opened)
        except (OSError, EOFError, RuntimeError) as error:
            if isinstance(error, TimeoutError):
                self._kill()
            raise UnsafeBodyError(503, "The router could not check the request body. Try again.") from None
        if call.fallback == PENDING:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._secs_left(wait)):
                    return await asyncio.wrap_future(whole) or call
        return call

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._kill()
            self._thread.submit(self._discard)
            self._thread.shutdown(wait=False)

    def _secs_left(self, wait: Wait) -> float:
        """The wait begins anew once a tokenizer is built, or each process's first prompt would be late."""
        return max(wait.since, self._built_at) + wait.secs - monotonic()

    def _kill(self) -> None:
        if (process := self._process) is not None:
            process.kill()

    # The rest runs in the thread.

    def _running(self) -> _Process:
        if self._process is None and not self._closed:
            self._process = _Process()
        if self._process is None or self._closed:
            raise EOFError
        return self._process

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.close()

    def _describe(self, job: Describe) -> Described | str:
        try:
            process = self._running()
            process.send(job)
            answer, fast = process.receive()[0], None
            if isinstance(answer, Draft):
                fast = load_fast(answer.text, on_loop=True)
                answer = process.receive()[0]
        except EOFError:
            return "fetching it or trying its chat template took too much time or memory"
        except OSError as error:
            return f"no process could be started to read it ({error.strerror})"
        finally:
            self._discard()
        return answer if isinstance(answer, str) else Described(answer, fast)

    def _read(
        self, job: Read, body: list[bytes], specs: ByName[ModelSpec], wait: Wait, opened: Future[Call]
    ) -> Call | None:
        if not opened.set_running_or_notify_cancel():
            return None
        if self._secs_left(wait) < 0:  # nobody would wait for the tokens, and others are waiting for us
            job = job._replace(secs=0)
        try:
            try:
                call = self._open(job, body, specs)
            except OSError, EOFError:  # it may have been killed while idle
                self._discard()
                call = self._open(job, body, specs)
        except Exception as error:
            if not isinstance(error, UnsafeBodyError):
                self._discard()
            opened.set_exception(error)
            return None
        try:
            try:
                if call.fallback != PENDING or not job.secs:
                    return None
                if self._running().receive()[0]:
                    self._built_at = monotonic()
            finally:
                opened.set_result(copy(call))
            exact = self._answer([])
        except OSError, EOFError:
            self._discard()
            return None
        if exact.fallback is None:
            return replace(exact, body=call.body, edited=call.edited)
        return replace(call, fallback=exact.fallback)

    def _open(self, job: Read, body: list[bytes], specs: ByName[ModelSpec]) -> Call:
        process = self._running()
        if process.specs is not specs:
            process.send(specs)
            process.specs = specs
        process.send(job, body)
        return self._answer(body)

    def _answer(self, body: list[bytes]) -> Call:
        answer, blobs = self._running().receive()
        if isinstance(answer, UnsafeBodyError):
            raise answer
        call, keep = answer
        tokens, tail = blobs
        edited = keep is not None
        sent = Splice(keep, tail).apply(body) if edited else body
        return replace(call, body=sent, edited=edited, tokens=tokens)  # type: ignore[no-any-return]
