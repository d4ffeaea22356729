"""The helper process. It ends when its input does, and an alarm ends it if one job runs on."""

import asyncio
import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import IO

from msgspec.structs import replace

from router.prompts.bodies.opening import open_body
from router.prompts.call import Call, UnsafeBodyError
from router.prompts.files import ModelSpec, describe, locate
from router.prompts.helper.wire import OPEN_SECS, PENDING, Describe, Draft, Read, receive, send
from router.prompts.models import ByName, Caches, Model
from router.prompts.pace import Pace
from router.prompts.reading import add_text, add_tokens, begin_call, check_salting

MAX_MEMORY_BYTES = 3 << 30
_DESCRIBE_CPU_SECS = 40


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not write into the replies
    with suppress(ValueError, OSError):  # a lower limit is already in force
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError, BrokenPipeError):
        asyncio.run(_Helper(replies).serve(sys.stdin.buffer))


def _alarm(secs: float) -> None:
    """Nothing handles the signal, so it ends the process even in the middle of a library's call."""
    signal.setitimer(signal.ITIMER_REAL, secs)


def _describe(job: Describe, replies: IO[bytes]) -> ModelSpec | str:
    gc.disable()  # it has one job to live for
    _alarm(job.secs)
    try:
        file = locate(job.source)
        signal.setitimer(signal.ITIMER_PROF, _DESCRIBE_CPU_SECS)
        return describe(file, job.options, lambda text: send(replies, Draft(text)))
    except Exception as error:
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__


class _Helper:
    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._specs: ByName[ModelSpec] = ByName()
        self._models: dict[int, Model] = {}
        self._caches: Caches | None = None

    async def serve(self, jobs: IO[bytes]) -> None:
        while True:
            job, blobs = receive(jobs)
            if isinstance(job, Describe):
                send(self._replies, _describe(job, self._replies))
            elif isinstance(job, Read):
                await self._read(job, blobs.pop())
            else:
                self._specs, self._models, self._caches = job, {}, None
            _alarm(0)

    async def _read(self, job: Read, data: bytes) -> None:
        _alarm(OPEN_SECS)
        caches = self._caches = self._caches or Caches(job.cache_bytes)
        pace = Pace(None)
        try:
            opened = open_body(
                job.api, data, job.headers, job.salting, job.max_body_bytes, caches.items, pace
            )
            call = begin_call(replace(opened, splice=None), [], job.headers)
            spec = self._specs.get(call.model)
            if job.salting is not None:
                check_salting(job.api, job.salting, spec)
        except UnsafeBodyError as error:
            return send(self._replies, error)
        except MemoryError:
            return send(self._replies, UnsafeBodyError(413, "The request body holds too many values."))

        as_text = replace(call)
        await add_text(as_text, opened, caches, pace)
        has_tokens = opened.fields is not None and opened.fields.has_tokens
        as_text.fallback = PENDING if has_tokens else as_text.fallback
        keep, tail = opened.splice or (None, b"")
        self._reply(as_text, keep, tail)
        if has_tokens and job.secs:
            known = len(self._models)
            if spec is not None and id(spec) not in self._models:
                self._models[id(spec)] = Model(spec, caches)
            send(self._replies, len(self._models) > known)
            _alarm(job.secs)
            await add_tokens(call, opened, self._models.get(id(spec)), caches, pace)
            _alarm(OPEN_SECS)
            self._reply(call)
        return None

    def _reply(self, call: Call, keep: int | None = None, tail: bytes = b"") -> None:
        send(self._replies, (replace(call, tokens=b""), keep), [call.tokens], [tail])
