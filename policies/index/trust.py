"""Whether a target's events can be believed, judged by what the replica itself reports.

Two things can be wrong, and each needs lasting evidence:
- Events miss what we know was computed. Placements already answer for each such prompt; the alarm says why.
- Events claim what the replica no longer has. Then what they said is dropped, and they start afresh.
A hit that was evicted while its request queued is no evidence: the view rules those out first.
"""

from collections import deque
from enum import Enum

PLACEMENTS = 16
UNANNOUNCED = 10
"""Of the last `PLACEMENTS`, to raise the alarm."""
HITS = 8
MISSED = 4
"""Of the last `HITS` expected hits, to raise the alarm."""
RECOVERED = 8
"""Agreements in a row that end an alarm."""
COUNTER_REQUESTS = 8
"""Expected hits that make one comparison with the replica's counters."""
RESYNC_SECS = 30.0


class Cause(Enum):
    WRONG_TOKENS = "wrong_tokens"
    LOST_EVENTS = "lost_events"
    SILENT_RESET = "silent_reset"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Cause.WRONG_TOKENS: "its events do not name the prompts sent to it: "
    "check that the router has the replica's tokenizer and chat template",
    Cause.LOST_EVENTS: "some of its cache events did not arrive",
    Cause.SILENT_RESET: "it lost its cache and sent no event to say so",
}


class Trust:
    def __init__(self) -> None:
        self.score = 1.0
        """The recent share of checks that agreed."""
        self.cause: Cause | None = None
        """Why events are in doubt now."""
        self.alarms = dict.fromkeys(Cause, 0)
        self.agreed = 0
        self.stale_since = 0.0
        """When the misses that are being weighed began."""
        self._blind = False
        """Whether the alarm is that events miss what is computed."""
        self._resync = False
        self._resynced = -RESYNC_SECS
        self._streak = 0
        self._placements: deque[Cause | None] = deque(maxlen=PLACEMENTS)
        self._hits: deque[Cause | None] = deque(maxlen=HITS)
        self.window = 0
        """Counts the comparisons with the replica's counters."""
        self._counter: float | None = None
        self._expected = self._requests = self._short_windows = 0

    def take_resync(self) -> bool:
        """True once for each request to reload the target's events."""
        wanted, self._resync = self._resync, False
        return wanted

    def restart(self) -> None:
        """The index was replaced, so evidence against the old one is void."""
        self._hits.clear()
        self._short_windows = 0
        self._open_window(None)

    def announced(self) -> None:
        """Events named a new prompt that we placed."""
        self._placements.append(None)
        self._agree(recovering=True)

    def unannounced(self, others_stored: bool, now: float) -> None:
        """They did not, in time; `others_stored` if they named other blocks meanwhile."""
        self._placements.append(Cause.WRONG_TOKENS if others_stored else Cause.LOST_EVENTS)
        self._disagree()
        if not self._blind and len(self._placements) - self._placements.count(None) >= UNANNOUNCED:
            self._blind = True
            # With a wrong tokenizer the replica stores something for nearly every prompt.
            wrong = self._placements.count(Cause.WRONG_TOKENS) > 3 * self._placements.count(Cause.LOST_EVENTS)
            self._alarm(Cause.WRONG_TOKENS if wrong else Cause.LOST_EVENTS, now)

    def hit(self) -> None:
        self._hits.append(None)
        self._agree(recovering=not self._blind)

    def missed(self, wholly: bool, now: float) -> bool:
        """An expected hit fell short for no known reason. True if the index is now held to be stale."""
        if not any(self._hits):
            self.stale_since = now
        self._hits.append(Cause.SILENT_RESET if wholly else Cause.LOST_EVENTS)
        self._disagree()
        if len(self._hits) - self._hits.count(None) < MISSED:
            return False
        reset = self._hits.count(Cause.SILENT_RESET) >= self._hits.count(Cause.LOST_EVENTS)
        self._alarm(Cause.SILENT_RESET if reset else Cause.LOST_EVENTS, now)
        return True

    def expect(self, tokens: int, window: int) -> None:
        """A request placed in `window` has run, and should have added `tokens` to the hit counter."""
        if window == self.window:
            self._expected += tokens
            self._requests += 1

    def counted(self, hit_tokens: float, now: float) -> bool:
        """Take the replica's hit counter. True if the index is now held to be stale.

        Only requests that began and ran between two readings are expected, and other traffic can only add
        hits, so a sound index never expects more than was counted.
        """
        if self._counter is None or hit_tokens < self._counter:
            self._open_window(hit_tokens)
        if self._requests < COUNTER_REQUESTS or self._counter is None:
            return False
        share = (hit_tokens - self._counter) / self._expected
        self._open_window(hit_tokens)
        if share >= 0.6:
            self._short_windows = 0
            self._agree(recovering=not self._blind)
            return False
        self._disagree()
        self._short_windows += 1
        if self._short_windows < 2:
            self.stale_since = self.stale_since if any(self._hits) else now
            return False
        self._alarm(Cause.SILENT_RESET if share < 0.25 else Cause.LOST_EVENTS, now)
        return True

    def _open_window(self, counter: float | None) -> None:
        self.window += 1
        self._counter = counter
        self._expected = self._requests = 0

    def _agree(self, recovering: bool) -> None:
        self.agreed += 1
        self.score += (1 - self.score) / 16
        self._streak += recovering
        if self.cause and self._streak >= RECOVERED:
            self.cause, self._blind = None, False
            self._placements.clear()

    def _disagree(self) -> None:
        self.score -= self.score / 16
        self._streak = 0

    def _alarm(self, cause: Cause, now: float) -> None:
        self.cause = cause
        self.alarms[cause] += 1
        # Reloading cannot mend a tokenizer, and after a silent reset it would bring the stale blocks back.
        if cause is Cause.LOST_EVENTS and now - self._resynced >= RESYNC_SECS:
            self._resync, self._resynced = True, now
