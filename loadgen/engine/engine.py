"""vLLM's scheduler as a model: continuous batching, chunked prefill, admission and preemption.

A driver calls `submit` and `abort` as requests come and go, and `advance` at `next_at`.

Each step gives every decoding sequence a token, then continues prompts, then admits from the head of
the queue while the whole prompt fits. With no block left for a running sequence, the newest is
preempted. Under asynchronous scheduling a step is planned when the one before it starts, so it has
not seen what arrived since. Steps that only decode are taken many at a time, in closed form.
"""

from collections import deque
from heapq import heappop, heappush
from math import inf, sqrt
from typing import NamedTuple

from loadgen.engine.blocks import CacheEvent
from loadgen.engine.cache import Cache
from loadgen.engine.profile import Profile
from loadgen.engine.sequence import Phase, Sequence
from policies.target import Gauges

# Sums of floats may fall just short of the time that they were solved for.
_SLACK = 1e-9


class Progress(NamedTuple):
    started: list[Sequence]
    """Those that gave their first token."""
    finished: list[Sequence]
    events: list[CacheEvent]
    """One published batch, if not empty."""


class Engine:
    def __init__(self, profile: Profile, *, events: bool = True) -> None:
        self.profile = profile
        self.speed = profile.speed
        self.next_at = inf
        self.preemptions = 0
        self.running: dict[Sequence, None] = {}
        self._log: list[CacheEvent] = []
        self._logging = events
        self.cache = Cache(profile, self._log if events else None)

        self._arriving: deque[Sequence] = deque()
        self._waiting: deque[Sequence] = deque()
        self._fetching: deque[Sequence] = deque()
        self._prefilling: list[Sequence] = []
        self._aborted: list[Sequence] = []
        self._turns = 0
        self._link_free_at = self._launched_at = 0.0

        self._steps = 0
        self._decoding = 0
        self._offsets = 0
        """The sum of the decoding sequences' `offset`s."""
        self._finishes: list[tuple[int, int, Sequence]] = []
        """(step, turn, sequence). An entry is stale once the sequence has another turn."""
        self._growth: list[tuple[int, int, Sequence]] = []
        """The same, for the step that needs a sequence's next block."""

        # The plan: `_count` steps from `_start`, the first taking `_first` and each next `_rise` more.
        self._start = self._first = self._rise = 0.0
        self._count = 0
        self._chunks: list[tuple[Sequence, int]] = []

    def submit(self, sequence: Sequence, now: float, spent: float = 0.0) -> None:
        """It needs a prompt and an output, which together are at most `profile.longest`.

        `spent` is the time that the driver has already taken to read it.
        """
        timing = self.profile.timing
        sequence.ready = now + max(timing.intake + timing.intake_token * sequence.prompt_tokens - spent, 0)
        if self._arriving:
            sequence.ready = max(sequence.ready, self._arriving[-1].ready)
        self._arriving.append(sequence)
        if not self._count:
            self.next_at = min(self.next_at, sequence.ready)
        elif not self._waiting:
            self._stop_for(sequence.ready)

    def abort(self, sequence: Sequence, now: float) -> None:
        """It ends with the step in progress."""
        self._aborted.append(sequence)
        self._plan_again(now)

    def set_speed(self, speed: float, now: float) -> None:
        """It applies from the next step."""
        self.speed = speed
        self._plan_again(now)

    def advance(self) -> Progress:
        """Move to `next_at`."""
        now = seen = self.next_at
        progress = Progress([], [], [])
        stepped = self._count > 0
        if stepped:
            if self.profile.async_scheduling:
                seen = self._end_of(self._count - 1)
            self._complete(now, progress)
        while self._aborted:
            self._drop(self._aborted.pop())
        self._plan(now, seen)
        if not self._count and seen < now:
            self._plan(now, now)
        if stepped and self._log:
            progress.events.extend(self._log)
            self._log.clear()
        return progress

    def steps_by(self, now: float) -> int:
        """Steps done by `now`, which is no later than `next_at`."""
        return self._steps + (self._done_by(now) if self._count > 1 else 0)

    def next_step_at(self, now: float) -> float:
        """When the step in progress ends, which may be before `next_at`."""
        return min(self._end_of(self._done_by(now) + 1), self.next_at) if self._count else self.next_at

    def gauges(self) -> Gauges:
        gpu = self.cache.gpu
        waiting = len(self._waiting) + len(self._fetching)
        return Gauges(len(self.running), waiting, 1 - gpu.available / gpu.capacity)

    def reset_cache(self) -> bool:
        """Forget everything, with no event. Refused while any block is in use."""
        if self.running or self._fetching:
            return False
        self._log.clear()
        self.cache = Cache(self.profile, self._log if self._logging else None)
        return True

    def _end_of(self, steps: int) -> float:
        return self._start + steps * (self._first + self._rise * (steps - 1) / 2)

    def _done_by(self, time: float) -> int:
        elapsed, slope = max(time - self._start, 0.0) + _SLACK, self._first - self._rise / 2
        return min(int(2 * elapsed / (slope + sqrt(slope * slope + 2 * self._rise * elapsed))), self._count)

    def _stop_after(self, steps: int) -> None:
        self._count = min(self._count, steps)
        self.next_at = self._end_of(self._count)

    def _plan_again(self, now: float) -> None:
        if self._count:
            self._stop_after(self._done_by(now) + 1)
        else:
            self.next_at = min(self.next_at, now)

    def _stop_for(self, ready: float) -> None:
        """End the plan where the scheduler first sees something that becomes ready then."""
        if self._count > 1:
            late = self.profile.async_scheduling and ready > self._start
            self._stop_after(self._done_by(ready - 2 * _SLACK) + 1 + late)

    def _complete(self, now: float, progress: Progress) -> None:
        self._steps += self._count
        if self._count > 1:
            self._grow(self._steps - 1)
        self._count = 0
        for sequence, end in self._chunks:
            sequence.computed = end
            if end == sequence.length:
                self._start_decoding(sequence)
                if sequence.first_token is None:
                    sequence.first_token = now
                    progress.started.append(sequence)
        while self._finishes and self._finishes[0][0] <= self._steps:
            _, turn, sequence = heappop(self._finishes)
            if turn == sequence.turn:
                self._stop(sequence, Phase.ENDED, finished=True)
                progress.finished.append(sequence)
        for sequence, _ in self._chunks:
            if sequence.turn:
                self.cache.step_done(sequence)
        self._chunks.clear()

    def _start_decoding(self, sequence: Sequence) -> None:
        self._prefilling.remove(sequence)
        sequence.phase = Phase.DECODE
        sequence.offset = sequence.length + 1 - self._steps
        self._decoding += 1
        self._offsets += sequence.offset
        last = sequence.prompt_tokens + sequence.output_tokens - sequence.offset
        heappush(self._finishes, (last, sequence.turn, sequence))
        self._expect_growth(sequence)

    def _expect_growth(self, sequence: Sequence) -> None:
        outgrown = sequence.allocated * self.cache.block_size + 1
        if outgrown < sequence.prompt_tokens + sequence.output_tokens:
            heappush(self._growth, (outgrown - sequence.offset, sequence.turn, sequence))

    def _stop(self, sequence: Sequence, phase: Phase, *, finished: bool = False) -> None:
        """Take a running sequence out, with its blocks."""
        if sequence.phase is Phase.DECODE:
            self._decoding -= 1
            self._offsets -= sequence.offset
            sequence.length = sequence.offset + self._steps
            sequence.computed = sequence.length - 1
        else:
            self._prefilling.remove(sequence)
        del self.running[sequence]
        self.cache.release(sequence, sequence.computed, finished=finished)
        sequence.phase, sequence.turn = phase, 0

    def _drop(self, sequence: Sequence) -> None:
        if sequence.turn:
            self._stop(sequence, Phase.ENDED)
        elif sequence.phase is Phase.FETCHING:
            self._fetching.remove(sequence)
            self.cache.release(sequence, 0, finished=False)
        elif sequence.phase is Phase.WAITING:
            (self._arriving if sequence in self._arriving else self._waiting).remove(sequence)
        sequence.phase = Phase.ENDED

    def _preempt_newest(self) -> None:
        victim = next(reversed(self.running))
        self._stop(victim, Phase.WAITING)
        self._waiting.appendleft(victim)
        self.preemptions += 1

    def _grow(self, step: int) -> None:
        """Give decoding sequences the blocks that they need up to `step`, in one allocation."""
        growth, cache, owed = self._growth, self.cache, 0
        while growth and growth[0][0] <= step:
            _, turn, sequence = heappop(growth)
            blocks = -(-(sequence.offset + step) // cache.block_size)
            states = cache.decode_states(sequence, blocks) - sequence.state_slots
            needed = blocks - sequence.allocated + states * self.profile.state_blocks
            while turn == sequence.turn and owed + needed > cache.gpu.available:
                cache.gpu.allocate(owed)
                owed = 0
                self._preempt_newest()
            if turn == sequence.turn:
                owed += needed
                sequence.allocated = blocks
                sequence.state_slots += states
                self._expect_growth(sequence)
        if owed:
            cache.gpu.allocate(owed)

    def _plan(self, now: float, seen: float) -> None:
        """Plan from `now`, knowing of what was ready by `seen`."""
        seen += _SLACK
        while self._arriving and self._arriving[0].ready <= seen:
            self._waiting.append(self._arriving.popleft())
        preemptions = self.preemptions
        self._grow(self._steps)
        while self._fetching and self._fetching[0].ready <= seen:
            self.cache.fetched(self._fetching[0])
            self._run(self._fetching.popleft())
        if self._prefilling or self._waiting:
            budget = self._continue_prompts(self.profile.token_budget - self._decoding)
            if preemptions == self.preemptions or not self.running:
                self._admit(budget, now)
        if self._chunks or self._decoding:
            self._time_steps(now, seen, single=preemptions != self.preemptions)
        else:
            self.next_at = self._next_ready()

    def _next_ready(self) -> float:
        """An arrival matters only if no queue is stuck in front of it."""
        arrival = self._arriving[0].ready if self._arriving and not self._waiting else inf
        return min(arrival, self._fetching[0].ready) if self._fetching else arrival

    def _run(self, sequence: Sequence) -> None:
        self._turns += 1
        sequence.phase, sequence.turn = Phase.PREFILL, self._turns
        self.running[sequence] = None
        self._prefilling.append(sequence)

    def _continue_prompts(self, budget: int) -> int:
        # Preemption shortens the list from its end, behind this loop.
        for sequence in self._prefilling:
            end = self.cache.chunk_end(sequence, sequence.computed, sequence.junction, budget)
            if end <= sequence.computed:
                continue
            while sequence.turn and not self.cache.extend(sequence, end):
                self._preempt_newest()
            if sequence.turn:
                self._chunks.append((sequence, end))
                budget -= end - sequence.computed
        return budget

    def _admit(self, budget: int, now: float) -> None:
        cache, size = self.cache, self.cache.block_size
        while (
            self._waiting
            and budget > 0
            and len(self.running) + len(self._fetching) < self.profile.max_sequences
        ):
            sequence = self._waiting[0]
            hit = cache.look_up(sequence)
            fetch = hit.total > hit.gpu
            end = cache.chunk_end(sequence, hit.total * size, hit.junction, budget)
            if not cache.fits(sequence, hit):
                return
            if not fetch and (end <= hit.total * size or self._unwritten_state(sequence, hit.gpu)):
                return
            cache.admit(self._waiting.popleft(), hit)
            if sequence.admitted is None:
                sequence.admitted = now
                sequence.cached_tokens, sequence.fetched_tokens = (
                    hit.total * size,
                    (hit.total - hit.gpu) * size,
                )
            if fetch:
                sequence.phase = Phase.FETCHING
                sequence.ready = self._link_free_at = max(now, self._link_free_at) + hit.fetch_seconds
                self._fetching.append(sequence)
            else:
                self._run(sequence)
                cache.extend(sequence, end)
                self._chunks.append((sequence, end))
                budget -= end - sequence.computed

    def _unwritten_state(self, sequence: Sequence, blocks: int) -> bool:
        """A state cannot be read in the step that writes it."""
        return blocks > 0 and any(
            other.state.runs and other.tip == blocks and other.keys[blocks - 1] == sequence.keys[blocks - 1]
            for other, _ in self._chunks
        )

    def _time_steps(self, now: float, seen: float, *, single: bool) -> None:
        timing, decoding = self.profile.timing, self._decoding
        context = self._offsets + decoding * self._steps
        seconds = timing.step + timing.sequence * decoding + timing.context * context
        for sequence, end in self._chunks:
            seconds += timing.chunk(sequence.computed, end - sequence.computed)
        self._start, self._first = now, seconds / self.speed
        if self._chunks:
            # The floor is the CPU's time to launch the step, which it can spend during the one before.
            self._launched_at = max(seen, self._launched_at) + timing.floor / self.speed
            self._first = max(self._first, self._launched_at - now)
        self._rise = timing.context * decoding / self.speed
        self._count = 1 if single or self._chunks else self._steps_without_change()
        self.next_at = self._end_of(self._count)
        if self._count > 1 and (ready := self._next_ready()) < inf:
            self._stop_for(ready)

    def _steps_without_change(self) -> int:
        """Until the next sequence finishes, or blocks might run out."""
        blocks_each = self.cache.gpu.available // self._decoding - 2 * self.profile.state_blocks
        safe = max(blocks_each, 0) * self.cache.block_size + 1
        until_growth = self._growth[0][0] - self._steps if self._growth else self.profile.max_length
        return min(self._finishes[0][0] - self._steps, max(safe, until_growth))
