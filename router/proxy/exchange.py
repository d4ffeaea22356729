"""One request, as its phases: read, identify the prefix, hold and book, relay (again if need be), finish."""

import asyncio
import logging
from time import monotonic
from typing import TYPE_CHECKING

from policies.jobs import Booking, Job, Outcome, Reason, Refusal
from router.apis.base import Api, Usage
from router.apis.routes import RESPONSES
from router.fleet.engine import Engine
from router.http.downstream import Downstream, Request
from router.http.messages import Headers, Reply
from router.prompts.call import Call
from router.proxy import stored
from router.proxy.errors import RefusedError, refusal_error
from router.proxy.faults import ANSWERED, DELIVERED, Fault, most_deaths
from router.proxy.identify import identify, read
from router.proxy.relay import Attempt
from router.tenants.tenant import Tenant

if TYPE_CHECKING:
    from router.proxy.dispatcher import Dispatcher
    from router.proxy.gateway import Gateway

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


class Exchange:
    client: Downstream
    dispatcher: "Dispatcher"

    # Until the phase that sets them, these defaults stand.
    call: Call | None = None
    job: Job | None = None
    booking: Booking | None = None
    """The latest."""
    usage: Usage | None = None
    status = CLIENT_LEFT
    fault: Fault | None = None
    """What cut the reply, or left none to send."""
    held = 0.0
    overhead = 0.0
    """The router's own delay, from the request's first byte to its first try, less the time held."""
    failures: tuple[tuple[Attempt, Fault], ...] = ()

    def __init__(
        self, proxy: "Gateway", request: Request, api: Api, tenant: Tenant, request_id: bytes
    ) -> None:
        self.proxy = proxy
        self.request = request
        self.api = api
        self.tenant = tenant
        self.request_id = request_id
        self.body: list[bytes] = []

    async def run(self, client: Downstream) -> None:
        self.client = client
        try:
            self.call = call = await read(self.proxy, self.request, self.api, self.tenant)
            self.body = call.body
            self.dispatcher, self.job = identify(self.proxy, self.request, call, self.tenant)
            self._admit(self.job)
            await self._deliver(self.job, call)
        except RefusedError as error:
            self._send(self.proxy.error(self.request, self.api, error, self.request_id))
        finally:
            self.proxy.finish(self)

    def _admit(self, job: Job) -> None:
        if self.proxy.quarantine.holds(self.request.body, job.arrived):
            raise RefusedError.poison()
        if wait := self.tenant.charge(
            job.prompt.length + job.extra_tokens, self.proxy.routers.count, job.arrived
        ):
            raise RefusedError(429, "This tenant is over its rate limit.", retry_after=wait)
        self.proxy.retry_budget.earn()

    async def _deliver(self, job: Job, call: Call) -> None:
        while booking := await self._book(job):
            attempt = Attempt(self, booking)
            fault = await self._relay(attempt, call)
            if fault is None:
                return self._conclude(attempt)
            self._note(attempt, fault)
            if attempt.committed:
                return self._cut(attempt, fault)
            if not await self._may_retry(job, attempt.engine, fault):
                break
        return self._give_up()

    async def _book(self, job: Job) -> Booking | None:
        """None if a retry has nowhere to go."""
        asked = monotonic()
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
        self.booking = decision
        return decision

    async def _relay(self, attempt: Attempt, call: Call) -> Fault | None:
        """The one place where a booking that has been handed to us is released."""
        booking, engine, outcome = attempt.booking, attempt.engine, Outcome.ABANDONED
        try:
            lines = self.proxy.headers.for_replica(self.request.headers, self.request_id, engine, call.edited)
            if self.api is RESPONSES and await stored.keeps_responses(engine, lines):
                self.body = stored.with_new_id(self.body, engine, self.tenant)
            fault = await attempt.run(lines, self.body)
            outcome = Outcome.BUSY if fault is Fault.BUSY else Outcome.FAILED
            if fault is None and attempt.outcome:
                outcome = attempt.outcome
            return fault
        finally:
            self.usage = attempt.usage
            engine.settle(booking, outcome, attempt.usage)

    def commit(self, status: int, lines: bytes) -> None:
        """The reply begins, so the request can no longer move, and its body is dead weight."""
        self.status = status
        self.client.start_stream(status, lines)
        self.client.drop_body(self.request)
        self.body = []
        if self.call:
            self.call.body = []

    def reply_lines(self, headers: Headers, attempt: Attempt) -> bytes:
        return (
            b"%bx-request-id: %b\r\n%bx-kvroute-expected-cached-tokens: %d\r\nx-kvroute-held-ms: %d\r\n"
            % (
                self.proxy.headers.for_client(headers, self.request.headers),
                self.request_id,
                attempt.engine.name_line,
                attempt.booking.match.cached,
                self.held * 1000,
            )
        )

    def _conclude(self, attempt: Attempt) -> None:
        if attempt.reply:
            self._send(attempt.reply)
        else:
            self.client.end_stream()
        if attempt.outcome is Outcome.SERVED:
            attempt.engine.breaker.strikes = 0
            for failed, fault in self.failures:
                if fault is not Fault.BUSY and failed.engine is not attempt.engine:
                    failed.engine.breaker.blame(monotonic())
                    self.proxy.fleet.review(self.dispatcher)

    def _note(self, attempt: Attempt, fault: Fault) -> None:
        self.failures += ((attempt, fault),)
        attempt.engine.tally.faults[fault.name.lower()] += 1
        if fault is not Fault.BUSY:
            self.proxy.fleet.suspect(attempt.engine.replica)

    async def _may_retry(self, job: Job, engine: Engine, fault: Fault) -> bool:
        if fault is Fault.TIMEOUT or len(self.failures) > self.proxy.max_retries:
            return False
        if await self._kills_engines():
            self.proxy.quarantine.add(self.request.body, monotonic())
            log.error(
                "a request is refused, as engines died under it",
                extra={"request_id": self.request_id.decode()},
            )
            raise RefusedError.poison()
        job.avoid |= {engine}
        # With nowhere else to go, one more try at a replica that only dropped or aborted it does no harm.
        alone = not any(t.available and t not in job.avoid for t in self.dispatcher.pool.targets)
        if alone and fault in (Fault.BROKEN, Fault.ABORTED) and len(self.failures) == 1:
            await asyncio.sleep(0.2)
            job.avoid = frozenset()
        return fault not in ANSWERED or self.proxy.retry_budget.spend()

    async def _kills_engines(self) -> bool:
        suspects = [(attempt, fault) for attempt, fault in self.failures if fault in DELIVERED]
        limit = most_deaths(len(self.dispatcher.pool.targets))
        if len(suspects) < limit:
            return False
        dead = {
            attempt.engine.replica
            for attempt, fault in suspects
            if fault is Fault.HUNG or await attempt.engine.replica.died_since(attempt.booking.sent)
        }
        return len(dead) >= limit

    def _give_up(self) -> None:
        """A replica's own last word is better than ours."""
        self.fault = self.failures[-1][1]
        if reply := next((failed.reply for failed, _ in reversed(self.failures) if failed.reply), None):
            self._send(reply)
            return
        status = {Fault.TIMEOUT: 504, Fault.HUNG: 504, Fault.UNREACHABLE: 503}.get(self.fault, 502)
        raise RefusedError(status, f"The replica {self.fault.value}, and no other could take the request.", 1)

    def _cut(self, attempt: Attempt, fault: Fault) -> None:
        """A cut reply must never look complete."""
        self.fault = fault
        if attempt.is_event_stream:
            self.client.write(
                self.api.error_event(502, f"The reply is incomplete: the replica {fault.value}.")
            )
            self.client.end_stream()
        else:
            self.client.break_stream()

    def _send(self, reply: Reply) -> None:
        self.status = reply.status
        self.client.send(reply)
