"""Where spans go. The SDK reads the standard variables itself, but for the choice of protocol."""

import logging
import os
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from replica.command.errors import UsageError

HTTP_PATH = "/v1/traces"


def new_provider(endpoint: str | None) -> TracerProvider:
    # It would quote each client's malformed `tracestate` in our log.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
    try:
        ours = Resource.create({"service.name": "kvroute", "service.version": version("kvroute")})
        resource = ours.merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    except (ValueError, OSError) as error:
        raise UsageError(f"an OTEL_* variable is wrong: {error}") from None
    return provider


def _exporter(endpoint: str | None) -> SpanExporter:
    protocol = _variable("PROTOCOL")
    if not protocol:
        is_http = urlsplit(endpoint or _variable("ENDPOINT")).path.rstrip("/").endswith(HTTP_PATH)
        protocol = "http/protobuf" if is_http else "grpc"
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if endpoint and not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + HTTP_PATH
        return over_http.OTLPSpanExporter(endpoint)
    if protocol != "grpc":
        raise ValueError(f"the protocol is grpc or http/protobuf, not {protocol!r}")
    # Our children exec at once, so gRPC's fork handlers would only stall the loop and write to the log.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint)


def _variable(name: str) -> str:
    get = os.environ.get
    return (get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get(f"OTEL_EXPORTER_OTLP_{name}") or "").strip()
