"""Spans as a real OTLP receiver gets them, over gRPC and over HTTP."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from replica.command.errors import UsageError
from replica.command.options import parse
from router.app import Router
from router.settings import Settings
from router.tracing import tracing
from tests.support.emulated import one_replica
from tests.support.pressure import complete, ids, press
from tests.support.scripted import CHAT, answer, chat, completion, request_bytes, rig, stall, status
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector:
    def __init__(self):
        self.exports, self.headers = [], {}

    def Export(self, request, context):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def named(self, name):
        groups = [
            scope for each in self.exports for part in each.resource_spans for scope in part.scope_spans
        ]
        spans = [span for scope in groups for span in scope.spans if span.name == name]
        return sorted(spans, key=lambda span: span.start_time_unix_nano)


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    for name in os.environ:
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(tracing, "FLUSH_SECS", 30)


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.flags = (
        "--enable-trace",
        "--otlp-traces-endpoint",
        f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
    )
    server.start()
    yield collector
    server.stop(None).wait()


@pytest.fixture
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.headers = self.headers
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        yield collector
        server.shutdown()


def attributes(of):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in of.attributes}


async def test_each_try_continues_the_clients_trace_into_its_replica(collector):
    async def fail_once(seen):
        router.script(serve)
        await status(500)(seen)

    async def serve(seen):
        seen.reply(
            completion(prompt_tokens=40, completion_tokens=2, prompt_tokens_details={"cached_tokens": 32})
        )

    async with rig(2, *collector.flags) as router:
        router.script(fail_once)
        reply = await router.post(headers={"traceparent": TRACEPARENT, "tracestate": "vendor=a"})

    (request,), (failed, served) = collector.named(f"POST {CHAT}"), collector.named("try")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert (request.kind, request.status.code) == (Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert attributes(request)["kvroute.request_id"] == reply.headers["x-request-id"]
    assert attributes(collector.exports[0].resource_spans[0].resource)["service.name"] == "kvroute"
    for span in (failed, served):
        (replica,) = (each for each in router.replicas if each.url == attributes(span)["kvroute.replica"])
        assert replica.requests[0].headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert replica.requests[0].headers["tracestate"] == "vendor=a"
        assert span.parent_span_id == request.span_id
        assert request.start_time_unix_nano < span.start_time_unix_nano
        assert span.start_time_unix_nano < span.end_time_unix_nano < request.end_time_unix_nano
    assert (failed.status.code, attributes(failed)["error.type"]) == (Status.STATUS_CODE_ERROR, "error")
    assert attributes(served)["gen_ai.usage.cache_read.input_tokens"] == 32
    assert not collector.named("hold")


async def test_a_held_request_has_a_span_for_its_wait(collector, monkeypatch):
    async with rig(1, *collector.flags) as router:
        dispatcher = router.router.catalog.dispatchers["m"]
        decide = dispatcher.decide

        async def hold(job):
            await asyncio.sleep(0.05)
            return await decide(job)

        monkeypatch.setattr(dispatcher, "decide", hold)
        await router.post(chat(stream=True))

    (request,), (held,), (tried,) = map(collector.named, (f"POST {CHAT}", "hold", "try"))
    assert held.parent_span_id == request.span_id
    assert held.start_time_unix_nano + 40e6 < held.end_time_unix_nano <= tried.start_time_unix_nano
    assert [event.name for event in tried.events] == ["first output"]


async def test_a_sliced_requests_span_has_the_hit_that_its_reply_has(collector):
    async with (
        one_replica(instant=False) as (replica, _),
        rig(0, *collector.flags, "--worker-urls", replica.url) as router,
    ):
        await asyncio.to_thread(press, router, 10_000)
        prompt = ids(14_000)
        await asyncio.to_thread(complete, router.url, prompt[:801])
        reply = await asyncio.to_thread(complete, router.url, prompt)
    tried = attributes(collector.named("try")[-1])
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 800
    assert tried["gen_ai.usage.cache_read.input_tokens"] == tried["kvroute.expected_cached_tokens"] == 800
    assert tried["kvroute.sliced_tokens"] == int(reply.headers["x-kvroute-sliced-tokens"])


async def test_spans_end_when_the_client_leaves_or_every_try_fails(collector):
    async with rig(1, *collector.flags, "--disable-retries") as router:
        router.script(stall)
        _, writer = await router.connect(request_bytes())
        await eventually_async(lambda: router.seen)
        writer.close()
        await eventually_async(lambda: router.idle)
        router.script(status(500))
        await router.post()

    left, failed = collector.named(f"POST {CHAT}")
    assert (attributes(left)["http.response.status_code"], left.status.code) == (
        499,
        Status.STATUS_CODE_UNSET,
    )
    assert (attributes(failed)["http.response.status_code"], failed.status.code) == (
        500,
        Status.STATUS_CODE_ERROR,
    )
    assert len(collector.named("try")) == 2


async def test_no_prompt_key_or_salt_is_in_a_span(collector):
    async with rig(1, *collector.flags, "--api-key", "secret-key") as router:
        body = chat("secret prompt", cache_salt="secret-salt", model="secret-model", user="secret-user")
        key = {"authorization": "Bearer secret-key"}
        for script in (answer, status(400)):
            router.script(script)
            await router.post(body, f"{CHAT}?token=secret-query", headers=key)
        await router.call("GET", f"{router.url}/v1/responses/resp_secret", headers=key)

    assert len(collector.named(f"POST {CHAT}")) == 2
    assert collector.named("GET /v1/responses/{id}")
    assert b"secret" not in b"".join(export.SerializeToString() for export in collector.exports)


async def test_the_clients_sampling_stands_and_a_broken_parent_starts_a_trace(collector):
    async with rig(1, *collector.flags) as router:
        await router.post(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        await router.post(headers={"traceparent": "00-nonsense", "tracestate": "vendor=a"})

    (request,), (unsampled, fresh) = collector.named(f"POST {CHAT}"), router.seen
    assert unsampled.headers["traceparent"].split("-")[1::2] == [TRACE, "00"]
    assert fresh.headers["traceparent"].split("-")[1] == request.trace_id.hex() != TRACE
    assert "tracestate" not in fresh.headers


async def test_a_clients_broken_tracestate_is_not_logged(collector, caplog):
    async with rig(1, *collector.flags) as router:
        await router.post(headers={"traceparent": TRACEPARENT, "tracestate": "secret secret"})
    assert collector.named("try")
    assert "secret" not in caplog.text


async def test_the_standard_variables_apply(http_collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", http_collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "front")
    async with rig(1, "--enable-trace") as router:
        await router.post()
    assert attributes(http_collector.exports[0].resource_spans[0].resource)["service.name"] == "front"
    assert http_collector.headers["x-team"] == "search"


async def test_a_url_with_the_traces_path_means_http(http_collector):
    async with rig(1, "--otlp-traces-endpoint", f"{http_collector.url}/v1/traces") as router:
        await router.post()
    assert http_collector.named("try")


async def test_a_collector_that_is_away_holds_up_no_request_and_no_exit(free_port, monkeypatch, caplog):
    monkeypatch.setattr(tracing, "FLUSH_SECS", 0.05)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3")
    caplog.set_level(logging.WARNING)
    async with rig(1, "--otlp-traces-endpoint", f"127.0.0.1:{free_port}") as router:
        assert (await router.post()).status == 200
    assert "did not take the last spans" in caplog.text


async def test_with_tracing_off_the_clients_context_passes_untouched():
    async with rig(1) as router:
        await router.post(headers={"traceparent": TRACEPARENT})
    assert router.seen[0].headers["traceparent"] == TRACEPARENT


def test_nothing_is_imported_while_off_and_a_missing_extra_is_one_line():
    script = """
import asyncio, sys
from replica.command.options import parse
from router import app, cli
async def build():
    app.Router(parse(app.Settings, [], ""))
asyncio.run(build())
assert not [name for name in sys.modules if name.startswith(("opentelemetry", "grpc"))]
sys.modules["opentelemetry"] = None
sys.argv[1:] = "serve --enable-trace --port 0 --admin-port 0".split()
cli.main()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (
        2,
        "kvroute: tracing needs OpenTelemetry: in a clone of kvroute, pip install '.[otel]'\n",
    )


@pytest.mark.parametrize("endpoint", ["", "ftp://host:1", "host:port", "two words:4317", "http://:4317"])
def test_a_wrong_endpoint_is_refused(endpoint):
    with pytest.raises(UsageError, match="--otlp-traces-endpoint: write it like"):
        parse(Settings, ["--otlp-traces-endpoint", endpoint], "")


async def test_an_unknown_protocol_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(UsageError, match="grpc or http/protobuf"):
        Router(parse(Settings, ["--enable-trace"], ""))
