"""An exchange that tells of its phases: a span for the request, and inside it one for each hold and try.

Attributes are counts and names that the operator chose. Nothing is taken from a body, a query or an
exception, so no prompt, key or salt can reach a span.
"""

import asyncio
from time import monotonic, time_ns

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from policies.jobs import Booking, Job
from router.apis.base import Api
from router.apis.routes import ROUTES
from router.http.downstream import Downstream, Request
from router.prompts.call import Call
from router.proxy.exchange import Exchange
from router.proxy.faults import Fault
from router.proxy.gateway import Gateway
from router.proxy.relay import Attempt
from router.tenants.tenant import Tenant

_W3C = TraceContextTextMapPropagator()
_HEADERS = (b"traceparent", b"tracestate")
_ROUTES = {path.encode(): path for path in ROUTES}


class TracedExchange(Exchange):
    def __init__(
        self, tracer: Tracer, proxy: Gateway, request: Request, api: Api, tenant: Tenant, request_id: bytes
    ) -> None:
        super().__init__(proxy, request, api, tenant, request_id)
        self._tracer = tracer
        self._clock_offset = time_ns() - int(monotonic() * 1e9)
        self._inside = Context()

    async def run(self, client: Downstream) -> None:
        request, method = self.request, self.request.method.decode()
        asked = {n.decode(): request.headers[n].decode("latin-1") for n in _HEADERS if n in request.headers}
        # The only other paths are those of stored responses, and an id is enough to read one.
        route = _ROUTES.get(request.url.partition(b"?")[0], "/v1/responses/{id}")
        span = self._tracer.start_span(
            f"{method} {route}",
            _W3C.extract(asked),
            SpanKind.SERVER,
            {"http.request.method": method, "http.route": route},
            start_time=self._at(request.began),
        )
        self._inside = set_span_in_context(span, Context())
        try:
            await super().run(client)
        finally:
            if span.is_recording():
                self._describe_request(span)
            span.end(self._now())

    async def _book(self, job: Job) -> Booking | None:
        # A job that is not held never suspends, so this callback runs only during a hold.
        asked, waited = self._now(), asyncio.Event()
        watch = asyncio.get_running_loop().call_soon(waited.set)
        try:
            return await super()._book(job)
        finally:
            watch.cancel()
            if waited.is_set():
                hold = self._tracer.start_span("hold", self._inside, start_time=asked)
                hold.set_attribute("kvroute.priority", job.priority)
                hold.end(self._now())

    async def _relay(self, attempt: Attempt, call: Call) -> Fault | None:
        span = self._tracer.start_span("try", self._inside, SpanKind.CLIENT, start_time=self._now())
        self._make_parent(span)
        fault, sliced = None, attempt.booking.sliced_tokens
        try:
            return (fault := await super()._relay(attempt, call))
        finally:
            if span.is_recording():
                self._describe_try(span, attempt, fault, sliced)
            span.end(self._now())

    def _make_parent(self, span: Span) -> None:
        """Of the engine's own span."""
        told: dict[str, str] = {}
        _W3C.inject(told, set_span_in_context(span, self._inside))
        if told:
            self.request.headers.pop(b"tracestate", None)
            self.request.headers.update({name.encode(): value.encode() for name, value in told.items()})

    def _describe_request(self, span: Span) -> None:
        job = self.job
        _set(
            span,
            {
                "http.response.status_code": self.status,
                "gen_ai.request.model": self.dispatcher.model if job else None,
                "kvroute.request_id": self.request_id.decode(),
                "kvroute.tenant": self.tenant.name or None,
                "kvroute.prompt_tokens": job.prompt.length + job.extra_tokens if job else None,
                "kvroute.token_fallback": self.call.fallback if self.call else None,
                "kvroute.held_secs": self.held,
                "kvroute.overhead_secs": self.overhead if self.booking else None,
            },
        )
        if self.fault or self.status >= 500:
            _fail(span, self.fault.name.lower() if self.fault else str(self.status))

    def _describe_try(self, span: Span, attempt: Attempt, fault: Fault | None, sliced: int) -> None:
        """The booking is settled by now, so its slices no longer count as a hit."""
        booking, usage = attempt.booking, attempt.usage
        _set(
            span,
            {
                "http.response.status_code": attempt.status or None,
                "http.request.resend_count": len(self.failures) or None,
                "kvroute.replica": attempt.engine.name,
                "kvroute.expected_cached_tokens": booking.match.cached,
                "kvroute.sliced_tokens": sliced or None,
                "gen_ai.usage.input_tokens": usage.prompt_tokens if usage else None,
                "gen_ai.usage.cache_read.input_tokens": booking.cached_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens if usage else None,
            },
        )
        if booking.first_output is not None:
            span.add_event("first output", timestamp=self._at(booking.first_output))
        if fault:
            _fail(span, fault.name.lower())

    def _at(self, when: float) -> int:
        return self._clock_offset + int(when * 1e9)

    def _now(self) -> int:
        return self._at(monotonic())


def _set(span: Span, attributes: dict[str, str | float | None]) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
