"""Routers and replicas in simulated time. It does for each `Pool` what the proxy does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf
from random import Random

from loadgen.engine.blocks import CacheEvent
from loadgen.engine.engine import Engine
from loadgen.engine.profile import Profile
from loadgen.engine.sequence import Sequence
from loadgen.results import REFUSED, Result
from loadgen.sim.clock import Clock
from loadgen.sim.prompts import PiecePrompt
from loadgen.sim.scenario import AddReplica, FleetChange, RemoveReplica, Scenario
from loadgen.workloads.base import Request
from policies.index.updates import Change, Update
from policies.jobs import Booking, Decision, Job, Outcome, Reason, Refusal, Slicing
from policies.pool import Pool
from policies.target import Target

SCRAPE_SECS = 1.0
REPORT_SECS = 0.1
# Between scrapes, counts of streamed tokens may be this old when a pool decides.
_COUNT_SECS = 0.05
# Scrapes and reports pause once the fleet has been idle for this long, since they have nothing new to say.
_QUIET_SECS = 5.0


@dataclass(slots=True, eq=False)
class Call:
    """One attempt at a request. `on_end` gets it back, with a Retry-After if it was refused."""

    request: Request
    prompt: PiecePrompt
    result: Result
    on_end: Callable[[Call, float | None], None]


@dataclass(slots=True, eq=False)
class _Router:
    name: str
    pool: Pool
    wake_at: float | None = None


@dataclass(slots=True, eq=False)
class _Replica:
    engine: Engine
    targets: dict[_Router, Target]
    listed: bool = True
    wake_at: float = inf
    streams: dict[Sequence, Booking] = field(default_factory=dict)
    """Streamed requests that have begun."""


class Fleet:
    def __init__(self, scenario: Scenario, clock: Clock) -> None:
        self._scenario = scenario
        self._clock = clock
        self._random, self._replies = Random(scenario.seed), Random("replies")
        self._routers = [
            _Router(f"router-{n}", Pool(scenario.policy, replace(scenario.tuning), scenario.seed + n))
            for n in range(scenario.routers)
        ]
        self._replicas: list[_Replica] = []
        self._by_target: dict[Target, _Replica] = {}
        self._news: deque[tuple[float, _Replica, Update]] = deque()
        self._open = 0
        self._last_end = self._counted_at = 0.0
        self._scraping = self._reporting = False
        for profile in scenario.profiles:
            self._add(profile)
        for change in scenario.changes:
            clock.at(change.at, self._change, change)

    def send(self, call: Call) -> None:
        now, request = self._clock.now, call.request
        self._open += 1
        if not self._scraping:
            self._scraping = True
            self._clock.at(now + SCRAPE_SECS, self._scrape, None)
        if not self._reporting and len(self._routers) > 1:
            self._reporting = True
            self._clock.at(now + REPORT_SECS, self._report, None)
        router = self._random.choice(self._routers)
        job = Job(
            call.prompt, now, request.streamed, tenant=request.tenant, session=request.session, waiter=call
        )
        job.slicing = Slicing(call.prompt.length)
        self._submit(router, job)

    def _submit(self, router: _Router, job: Job) -> None:
        self._catch_up()
        self._act(router, router.pool.submit(job, self._clock.now))

    def _add(self, profile: Profile) -> None:
        scenario = self._scenario
        if scenario.block_size and not profile.hybrid:
            profile = profile.with_block_size(scenario.block_size)
        url = f"replica-{len(self._replicas)}"
        targets = {router: Target(url, max_length=profile.longest) for router in self._routers}
        replica = _Replica(Engine(profile, events=scenario.events), targets)
        self._replicas.append(replica)
        for router, target in targets.items():
            target.cache.configure(profile.block_size, profile.capacity, hybrid=profile.hybrid)
            if scenario.events:
                target.cache.apply(Update(reset=True, layout=profile.layout, complete=True))
            self._by_target[target] = replica
            router.pool.add(target, self._clock.now)

    def _change(self, change: FleetChange) -> None:
        if isinstance(change, AddReplica):
            self._add(change.profile or self._scenario.profiles[0])
        elif isinstance(change, RemoveReplica):
            self._replicas[change.replica].listed = False
            for router, target in self._replicas[change.replica].targets.items():
                router.pool.remove(target)
        else:
            replica = self._replicas[change.replica]
            replica.engine.set_speed(replica.engine.profile.speed * change.speed, self._clock.now)
            self._follow(replica)
        self._poll()

    def _act(self, router: _Router, decisions: list[Decision]) -> None:
        for decision in decisions:
            if isinstance(decision, Refusal):
                call: Call = decision.job.waiter
                call.result.held = self._clock.now - decision.job.arrived
                if decision.reason is Reason.NO_TARGET:
                    self._end(call, "no_replica")
                else:
                    self._end(call, REFUSED, decision.retry_after)
            elif decision.job.whole:
                self._compute(router, decision)
            else:
                self._dispatch(router, decision)
        wake_at = router.pool.wake_at
        if wake_at is not None and (router.wake_at is None or wake_at < router.wake_at):
            # Time must move on, even if a pool asks to be woken at once.
            router.wake_at = max(wake_at, self._clock.now + 1e-6)
            self._clock.at(router.wake_at, self._wake_router, router)

    def _dispatch(self, router: _Router, booking: Booking) -> None:
        now, replica = self._clock.now, self._by_target[booking.target]
        call: Call = booking.job.waiter
        call.result.held, call.result.replica = now - booking.job.arrived, booking.target.name
        prompt, output_tokens = call.prompt, max(call.request.output_tokens, 1)
        profile = replica.engine.profile
        if not prompt.length or prompt.length + output_tokens > profile.longest:
            self._clock.at(now + profile.timing.intake, self._reject, (router, booking))
            return
        keys = prompt.keys_with_output(profile.block_size, output_tokens, self._replies)
        replica.engine.submit(Sequence(keys, prompt.length, output_tokens, (router, booking)), now)
        self._follow(replica)

    def _compute(self, router: _Router, booking: Booking) -> None:
        """A prompt of the router's own, for one output token."""
        replica, prompt = self._by_target[booking.target], booking.job.prompt
        keys = prompt.keys(replica.engine.profile.block_size)[:]
        replica.engine.submit(Sequence(keys, prompt.length, 1, (router, booking)), self._clock.now)
        self._follow(replica)

    def _reject(self, sent: tuple[_Router, Booking]) -> None:
        router, booking = sent
        router.pool.release(booking, Outcome.REJECTED, self._clock.now)
        self._end(booking.job.waiter, "too_long" if booking.job.prompt.length else "empty_prompt")
        self._poll()

    def _end(self, call: Call, error: str | None = None, retry_after: float | None = None) -> None:
        self._open -= 1
        self._last_end = call.result.ended = self._clock.now
        call.result.error = error
        call.on_end(call, retry_after)

    def _follow(self, replica: _Replica) -> None:
        if replica.engine.next_at < replica.wake_at:
            replica.wake_at = replica.engine.next_at
            self._clock.at(replica.wake_at, self._advance, replica)

    def _advance(self, replica: _Replica) -> None:
        now, engine = self._clock.now, replica.engine
        if replica.wake_at > now:
            return
        replica.wake_at = inf
        started, finished, events = engine.advance()
        self._follow(replica)
        if events:
            update = Update(_changes(events, engine.profile.state_blocks))
            self._news.append((now + self._scenario.event_delay, replica, update))
        if not started and not finished:
            return
        self._hear_news()
        for sequence in started:
            router, booking = sequence.handle
            if booking.job.streamed:
                replica.streams[sequence] = booking
                booking.output_tokens = 1
                router.pool.first_output(booking, now)
        for sequence in finished:
            replica.streams.pop(sequence, None)
            self._finish(sequence)
        self._poll()

    def _finish(self, sequence: Sequence) -> None:
        router, booking = sequence.handle
        job, booking.cached_tokens = booking.job, sequence.cached_tokens
        if job.whole:
            booking.output_tokens = 0
            router.pool.release(booking, Outcome.SERVED, self._clock.now)
            self._submit(router, job.whole)
            return
        call: Call = job.waiter
        booking.output_tokens = call.result.output_tokens = sequence.output_tokens
        call.result.cached_tokens = ((job.slicing and job.slicing.first) or booking).cached_tokens
        call.result.first_token = sequence.first_token if booking.job.streamed else None
        router.pool.release(booking, Outcome.SERVED, self._clock.now)
        self._end(call)

    def _hear_news(self) -> None:
        news, now = self._news, self._clock.now
        while news and news[0][0] <= now:
            _, replica, update = news.popleft()
            for target in replica.targets.values():
                target.cache.apply(update)

    def _catch_up(self, stale_after: float = _COUNT_SECS) -> None:
        """Events and streamed tokens reach a pool only when it is about to look, which is much cheaper."""
        self._hear_news()
        now = self._clock.now
        if now - self._counted_at <= stale_after:
            return
        self._counted_at = now
        for replica in self._replicas:
            if replica.streams:
                steps = replica.engine.steps_by(now)
                for sequence, booking in replica.streams.items():
                    booking.output_tokens = sequence.generated(steps)

    def _poll(self) -> None:
        for router in self._routers:
            if router.pool.held:
                self._catch_up()
                self._act(router, router.pool.poll(self._clock.now))

    def _wake_router(self, router: _Router) -> None:
        now = self._clock.now
        if router.wake_at is None or router.wake_at > now:
            return
        router.wake_at = None
        due = router.pool.wake_at is not None and router.pool.wake_at <= now
        if due:
            self._catch_up()
        self._act(router, router.pool.poll(now) if due else [])

    def _active(self) -> bool:
        return self._open > 0 or self._clock.now < self._last_end + _QUIET_SECS

    def _scrape(self, _: None) -> None:
        now = self._clock.now
        self._catch_up(0.0)
        for replica in self._replicas:
            if replica.listed:
                gauges = replica.engine.gauges()
                for router, target in replica.targets.items():
                    router.pool.observe(target, gauges, now)
        self._poll()
        self._scraping = self._active()
        if self._scraping:
            self._clock.at(now + SCRAPE_SECS, self._scrape, None)

    def _report(self, _: None) -> None:
        now = self._clock.now
        self._catch_up()
        for router in self._routers:
            report = router.pool.report(now)
            for other in self._routers:
                if other is not router:
                    other.pool.hear(router.name, report, now)
        self._poll()
        self._reporting = self._active()
        if self._reporting:
            self._clock.at(now + REPORT_SECS, self._report, None)


def _changes(events: list[CacheEvent], state_groups: int) -> list[Change]:
    """What a publisher would make of a batch. The groups are those of `Profile.layout`."""
    return [
        Change(group, event.tier, event.stored, event.changed)
        for event in events
        if event.changed
        for group in (range(state_groups) if event.state else (state_groups,))
    ]
