"""Lets the requests that came together take each phase together, within one turn of the event loop.

A request runs more code than a CPU's caches and branch predictors hold, but a phase of it does not. So a
phase costs much less when it runs for several requests in a row. Nobody waits for company.

Yielding to the loop would not do: it reads the sockets after each turn, which scatters a group over all the
phases. And waking an `asyncio.Task` costs most of what a phase saves. So a connection's coroutine is run by
a `Rider`, which uses asyncio's hooks for tasks of other kinds.
"""

import asyncio
from asyncio import _enter_task, _leave_task
from collections import deque
from collections.abc import Awaitable, Coroutine, Generator
from math import inf
from time import monotonic
from typing import Any, cast


class _Yields:
    """Yields these when awaited, with no Python frame of its own."""

    __slots__ = ("__await__",)

    @classmethod
    def of(cls, *values: object) -> Awaitable[None]:
        self = cls()
        self.__await__ = values.__iter__  # type: ignore[attr-defined]
        return cast(Awaitable[None], self)


_AT_ONCE = _Yields.of()


class Convoy:
    __slots__ = ("_in_line", "_moving", "_turn_secs", "loop", "waiting")

    def __init__(self, turn_secs: float = inf) -> None:
        """After `turn_secs` the loop gets a turn, and the rest go on after it."""
        self._turn_secs = turn_secs
        self._moving = False
        self.loop = asyncio.get_running_loop()
        self.waiting: deque[Rider] = deque()
        self._in_line = _Yields.of(self.waiting)

    def next_phase(self) -> Awaitable[None]:
        """A rider goes on once the others have caught up: at once, if there are none."""
        return self._in_line if self.waiting else _AT_ONCE

    def join(self, rider: Rider) -> None:
        self.waiting.append(rider)
        if not self._moving:
            self._moving = True
            self.loop.call_soon(self._move)

    def _move(self, stopped: float = inf) -> None:
        """It goes on for as long as it has stood, or all in it would share the time of one other task."""
        waiting, now = self.waiting, monotonic()
        until = now + max(self._turn_secs, now - stopped)
        while waiting:
            waiting.popleft().step()
            if (now := monotonic()) > until:
                self.loop.call_soon(self._move, now)
                return
        self._moving = False


class Stop:
    """Where one rider waits, any number of times, until it is told to go on with the convoy."""

    __slots__ = ("_convoy", "rider")

    def __init__(self, convoy: Convoy) -> None:
        self._convoy = convoy
        self.rider: Rider | None = None

    def __await__(self) -> Generator[Stop]:
        return iter((self,))  # type: ignore[return-value]  # cheaper than a generator

    def go(self) -> bool:
        """Whether a rider was waiting."""
        rider, self.rider = self.rider, None
        if rider is None:
            return False
        self._convoy.join(rider)
        return True

    def cancel(self) -> bool:
        """Refused, so that the rider raises the cancellation itself when it is woken."""
        self.go()
        return False


class Rider:
    """Enough of a task for futures, timeouts and cancellation. It has no result, and no context variables."""

    __slots__ = ("_awaited", "_cancels", "_coroutine", "_interrupted", "_loop")

    def __init__(self, coroutine: Coroutine[Any, Any, None], convoy: Convoy) -> None:
        self._coroutine, self._loop = coroutine, convoy.loop
        self._awaited: asyncio.Future[Any] | Stop | None = None
        self._cancels = 0
        self._interrupted = False
        convoy.join(self)

    def step(self: Any, woken_by: object = None) -> None:
        """Runs the coroutine until it next waits."""
        loop, self._awaited = self._loop, None
        _enter_task(loop, self)
        try:
            awaited = self._interrupt() if self._interrupted else self._coroutine.send(None)
        except StopIteration, asyncio.CancelledError:
            return
        except Exception as error:
            loop.call_exception_handler({"message": "a rider failed", "exception": error})
            return
        finally:
            _leave_task(loop, self)
        if type(awaited) is deque:
            awaited.append(self)
        elif type(awaited) is Stop:
            self._awaited, awaited.rider = awaited, self
        elif awaited is None:
            loop.call_soon(self.step)
        else:
            self._awaited, awaited._asyncio_future_blocking = awaited, False
            awaited.add_done_callback(self.step)

    def cancel(self, msg: object = None) -> None:
        """Only others may call it."""
        self._cancels += 1
        if self._awaited is None or not self._awaited.cancel():
            self._interrupted = True

    def cancelling(self) -> int:
        return self._cancels

    def uncancel(self) -> int:
        self._cancels -= 1
        return self._cancels

    def _interrupt(self) -> Any:
        self._interrupted = False
        return self._coroutine.throw(asyncio.CancelledError())
