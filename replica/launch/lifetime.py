"""What the launchers share about running for good: signals, the order of stopping, and backing off."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]


class StartFailed(Exception):
    """Its message names the cause."""


class Backoff:
    """1, 2, 4 ... 60 s between restarts, and from the beginning again after a good run."""

    def __init__(self) -> None:
        self._delay = 0.0

    def after_run(self, secs: float) -> float:
        self._delay = 1 if secs >= 60 else min(max(2 * self._delay, 1), 60)
        return self._delay


def run_until_stopped(*stages: Sequence[Work], on_hangup: Callable[[], None] | None = None) -> int:
    """Runs everything until a signal or a failure, then cancels stage by stage. Returns the exit status."""
    try:
        asyncio.run(_run(stages, on_hangup))
    except StartFailed as failure:
        log.error("%s", failure)
        return 1
    return 0


async def _run(stages: Sequence[Sequence[Work]], on_hangup: Callable[[], None] | None) -> None:
    stopping = _watch_signals(on_hangup)
    running = [[asyncio.create_task(work) for work in stage] for stage in stages]
    everything = [task for stage in running for task in stage]
    for task in everything:
        task.add_done_callback(
            lambda done: stopping.set() if not done.cancelled() and done.exception() else None
        )
    await stopping.wait()
    for stage in running:
        for task in stage:
            task.cancel()
        await asyncio.gather(*stage, return_exceptions=True)
    for task in everything:
        if not task.cancelled():
            task.result()


def _watch_signals(on_hangup: Callable[[], None] | None) -> asyncio.Event:
    stopping, had_terminal = asyncio.Event(), sys.stderr.isatty()
    first_asked = float("inf")

    def stop(number: int) -> None:
        nonlocal first_asked
        # A wrapper such as make or timeout may pass on a signal that we also got ourselves.
        if time.monotonic() - first_asked > 0.5:
            os._exit(128 + number)  # The guards end the children.
        if not stopping.is_set():
            first_asked = time.monotonic()
            log.info("stopping once the requests in flight are done; ask again to stop at once")
            stopping.set()

    def hang_up() -> None:
        # A closed terminal sends SIGHUP too, and must not leave the GPUs taken.
        if had_terminal and not sys.stderr.isatty():
            stopping.set()
        elif on_hangup:
            on_hangup()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, hang_up)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    return stopping
