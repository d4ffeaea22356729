"""The tracing flags, under sglang-router's names."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from replica.command.options import Options


def _collector(text: str) -> str:
    """A URL. No error repeats it, as it may hold a key."""
    text = text.strip()
    url = text.replace("grpc://", "http://", 1) if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or " " in url or not url.isprintable():
        raise ValueError("write it like localhost:4317 for gRPC, or http://localhost:4318/v1/traces")
    return url


class TracingOptions(Options, title="tracing"):
    enable_trace: bool = Field(False, description="send OpenTelemetry spans; OTEL_* variables apply")
    otlp_traces_endpoint: Annotated[str, AfterValidator(_collector)] | None = Field(
        None, description="send them here: HOST:PORT for gRPC, or a URL that ends in /v1/traces for HTTP"
    )

    @property
    def traces(self) -> bool:
        return self.enable_trace or self.otlp_traces_endpoint is not None
