"""One request, as its phases: read, identify the prefix, admit, hold and book, relay, finish."""

from time import monotonic
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from policies.jobs import SERVED, Booking, Job, Outcome, Reason, Refusal
from policies.misses.ledger import Look
from router.apis.base import Api, Usage
from router.apis.routes import RESPONSES
from router.fleet.engine import Engine
from router.http.downstream import NO_ROOM, Downstream, Request
from router.http.messages import Headers, Reply
from router.prompts.call import Call
from router.proxy import retries, slices, stored
from router.proxy.errors import RefusedError, refusal_error
from router.proxy.faults import Fault
from router.proxy.headers import CREDENTIALS
from router.proxy.identify import LONG_PROMPT_TOKENS, identify, prepare_keys, read
from router.proxy.relay import Attempt
from router.proxy.resume import Transcript
from router.proxy.retries import Failure
from router.tenants.tenant import Tenant

if TYPE_CHECKING:
    from router.proxy.dispatcher import Dispatcher
    from router.proxy.gateway import Gateway

CLIENT_LEFT = 499
_OUR_LINES = b"x-request-id: %b\r\n%bx-kvroute-expected-cached-tokens: %d\r\nx-kvroute-held-ms: %d\r\n"


class Exchange:
    client: Downstream
    dispatcher: Dispatcher

    def __init__(self, proxy: Gateway, request: Request, api: Api, tenant: Tenant, request_id: bytes) -> None:
        self.proxy = proxy
        self.request = request
        self.api = api
        self.tenant = tenant
        self.request_id = request_id
        self.url = request.url
        # Until the phase that sets them, these stand.
        self.body: list[bytes] = []
        self.call: Call | None = None
        self.job: Job | None = None
        self.booking: Booking | None = None
        """The latest."""
        self.usage: Usage | None = None
        self.look: Look | None = None
        """Set if its misses are being studied."""
        self.transcript: Transcript | None = None
        self.begun = False
        """The client has had the head of a stream."""
        self.status = CLIENT_LEFT
        self.fault: Fault | None = None
        """What cut the reply, or left none to send."""
        self._charged = 0
        self.held = 0.0
        self.overhead = 0.0
        """The router's own delay, from the request's first byte to its first try, less the time held."""
        self.failures: tuple[Failure, ...] = ()

    async def run(self, client: Downstream) -> None:
        self.client = client
        try:
            self.call = call = await read(self.proxy, self.request, self.api, self.tenant, client.convoy)
            await client.convoy.next_phase()
            self.body = call.body
            if call.edited and b"content-encoding" in self.request.headers:
                self._count_expanded()
            self.dispatcher, self.job = identify(self.proxy, self.request, call, self.tenant)
            self._admit(self.job)
            if self.job.prompt.length > LONG_PROMPT_TOKENS:
                await prepare_keys(self.dispatcher, self.job)
            elif targets := self.dispatcher.pool.targets:  # in this phase, as the next is the longest
                self.job.prompt.keys(targets[0].cache.block_size)
            if self.proxy.resumes:
                self.transcript = Transcript.of(self.api, call)
            await client.convoy.next_phase()
            await self._deliver(self.job, call)
            await self.proxy.replies.next_phase()
        except RefusedError as error:
            if self.begun:
                self._cut()
            else:
                self.send(self.proxy.error(self.request, self.api, error, self.request_id))
        finally:
            self.proxy.finish(self)

    def _count_expanded(self) -> None:
        if not self.client.count_body(self.request, self.request.size + sum(map(len, self.body))):
            raise RefusedError(503, NO_ROOM, retry_after=1)

    def _admit(self, job: Job) -> None:
        proxy = self.proxy
        if proxy.quarantine.holds(self.request.body, job.arrived):
            raise RefusedError.poison()
        if self.tenant.limited:
            # An estimate. If the reply's usage shows more, the rest is charged then.
            self._charged = job.prompt.length + job.extra_tokens
            if wait := self.tenant.charge(self._charged, proxy.routers.count, job.arrived):
                raise RefusedError(429, "This tenant is over its rate limit.", retry_after=wait)
        proxy.retry_budget.earn()

    async def _deliver(self, job: Job, call: Call) -> None:
        while booking := await self._book(job):
            attempt = Attempt(self, booking)
            fault = await self._relay(attempt, call)
            if fault is None:
                return self._conclude(attempt)
            self._note(attempt, fault)
            job.slicing = None
            if self.begun:
                if self.transcript is None or not self.transcript.resumable:
                    return self._cut(is_event_stream=attempt.is_event_stream)
                if self.transcript.finished:
                    return self._end_stream(self.transcript.ending())
                job = replace(job, arrived=monotonic())
            if not await retries.may_retry(self, job):
                break
        self.fault = self.failures[-1].fault
        return self._cut() if self.begun else self.send(retries.last_word(self.failures))

    async def _book(self, job: Job) -> Booking | None:
        """None if a retry has nowhere to go."""
        asked = monotonic()
        decision = await self.dispatcher.decide(job)
        while decision.job is not job:
            await slices.send(self, cast(Booking, decision), job)
            decision = await self.dispatcher.decide(job)
        if isinstance(decision, Refusal):
            self.held += monotonic() - asked
            if self.failures and decision.reason is Reason.NO_TARGET:
                return None
            raise refusal_error(decision)
        if decision.sent - asked > 0.001:
            self.held += decision.sent - asked
        if self.booking is None:
            self.overhead = monotonic() - self.request.began - self.held
            self.proxy.booked(self, slices.as_asked(decision) if job.slicing else decision)
        self.booking = decision
        return decision

    async def _relay(self, attempt: Attempt, call: Call) -> Fault | None:
        """The one place where a booking that has been handed to us is released."""
        engine, outcome = attempt.engine, None
        try:
            await self.client.convoy.next_phase()
            lines = self.proxy.headers.for_replica(self.request.headers, self.request_id, engine, call.edited)
            if self.api is RESPONSES and await self._keeps_responses(engine):
                self.body = stored.with_new_id(call.body, engine, self.tenant)
            if self.transcript:
                url, self.body = self.transcript.request()
                self.url = url or self.url
            fault = await attempt.run(lines)
            outcome = attempt.outcome if fault is None else Outcome.BUSY if fault is Fault.BUSY else None
            if outcome is None:
                outcome = Outcome.FAILED
            return fault
        finally:
            self.usage = attempt.usage if self.url is self.request.url else None
            if outcome is None:  # the client has left, perhaps with all of its reply
                outcome = Outcome.ABANDONED if attempt.outcome is None else attempt.outcome
            engine.settle(attempt.booking, outcome, self.usage)
            if self.tenant.prompt_tokens and self.usage and self.usage.prompt_tokens:
                self.tenant.prompt_tokens.spent += max(0, self.usage.prompt_tokens - self._charged)

    async def _keeps_responses(self, engine: Engine) -> bool:
        return await stored.keeps_responses(engine, self.own_lines(engine, self.request_id))

    def own_lines(self, engine: Engine, request_id: bytes) -> bytes:
        """For a request that we make on its behalf. Of the client's headers, only its key belongs there."""
        key = {name: value for name, value in self.request.headers.items() if name in CREDENTIALS}
        return self.proxy.headers.for_replica(key, request_id, engine)

    def commit(self, attempt: Attempt, headers: Headers, data: bytes) -> None:
        """The reply begins, so the body is dead weight, unless the stream may be resumed."""
        if self.begun:
            self.client.write(data)
        else:
            self.begun, self.status = True, attempt.status
            self.client.start_stream(attempt.status, self.reply_lines(attempt, headers), data)
        if self.call and not self.transcript:
            self.client.drop_body(self.request)
            self.body = self.call.body = []

    def reply_lines(self, attempt: Attempt, headers: Headers) -> bytes:
        booking = attempt.booking
        sliced = booking.sliced_tokens if booking.job.slicing else 0
        ours = self.request_id, attempt.engine.name_line, booking.match.cached - sliced, self.held * 1000
        lines = self.proxy.headers.for_client(headers, self.request.headers) + _OUR_LINES % ours
        if sliced:
            lines += b"x-kvroute-sliced-tokens: %d\r\n" % sliced
        return lines

    def _note(self, attempt: Attempt, fault: Fault) -> None:
        self.failures += (Failure(attempt.engine, attempt.booking, fault, attempt.reply),)
        attempt.engine.tally.faults[fault.name.lower()] += 1
        if fault is not Fault.BUSY:
            self.proxy.fleet.suspect(attempt.engine.replica)

    def _conclude(self, attempt: Attempt) -> None:
        if attempt.reply is None:
            self.client.end_stream()
        elif self.begun:  # a replica would not take up the stream
            self._cut()
        if attempt.outcome is SERVED:
            attempt.engine.breaker.strikes = 0
            if self.failures:
                retries.blame(self, attempt.engine)

    def _cut(self, *, is_event_stream: bool = True) -> None:
        """A cut reply must never look complete."""
        self.fault = fault = self.failures[-1].fault
        if is_event_stream:
            self._end_stream(
                self.api.error_event(502, f"The reply is incomplete: the replica {fault.value}.")
            )
        else:
            self.client.break_stream()

    def _end_stream(self, events: bytes) -> None:
        self.client.write(events)
        self.client.end_stream()

    def send(self, reply: Reply) -> None:
        self.status = reply.status
        self.client.send(reply)
