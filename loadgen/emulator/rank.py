"""Runs one engine model on the event loop's clock."""

import asyncio
from math import inf
from secrets import randbits

from loadgen.emulator.faults import Faults
from loadgen.emulator.generation import Generation
from loadgen.emulator.metrics import RankMetrics
from loadgen.emulator.options import EmulatorOptions
from loadgen.emulator.publisher import Publisher
from loadgen.emulator.wire import AllBlocksCleared, to_wire
from loadgen.engine.engine import Engine
from loadgen.engine.profile import Profile
from loadgen.engine.sequence import Sequence
from policies.keys import chain, root_key

# Routers must treat an engine's hashes as opaque, so these differ from the keys that they make.
_HASH_SEED = 0x5EED
# Tokens go out no more often than this, in real seconds, so that a sped-up fleet stays cheap.
_WRITE_SECS, _SPED_UP_WRITE_SECS = 0.004, 0.02


class Rank:
    def __init__(
        self,
        profile: Profile,
        options: EmulatorOptions,
        faults: Faults,
        metrics: RankMetrics,
        publisher: Publisher | None,
    ) -> None:
        self.engine = Engine(profile, events=publisher is not None and options.prefix_caching)
        self.publisher = publisher
        self.active: dict[Generation, Sequence] = {}
        self._options = options
        self._faults = faults
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._now = 0.0
        """The engine's time, which runs at `time_scale` and stands still in a hang."""
        self._synced = self._written = self._loop.time()
        self._stalled = self._stopped = self._announce_reset = False
        self.follow_faults()

    def submit(self, generation: Generation, received: float) -> None:
        """`received` is the loop's time when the request came."""
        self._catch_up()
        options, words = self._options, generation.words
        if options.instant and not options.prefix_caching and not self._stalled:
            generation.produced = len(words)
            return
        generation.tokens = generation.prompt + b"".join([word.packed for word in words])
        root = root_key(generation.adapter, generation.salt) if options.prefix_caching else randbits(64)
        keys = chain(root ^ _HASH_SEED, generation.tokens, self.engine.profile.block_size)
        sequence = Sequence(keys, generation.prompt_tokens, len(words), generation)
        generation.arrived = self._now
        self.active[generation] = sequence
        self.engine.submit(sequence, self._now, (self._loop.time() - received) * options.time_scale)
        self._tick()

    def abort(self, generation: Generation) -> None:
        """Does nothing if it has finished."""
        if generation in self.active:
            self._catch_up()
        if sequence := self.active.pop(generation, None):
            self.engine.abort(sequence, self._now)
            self._tick()

    def reset(self, *, announce: bool) -> bool:
        """As in vLLM, the event waits for the next step."""
        self._catch_up()
        done = self.engine.reset_cache()
        self._announce_reset |= done and announce
        return done

    def follow_faults(self) -> None:
        stalled = self._stopped or self._faults.hang or self._faults.freeze
        speed = self.engine.profile.speed / self._faults.slowdown
        if (stalled, speed) != (self._stalled, self.engine.speed):
            self._catch_up()
            self._stalled = stalled
            self.engine.set_speed(speed, self._now)
            self._tick()

    def stop(self) -> None:
        """The engine dies, and its requests fail."""
        self._stopped = self._stalled = True
        for generation in self.active:
            generation.failed = True
            generation.changed.set()
        self.active.clear()
        self._tick()

    def refresh_metrics(self) -> None:
        self._catch_up()
        self._reveal()
        self._metrics.show(self.engine.gauges(), self.engine.preemptions)

    def _catch_up(self) -> None:
        real, scale = self._loop.time(), self._options.time_scale
        elapsed, self._synced = real - self._synced, real
        if self._stalled:
            return
        self._now += elapsed * scale
        while self.engine.next_at <= self._now or (self._options.instant and self.engine.next_at < inf):
            self._now = max(self._now, self.engine.next_at)
            self._advance()

    def _advance(self) -> None:
        at, profile = self.engine.next_at, self.engine.profile
        scale = inf if self._options.instant else self._options.time_scale
        started, finished, events = self.engine.advance()
        if self.publisher and (events or (started and self._announce_reset)):
            batch = [
                one for event in events for one in to_wire(event, profile.block_size, profile.state_blocks)
            ]
            cleared, self._announce_reset = self._announce_reset, False
            self.publisher.publish([AllBlocksCleared(), *batch] if cleared else batch)
        for sequence in started:
            generation: Generation = sequence.handle
            generation.cached_tokens = sequence.cached_tokens
            admitted = sequence.admitted or generation.arrived
            queued, prefill = (admitted - generation.arrived) / scale, (at - admitted) / scale
            self._metrics.started(generation, sequence.fetched_tokens, queued, prefill)
            self._produce(generation, 1)
        for sequence in finished:
            generation = sequence.handle
            self.active.pop(generation, None)
            self._produce(generation, sequence.output_tokens)
            decode = at - (sequence.first_token or at)
            self._metrics.finished(generation, (at - generation.arrived) / scale, decode / scale)

    def _produce(self, generation: Generation, tokens: int) -> None:
        if tokens > generation.produced:
            self._metrics.generated(tokens - generation.produced)
            generation.produced = tokens
            if generation.streamed or tokens == len(generation.words):
                generation.changed.set()

    def _reveal(self) -> None:
        self._written = self._synced
        steps = self.engine.steps_by(self._now)
        for generation, sequence in self.active.items():
            if generation.produced:
                self._produce(generation, min(sequence.generated(steps), len(generation.words) - 1))

    def _tick(self) -> None:
        """Catch up, and sleep until the engine next changes or tokens are due."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._catch_up()
        if self._stalled or self.engine.next_at == inf:
            return
        scale = self._options.time_scale
        gap = _WRITE_SECS if scale <= 1 else _SPED_UP_WRITE_SECS
        if self._synced >= self._written + gap:
            self._reveal()
        until_write = max(
            (self.engine.next_step_at(self._now) - self._now) / scale, self._written + gap - self._synced
        )
        # uvloop rounds a shorter delay down to none, which would spin.
        delay = max(min((self.engine.next_at - self._now) / scale, until_write), 0.001)
        self._timer = self._loop.call_later(delay, self._tick)
