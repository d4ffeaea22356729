"""Drives one pool from the event loop: its clock, its wake-ups and the requests that wait on it."""

import asyncio
from time import monotonic

from policies.jobs import Booking, Decision, Job, Outcome
from policies.pool import Pool


class Dispatcher:
    def __init__(self, model: str, pool: Pool) -> None:
        self.model = model
        self.pool = pool
        self._loop = asyncio.get_running_loop()
        self._poked = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None

    async def decide(self, job: Job) -> Decision:
        """Does not suspend unless the job is held. A booking, or a slice's, is the caller's to release."""
        decisions = self.pool.submit(job, monotonic())
        if len(decisions) == 1 and decisions[0].job is job:
            self._set_timer()
            return decisions[0]
        waiter: asyncio.Future[Decision] = self._loop.create_future()
        job.waiter = waiter
        self._deliver(decisions)
        try:
            return await waiter
        except asyncio.CancelledError:
            if job.waiter is waiter:
                job.waiter = None
                self.pool.withdraw(job)
                self.poke()
            elif not waiter.cancelled() and isinstance(booking := waiter.result(), Booking):
                self.release(booking, Outcome.ABANDONED)
            raise

    def first_output(self, booking: Booking) -> None:
        self.pool.first_output(booking, monotonic())
        self.poke()

    def release(self, booking: Booking, outcome: Outcome) -> None:
        self.pool.release(booking, outcome, monotonic())
        booking.job.whole = None  # the job keeps its first slice, and a cycle would keep the prompt for long
        self.poke()

    def poke(self) -> None:
        """Something changed that may free a held job. Changes in one turn of the loop share a poll."""
        if not self._poked and self.pool.held:
            self._poked = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        self._poked = False
        self._deliver(self.pool.poll(monotonic()))

    def _wake(self) -> None:
        self._timer = self._timer_at = None
        self._poll()

    def _deliver(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            job = decision.job.whole or decision.job
            waiter, job.waiter = job.waiter, None
            if not waiter.cancelled():
                waiter.set_result(decision)
            elif isinstance(decision, Booking):
                self.release(decision, Outcome.ABANDONED)
        self._set_timer()

    def _set_timer(self) -> None:
        if (wake_at := self.pool.wake_at) != self._timer_at:
            if self._timer:
                self._timer.cancel()
            # The loop's timers count whole milliseconds, and one that fired early would spin.
            self._timer = (
                None if wake_at is None else self._loop.call_later(wake_at - monotonic() + 0.001, self._wake)
            )
            self._timer_at = wake_at
