"""Follows one engine's events into a ledger. The publisher and a router without Redis both run this."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing
from dataclasses import asdict
from typing import NamedTuple, NoReturn, Protocol

import zmq

from policies.index.updates import Update
from replica.events.ledger import BrokenBatchError, Ledger
from replica.events.pacing import breathe, has_breath
from replica.events.sequence import Counts, Position, Sequence, Step
from replica.events.sockets import Batch, NoReplayError, Notice, Stream, replay
from replica.events.sources import EventSource

log = logging.getLogger(__name__)

# A lost last batch shows only in a replay, so we ask soon after the engine falls silent, then now and then.
FIRST_CHECK_SECS = 0.5
CHECK_SECS = 5.0
_OWED_SECS = 15.0
_MEET_SECS = 0.5
_LONGEST_MEET_SECS = 30.0


class Sink(Protocol):
    async def load(self, ledger: Ledger) -> None:
        """Start over from the ledger, which does not change during the call."""

    def apply(self, update: Update) -> None: ...

    def lose(self) -> None:
        """What was said no longer holds. Nothing more comes until `load`."""


class Progress(NamedTuple):
    """What a subscriber needs to go on where another stopped."""

    ledger: Ledger
    position: Position | None
    boot: float | None


async def _unknown_boot() -> float | None:
    return None


async def _taken_as_up() -> bool:
    return True


class Subscriber:
    def __init__(
        self,
        source: EventSource,
        sink: Sink,
        counts: Counts,
        *,
        ask_boot: Callable[[], Awaitable[float | None]] = _unknown_boot,
        is_up: Callable[[], Awaitable[bool]] = _taken_as_up,
        progress: Progress | None = None,
        caught_up: asyncio.Event | None = None,
        gather_secs: Callable[[], float] | None = None,
    ) -> None:
        """With `gather_secs`, batches that follow closely are taken together: waking costs more than one."""
        self._gather_secs = gather_secs
        self.caught_up = caught_up or asyncio.Event()
        """Set once the first replay is applied, or nothing can be had for now."""
        self._source, self._sink, self._counts = source, sink, counts
        self._ask_boot, self._is_up = ask_boot, is_up
        self._ledger, position, self._boot = progress or Progress(Ledger(), None, None)
        self._sequence = Sequence(counts, position)
        self._connected = self._loaded = self._resync = False
        self._check_at = self._owed_at = self._boot_at = self._warn_at = 0.0

    @property
    def progress(self) -> Progress:
        return Progress(self._ledger, self._sequence.position, self._boot)

    def resync(self) -> None:
        """Check our place with the engine, and load the sink again."""
        self._resync = True

    async def run(self) -> NoReturn:
        with closing(await self._meet()) as stream:
            await self._on_connect()
            while True:
                news = await stream.receive(FIRST_CHECK_SECS)
                if isinstance(news, Batch) and self._connected:
                    await self._on_batch(news)
                    if has_breath() and stream.has_more:
                        continue  # no other task runs before the next batch, so one update can tell of both
                self._tell()
                match news:
                    case Batch() if self._gather_secs and self._loaded and not stream.has_more:
                        await asyncio.sleep(self._gather_secs())
                    case Notice.CONNECTED:
                        await self._on_connect()
                    case Notice.DISCONNECTED if self._connected:
                        await self._on_disconnect(stream)
                    case Notice.MALFORMED:
                        self._count_broken("its frames are not a number and a payload")
                if self._connected:
                    await self._check(stream)
                await breathe()

    async def _meet(self) -> Stream:
        """A stream with the engine at its other end.

        vLLM binds `*` and `ipc://`, but connects to any other address. Where we cannot tell which
        it did, we bind in turns: short ones, and only once it is up, or we might take its port.
        """
        may_bind = self._source.endpoint.startswith("tcp://") and not self._source.listens
        patience = _MEET_SECS
        while True:
            stream = await self._try(bind=False, secs=patience)
            if stream is None and may_bind and await self._is_up():
                stream = await self._try(bind=True, secs=_MEET_SECS)
                patience = min(patience * 4, _LONGEST_MEET_SECS)
            if stream:
                return stream
            if not self.caught_up.is_set():
                self._warn("no engine at the event endpoint yet")
                self.caught_up.set()
            if not may_bind:
                patience = _LONGEST_MEET_SECS

    async def _try(self, *, bind: bool, secs: float) -> Stream | None:
        try:
            stream = Stream(self._source, bind=bind)
        except zmq.ZMQError:
            await asyncio.sleep(0 if bind else secs)
            return None
        met, deadline = False, time.monotonic() + secs
        try:
            while not met:
                notice = await stream.receive(max(deadline - time.monotonic(), 0))
                met = notice is Notice.CONNECTED
                if notice is None and time.monotonic() >= deadline:
                    break
        finally:
            if not met:
                stream.close()
        return stream if met else None

    async def _on_connect(self) -> None:
        self._connected = True
        self._sequence.reconnected()
        if not await self._replay():
            # With no replay, only the start time can say that this is still the engine that we knew.
            boot, known = await self._ask_boot(), self._boot
            if boot is None or boot != known:
                self._start_over(restarted=boot is not None and known is not None)
                self._sequence.owed = self._source.replay_endpoint is not None
            self._boot = boot
        await self._load()
        self._check_at = self._owed_at = time.monotonic() + FIRST_CHECK_SECS
        self.caught_up.set()

    async def _on_disconnect(self, stream: Stream) -> None:
        details = {"endpoint": self._source.endpoint, **asdict(self._ledger.counters)}
        log.info("the engine's event stream has closed", extra=details)
        self._connected = False
        self._unload()
        # What is queued may be of either boot. A replay sorts that out; else the start time does.
        for batch in stream.queued():
            if self._source.replay_endpoint is None:
                self._take(self._sequence.live(*batch, can_replay=False), batch)
                self._tell()
            await breathe()

    async def _on_batch(self, batch: Batch) -> None:
        restarts = self._counts.restarts
        step = self._sequence.live(*batch, can_replay=self._source.replay_endpoint is not None)
        if step is Step.REPLAY:
            self._tell()
            step = self._sequence.live_again(*batch, answered=await self._replay())
        self._take(step, batch)
        if self._counts.restarts != restarts:
            self._boot = None
        self._check_at = time.monotonic() + FIRST_CHECK_SECS

    async def _check(self, stream: Stream) -> None:
        now = time.monotonic()
        if self._resync:
            self._resync, self._loaded = False, False
            await self._replay()
        elif self._sequence.owed and now >= self._owed_at:
            await self._replay()
            self._owed_at = time.monotonic() + _OWED_SECS
        elif now >= self._check_at and not self._sequence.owed:
            await self._replay(unless=stream)
            self._check_at = time.monotonic() + CHECK_SECS
        if self._source.replay_endpoint is None and now >= self._boot_at:
            await self._check_boot()
        await self._load()

    async def _check_boot(self) -> None:
        """Behind a proxy that keeps our connection open, this is the only sign of a silent restart."""
        boot = await self._ask_boot()
        self._boot_at = time.monotonic() + CHECK_SECS
        if boot is not None:
            if self._boot not in (None, boot):
                self._start_over(restarted=True)
            self._boot = boot

    async def _replay(self, unless: Stream | None = None) -> bool:
        """Catch up from the engine's buffer. Returns whether it answered in full."""
        address = self._source.replay_endpoint
        try:
            # After a restart the second replay starts from 0.
            return address is not None and (
                await self._replay_once(address, unless) or await self._replay_once(address, None)
            )
        except NoReplayError:
            if unless is None:
                self._warn("the engine's replay socket does not answer", replay_endpoint=address)
            return False

    async def _replay_once(self, address: str, unless: Stream | None) -> bool:
        async with aclosing(replay(address, self._sequence.replay_from(), unless)) as batches:
            async for batch in batches:
                step = self._sequence.replayed(*batch)
                if step is Step.REPLAY:
                    break
                self._take(step, batch)
                self._tell()
                await breathe()
            else:
                step = self._sequence.replay_ended()
        if step is not Step.SKIP:
            self._clear(complete=step is Step.BEGIN)
        return step is not Step.REPLAY

    def _take(self, step: Step, batch: Batch) -> None:
        """`_tell` must follow before any other task runs, since a checkpoint may be taken then."""
        if step is Step.SKIP:
            return
        if step is not Step.APPLY:
            self._clear(complete=step is Step.BEGIN)
            details = {"endpoint": self._source.endpoint, "sequence": batch.number}
            log.info("following events %s", "midway" if batch.number else "from the start", extra=details)
        self._counts.batches += 1
        broken_events = self._ledger.counters.broken_events
        try:
            self._ledger.read(batch.payload)
        except BrokenBatchError as error:
            self._count_broken(str(error))
            return
        except Exception as error:
            # Every replay would bring this batch again. The ledger may have taken half of it.
            self._count_broken(type(error).__name__)
            self._clear(complete=False)
            return
        if self._ledger.counters.broken_events > broken_events:
            self._count_broken("some of its events are malformed")

    def _tell(self) -> None:
        update = self._ledger.settle()
        if self._loaded and not update.is_empty:
            self._sink.apply(update)

    def _start_over(self, *, restarted: bool) -> None:
        (self._sequence.restarted if restarted else self._sequence.lose)()
        self._clear(complete=False)

    def _clear(self, *, complete: bool) -> None:
        """The sink hears nothing of a rebuild until it is done."""
        self._ledger.clear(complete)
        self._unload()

    def _unload(self) -> None:
        self._loaded = False
        self._sink.lose()

    async def _load(self) -> None:
        if not self._loaded:
            self._loaded = True
            await self._sink.load(self._ledger)

    def _count_broken(self, reason: str) -> None:
        self._counts.broken += 1
        self._warn("got a broken event batch", reason=reason, so_far=self._counts.broken)

    def _warn(self, message: str, **details: object) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + 60
            log.warning(message, extra={"endpoint": self._source.endpoint, **details})
