"""Three judgements of a replica, each from values and a time alone.

`Health` reads probes, and sees a process that is dead or frozen. `Watchdog` sees an engine that has
stopped working although its server answers. `Breaker` sees one that fails what others can serve.
Each is quick to doubt, which only steers new work away, and slow to condemn, which moves requests.
"""

from enum import IntEnum
from math import inf

FROZEN_SECS = 12.0
ASK_SECS = 2.0
DOUBT_SECS = 3.0
HUNG_SECS = 15.0
PAROLE_SECS = 30.0
BREAKER_STRIKES = 3
BREAKER_SECS = 10.0


class Standing(IntEnum):
    GOOD = 0
    DOUBTFUL = 1  # gets work only if no replica is in good standing
    DOWN = 2


class Health:
    def __init__(self) -> None:
        self.standing = Standing.DOWN
        self.reason = "not probed yet"
        self.died = -inf
        """When it was last found dead."""
        self.silent_since = inf

    def passed(self) -> None:
        self.standing, self.reason, self.silent_since = Standing.GOOD, "", inf

    def failed(self, reason: str, now: float) -> None:
        """It refused a connection, or said itself that it is unwell."""
        self.standing, self.reason, self.died, self.silent_since = Standing.DOWN, reason, now, inf

    def timed_out(self, now: float) -> None:
        self.silent_since = min(self.silent_since, now)
        self.reason = "not answering"
        self.standing = Standing.DOWN if self.frozen(now) else max(self.standing, Standing.DOUBTFUL)

    def frozen(self, now: float) -> bool:
        return now - self.silent_since >= FROZEN_SECS


class Watchdog:
    """Times the silence of an engine that has work: no output, no event and no counter moving.

    A long prefill is silent too, so each limit grows by the time that the work in hand should take.
    """

    def __init__(self) -> None:
        self.standing = Standing.GOOD
        self.heard = -inf
        self._pulse: object = None
        self.silent_since = inf

    def alive(self, now: float) -> None:
        self.standing, self.heard, self.silent_since = Standing.GOOD, now, inf

    def feel(self, pulse: object, has_work: bool, now: float) -> None:
        """`pulse` is anything that changes when the engine works."""
        if pulse != self._pulse:
            self._pulse = pulse
            self.alive(now)
        if has_work:
            self.silent_since = min(self.silent_since, now)

    def silence(self, now: float) -> float:
        return max(0.0, now - self.silent_since)

    def judge(self, step_secs: float, prefill_secs: float, now: float) -> None:
        """Both times are generous: for the step that is due, and for a whole prefill."""
        if self.silence(now) >= max(HUNG_SECS, prefill_secs):
            self.standing = Standing.DOWN
        elif self.silence(now) >= DOUBT_SECS + step_secs:
            self.standing = max(self.standing, Standing.DOUBTFUL)

    def cannot_ask(self, has_counters: bool, has_work: bool, now: float) -> None:
        """The engine will not run our test request. Without counters either, its silence proves nothing."""
        cleared = self.standing is Standing.GOOD or self.silence(now) > HUNG_SECS + PAROLE_SECS
        if not has_counters or (cleared and not has_work):
            self.standing, self.silent_since = Standing.GOOD, inf


class Breaker:
    """Counts only failures that another replica then served, so a bad request blames nobody."""

    def __init__(self) -> None:
        self.strikes = 0
        self._open_until = -inf

    def blame(self, now: float) -> None:
        self.strikes += 1
        if self.strikes >= BREAKER_STRIKES:
            self._open_until = now + BREAKER_SECS

    def standing(self, now: float) -> Standing:
        return (
            Standing.DOUBTFUL if self.strikes >= BREAKER_STRIKES and now < self._open_until else Standing.GOOD
        )
