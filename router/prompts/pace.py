"""How reading shares the event loop: in short slices, and not at all for work that cannot be sliced."""

from collections.abc import Generator
from math import inf
from time import monotonic
from types import coroutine

from router.http.convoy import Convoy

SLICE_SECS = 0.002


class TooHeavyError(Exception):
    """This would hold the event loop for too long, so it belongs in the helper process."""


class UnfinishedError(TooHeavyError):
    """The work ran out of time, but kept what it had done: another try will get further."""


@coroutine
def next_turn() -> Generator[None]:
    """`asyncio.sleep(0)` at half the cost."""
    yield


class Pace:
    __slots__ = ("_convoy", "deadline", "on_loop", "until")

    def __init__(self, secs: float | None, convoy: Convoy | None = None) -> None:
        """`secs` is None in the helper, where nothing else waits and an alarm keeps the time."""
        self.on_loop = secs is not None
        self._convoy = convoy
        now = monotonic()
        self.until = inf if secs is None else now + SLICE_SECS
        """Past this, the work is due to `pause`."""
        self.deadline = inf if secs is None else now + secs

    def limit(self, size: int, most: int) -> None:
        if size > most:
            self.give_up()

    def give_up(self) -> None:
        """Unless this is the helper, which has nobody to leave it to."""
        if self.on_loop:
            raise TooHeavyError

    async def next_phase(self) -> None:
        """A convoy sees to the loop's turns itself."""
        if self._convoy and self._convoy.waiting:
            await self._convoy.next_phase()
            self.until = monotonic() + SLICE_SECS
        elif monotonic() > self.until:
            await self.pause()

    async def pause(self) -> None:
        await next_turn()
        now = monotonic()
        if now > self.deadline:
            raise TimeoutError
        self.until = now + SLICE_SECS
