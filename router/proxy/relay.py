"""One try of a request on one engine.

vLLM says 200 before it has done anything, so nothing goes to the client until the first output event,
or the end of a reply that is not streamed. Until that commit, any fault leaves the request free to move.
"""

from asyncio import WriteTransport
from time import monotonic
from typing import TYPE_CHECKING

from policies.jobs import SERVED, Booking, Outcome
from router.apis.base import CUT, Signal, Usage
from router.fleet.engine import Engine
from router.http.convoy import Stop
from router.http.messages import Headers, Reply, is_framed
from router.http.moderator import Shortcut
from router.http.upstream import Connection
from router.proxy import slices
from router.proxy.events import EventSplitter
from router.proxy.faults import Fault

if TYPE_CHECKING:
    from router.proxy.exchange import Exchange

# Past these we commit without waiting: memory stays bounded, and keep-alive comments do their job.
MAX_WITHHELD_BYTES = 16 << 20
MAX_WITHHELD_SECS = 25.0
MAX_EVENT_BYTES = 64 << 20


class Attempt:
    __slots__ = (
        "_api",
        "_client",
        "_connection",
        "_ended",
        "_exchange",
        "_fault",
        "_headers",
        "_moderator",
        "_outlet",
        "_progress",
        "_relayed",
        "_splitter",
        "_stop",
        "_withheld",
        "_withheld_bytes",
        "booking",
        "check_by",
        "committed",
        "engine",
        "flowing",
        "outcome",
        "reply",
        "status",
        "usage",
    )

    def __init__(self, exchange: Exchange, booking: Booking) -> None:
        self.booking = booking
        self.engine: Engine = booking.target  # type: ignore[assignment]
        self.status = 0
        self.committed = False
        self.flowing = False
        """Between events of a stream that has begun, where plain output needs no closer look."""
        self.outcome: Outcome | None = None
        """Set once the replica has said that the reply is over."""
        self.usage: Usage | None = None
        self.reply: Reply | None = None
        """A reply that came whole."""
        self.check_by = booking.sent + exchange.proxy.timeout
        self._exchange = exchange
        self._api = exchange.api
        self._client = exchange.client
        self._stop = Stop(exchange.proxy.replies)
        self._moderator = exchange.proxy.moderator
        self._splitter: EventSplitter | None = None
        self._withheld: list[bytes] = []
        self._withheld_bytes = self._relayed = self._progress = 0

    @property
    def is_event_stream(self) -> bool:
        return self._splitter is not None

    async def run(self, lines: bytes) -> Fault | None:
        exchange, replica = self._exchange, self.engine.replica
        await self._client.convoy.next_phase()  # the writes go out back to back
        connection, was_stale = replica.upstream.reuse(), False
        while True:
            try:
                self._connection: Connection = connection or await replica.upstream.connect()
            except OSError as error:
                replica.unreachable(error)
                # If it now refuses a new connection, it did not close the old one for being idle.
                return Fault.BROKEN if was_stale else Fault.UNREACHABLE
            self._ended = False
            replica.attempts.add(self)
            try:
                self._connection.send(exchange.request.method, exchange.url, lines, exchange.body, self)
                if not self._ended:
                    await self._stop
            except BaseException:
                self._connection.drop(self)
                raise
            finally:
                replica.attempts.discard(self)
                if self.committed:
                    self._client.pace(None)
            if (fault := self._fault) is None:
                break
            if fault is not Fault.STALE:
                return fault
            connection, was_stale = None, True
        if self.outcome is None:
            fault = self._on_reply(b"".join(self._withheld))
            if fault is None and self.reply and not exchange.begun:  # it need not wait for our books
                await exchange.proxy.replies.next_phase()
                exchange.send(self.reply)
                await exchange.proxy.replies.next_phase()
        return fault

    def hung(self) -> None:
        if not self._client.blocked:
            self._end(Fault.HUNG)

    def check(self, now: float) -> None:
        """Called at `check_by`: a reply may take any time, as long as some of it keeps coming."""
        progress = self.booking.output_tokens + self._relayed
        if progress == self._progress:
            self._end(Fault.TIMEOUT)
        self._progress, self.check_by = progress, now + self._exchange.proxy.timeout

    # The connection's calls

    def on_head(self, status: int, headers: Headers) -> None:
        self.status, self._headers = status, headers
        if status == 200 and headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            self._splitter = EventSplitter()

    def on_data(self, data: bytes) -> None:
        if self.flowing and data.endswith(b"\n\n") and self._api.is_plain(data):
            self.booking.output_tokens += 1
            self._client.write(data)
            self._connection.flowed(self._moderator, self)
        elif self._splitter is None:
            self._pass(data, commit=self.status == 200 and self.booking.job.streamed)
        else:
            for event in self._splitter.feed(data):
                if not self._on_event(event):
                    return
            begun = self.booking.first_output is not None
            self.flowing = begun and not self._splitter.rest and self._exchange.transcript is None
            if len(self._splitter.rest) > MAX_EVENT_BYTES:
                self._end(Fault.BROKEN)

    def shortcut(self) -> Shortcut | None:
        self._outlet = self._client.for_chunks()
        return self._on_chunk if self.flowing and self._outlet else None

    def _on_chunk(self, chunk: bytes) -> WriteTransport | None:
        if chunk.endswith(b"\n\n\r\n") and self._api.is_plain(chunk):
            self.booking.output_tokens += 1
            return self._outlet
        return None

    def on_end(self) -> None:
        if self._splitter is not None:
            if not self._splitter.rest or self._on_event(bytes(self._splitter.rest), whole=False):
                self._end(None if self.outcome else Fault.BROKEN)
        else:
            if self.committed:
                self.outcome = SERVED
            self._end(None)

    def on_break(self, stale: bool) -> None:
        self._end(Fault.STALE if stale else Fault.BROKEN)

    def _on_event(self, event: bytes, *, whole: bool = True) -> bool:
        """Whether the stream goes on."""
        signal, usage = self._api.read_event(event)
        if signal in CUT or (not whole and signal is Signal.OUTPUT):
            self._end(Fault[signal.name] if whole else Fault.BROKEN)
            return False
        if usage:
            self.usage = usage.after(self.usage) if self.usage else usage
            if self.booking.job.slicing:
                event = slices.recount(event, usage, self.booking)
        if signal is Signal.QUIET:
            self._pass(event, commit=monotonic() - self.booking.sent > MAX_WITHHELD_SECS)
            return True
        if signal is Signal.REJECTED:
            self.outcome = Outcome.REJECTED
        elif self.outcome is None:
            self.booking.output_tokens += 1
            if self.booking.first_output is None:
                self.engine.dispatcher.first_output(self.booking)
            if signal is Signal.END:
                self.outcome = SERVED
        transcript = self._exchange.transcript
        if data := transcript.pass_on(event) if transcript else event:
            self._pass(data, commit=True)
        return True

    def _on_reply(self, body: bytes) -> Fault | None:
        status = self.status
        if status == 200:
            signal, self.usage = self._api.read_reply(body)
            if signal in CUT:
                return Fault[signal.name]
            if not is_framed(self._headers) and body[:1] == b"{" and not body.rstrip().endswith(b"}"):
                return Fault.BROKEN
            if self.booking.job.slicing and self.usage:
                body = slices.recount(body, self.usage, self.booking)
        self.reply = Reply(status, body, self._exchange.reply_lines(self, self._headers))
        if status in (429, 503):
            return Fault.BUSY
        if status >= 500 and status != 501:
            return Fault.ERROR
        self.outcome = SERVED if status < 300 else Outcome.REJECTED
        return None

    def _pass(self, data: bytes, *, commit: bool) -> None:
        if self.committed:
            self._relayed += self._splitter is None
            self._client.write(data)
            return
        self._withheld.append(data)
        self._withheld_bytes += len(data)
        if commit or self._withheld_bytes > MAX_WITHHELD_BYTES:
            self.committed = True
            self._relayed += self._splitter is None
            self._exchange.commit(self, self._headers, b"".join(self._withheld))
            self._client.pace(self._connection)
            self._withheld.clear()

    def _end(self, fault: Fault | None) -> None:
        self.flowing = False
        self._connection.drop(self)
        if not self._ended:
            self._ended, self._fault = True, fault
            self._stop.go()
