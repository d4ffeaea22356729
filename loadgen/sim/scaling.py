"""A simulated fleet whose routers scale it as the real ones do."""

from collections import Counter
from dataclasses import replace

from loadgen.engine.sequence import Sequence
from loadgen.sim.clock import Clock
from loadgen.sim.fleet import Call, Fleet, _Router
from loadgen.sim.scenario import FleetChange, RemoveReplica, Scenario
from policies.jobs import WARM_UP, Booking, Outcome
from policies.keys import Prompt
from policies.scaling.scaler import TICK_SECS, Scaler
from policies.scaling.worth import APPRAISE_SECS, losses
from policies.scheduler.slices import Head


def _cut(prompt: Prompt, adapter: str | None, tokens: int) -> Prompt:
    return Head(prompt, tokens)


class ScaledFleet(Fleet):
    """Whichever replica a scenario says to remove, the one that was lately worth least goes."""

    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        super().__init__(scenario, clock)
        self.scalers = {router: Scaler(router.pool, _cut) for router in self._routers}
        self.warmed_tokens = 0
        self.desired: list[tuple[float, list[int | None]]] = []
        """Each change of what the routers ask for."""
        self._worth: Counter[str] = Counter()
        self._ticking = False
        for change in scenario.changes:
            if isinstance(change, RemoveReplica):
                clock.at(change.at - APPRAISE_SECS, self._appraise, None)

    def send(self, call: Call) -> None:
        if not self._ticking:
            self._tick(None)
        super().send(call)

    def _tick(self, _: None) -> None:
        now = self._clock.now
        self._hear_news()
        for router, scaler in self.scalers.items():
            self._warm(router, scaler.tick(now))
        desired = [scaler.demand.desired for scaler in self.scalers.values()]
        if not self.desired or self.desired[-1][1] != desired:
            self.desired.append((now, desired))
        self._ticking = not self._ticking or self._active()
        if self._ticking:
            self._clock.at(now + TICK_SECS, self._tick, None)

    def _appraise(self, _: None) -> None:
        router, scaler = next(iter(self.scalers.items()))
        self._worth = Counter()
        for target, seconds in losses(router.pool, scaler.prefixes, self._clock.now):
            self._worth[target.url] += round(seconds * 1000)

    def _change(self, change: FleetChange) -> None:
        if isinstance(change, RemoveReplica):
            urls = {n: r.targets[self._routers[0]].url for n, r in enumerate(self._replicas) if r.listed}
            change = replace(change, replica=min(urls, key=lambda number: self._worth[urls[number]]))
        super()._change(change)

    def _warm(self, router: _Router, bookings: list[Booking]) -> None:
        for booking in bookings:
            self._compute(router, booking)

    def _finish(self, sequence: Sequence) -> None:
        router, booking = sequence.handle
        warming = self.scalers[router].warming
        if booking.job.tenant != WARM_UP or booking.job.whole or warming is None:
            return super()._finish(sequence)
        self.warmed_tokens += sequence.prompt_tokens - sequence.cached_tokens
        booking.output_tokens = 0
        warming.ended(booking, Outcome.SERVED, self._clock.now)
        self._poll()
        return self._warm(router, warming.poll(self._clock.now))
