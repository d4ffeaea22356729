"""The latency targets, and how hard the pool finds it to meet them."""

from math import exp, inf

from policies.fleet import Fleet
from policies.jobs import Booking

STEPS_PER_TOKEN = 7
"""The default time per token, in steps of an empty engine. A batch that fills it wastes only a seventh."""
LEAST_TPOT_SECS = 0.01
TOKENS_PER_TTFT = 50
SHORTEST_REPLY = 20
"""Shorter replies get the time of this many tokens."""

CALM, STRAINED = 0.055, 0.09
"""Shares of requests that miss a target: pressure is 0 up to the first, and 1 from the second."""
MOST_HOPELESS = 0.035
"""Prompts too long to be in time on an idle engine count towards that share only so far."""
MOST_MISSED = 0.25
MEMORY_REQUESTS = 200
MEMORY_SECS = 600.0
REFRESH_SECS = 0.01


class Goals:
    def __init__(self, fleet: Fleet) -> None:
        self._tuning, self._speeds = fleet.tuning, fleet.speeds
        self._missed = self._hopeless = 0.0
        self._faded_at = self._refreshed_at = -inf
        self.pressure = 0.0
        """From 0, where latency alone counts, to 1, where jobs give way to keep others within the targets."""
        self.queued = 0.0
        """Held jobs for each target."""
        self.refresh(-inf)

    def refresh(self, now: float) -> None:
        if now < self._refreshed_at + REFRESH_SECS:
            return
        tuning, self._refreshed_at = self._tuning, now
        usual = max(STEPS_PER_TOKEN * self._speeds.empty_step, LEAST_TPOT_SECS)
        self.tpot = tuning.tpot_target_secs or usual
        self.ttft = tuning.ttft_target_secs or TOKENS_PER_TTFT * usual
        if now > self._faded_at + 1:
            self._missed *= exp((self._faded_at - now) / MEMORY_SECS)
            self._faded_at = now
            share = self._missed + min(self._hopeless, MOST_HOPELESS)
            self.pressure = max(0.0, min(1.0, (share - CALM) / (STRAINED - CALM)))

    def judge(self, booking: Booking, tokens: int, now: float) -> None:
        """Count a reply that has ended. One that was not streamed shows only its total time."""
        arrived, began = booking.job.arrived, booking.first_output
        decoding = self.tpot * max(tokens, SHORTEST_REPLY)
        if began is None:
            self.count(missed=now - arrived > self.ttft + decoding)
        else:
            self.count(missed=began - arrived > self.ttft or now - began > decoding)

    def count(self, *, missed: bool = False, hopeless: bool = False) -> None:
        """Take one request's fate."""
        if not missed or self._missed < MOST_MISSED:
            self._missed += (missed - self._missed) / MEMORY_REQUESTS
        self._hopeless += (hopeless - self._hopeless) / MEMORY_REQUESTS
