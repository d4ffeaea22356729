"""Waiting for a condition instead of for a time."""

import asyncio
import inspect
import time

import httpx

# What a check raises while its subject is still starting.
NOT_YET = (AssertionError, OSError, httpx.TransportError)


def eventually(check, timeout=30.0, interval=0.05):
    """Calls `check` until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if outcome := check():
                return outcome
        except NOT_YET as error:
            outcome = error
        _give_up_after(deadline, check, outcome)
        time.sleep(interval)


async def eventually_async(check, timeout=30.0, interval=0.05):
    """Like `eventually`, but lets the event loop run. `check` may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            outcome = check()
            if outcome := await outcome if inspect.isawaitable(outcome) else outcome:
                return outcome
        except NOT_YET as error:
            outcome = error
        _give_up_after(deadline, check, outcome)
        await asyncio.sleep(interval)


def _give_up_after(deadline, check, outcome):
    if time.monotonic() > deadline:
        cause = outcome if isinstance(outcome, Exception) else None
        raise AssertionError(f"timed out waiting for {check}; it last gave {outcome!r}") from cause
