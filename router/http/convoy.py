"""Lets the requests that came together take each phase together, within one turn of the event loop.

A request runs more code than a CPU's caches and branch predictors hold, but a phase of it does not. So a
phase costs much less when it runs for several requests in a row. Nobody waits for company.

Yielding to the loop would not do: it reads the sockets after each turn, which scatters a group over all the
phases. So a task awaits one of the objects here, which look like futures to it, and we wake it ourselves.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from contextvars import Context
from math import inf
from time import monotonic
from types import coroutine
from typing import Any, TypeAlias

_Wake: TypeAlias = Callable[[Any], object]


class _FutureLike:
    """What `asyncio.Task` asks of the thing that it waits for, but for `add_done_callback`."""

    __slots__ = ("_asyncio_future_blocking", "_loop")
    _asyncio_future_blocking: bool
    _loop: asyncio.AbstractEventLoop

    def cancel(self, msg: Any = None) -> bool:
        """Refused, so the task raises the cancellation itself when it is next woken."""
        return False


class Convoy(_FutureLike):
    __slots__ = ("_done", "_moving", "_turn_secs", "waiting")

    def __init__(self, turn_secs: float = inf) -> None:
        """After `turn_secs` the loop gets a turn, and the rest go on after it."""
        self._turn_secs = turn_secs
        self._loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()  # a task is woken with one
        self._done.set_result(None)
        self._moving = False
        self.waiting: deque[tuple[_Wake, Context]] = deque()

    @coroutine
    def next_phase(self) -> Generator[Any, None, None]:
        """Goes on once the others have caught up: at once, if there are none."""
        if self.waiting:
            self._asyncio_future_blocking = True
            yield self

    def add_done_callback(self, wake: _Wake, *, context: Context) -> None:
        self.waiting.append((wake, context))

    def join(self, task: tuple[_Wake, Context]) -> None:
        self.waiting.append(task)
        if not self._moving:
            self._moving = True
            self._loop.call_soon(self._move)

    def _move(self, stopped: float = inf) -> None:
        """It goes on for as long as it has stood, or all in it would share the time of one other task."""
        waiting, now = self.waiting, monotonic()
        until = now + max(self._turn_secs, now - stopped)
        while waiting:
            wake, context = waiting.popleft()
            context.run(wake, self._done)
            if (now := monotonic()) > until:
                self._loop.call_soon(self._move, now)
                return
        self._moving = False


class Stop(_FutureLike):
    """Where one task waits, any number of times, until it is told to go on with the convoy."""

    __slots__ = ("_convoy", "_task")

    def __init__(self, convoy: Convoy) -> None:
        self._loop = convoy._loop
        self._convoy = convoy
        self._task: tuple[_Wake, Context] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        self._asyncio_future_blocking = True
        yield self

    def add_done_callback(self, wake: _Wake, *, context: Context) -> None:
        self._task = wake, context

    def go(self) -> bool:
        """Whether a task was waiting."""
        task, self._task = self._task, None
        if task:
            self._convoy.join(task)
        return task is not None

    def cancel(self, msg: Any = None) -> bool:
        self.go()
        return False
