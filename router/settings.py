"""The router's settings: flags, `KVROUTE_*` variables and the YAML file all fill this one model."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from replica.command.logs import LogOptions
from replica.command.options import Options
from replica.command.policy import PolicyName
from replica.command.urls import ServerUrl, is_loopback
from replica.events.sources import SourceFlag
from replica.store.connection import RedisUrl
from router.discovery.options import DiscoveryOptions
from router.insight.options import InsightOptions
from router.scaling.options import ScalingOptions
from router.tracing.options import TracingOptions


def _header_text(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()
    if not text:
        raise ValueError("it is empty; to ask for no key, leave it out")
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a key is one line of printable ASCII")
    return SecretStr(text)


def _path(path: str) -> str:
    if not (path.startswith("/") and path.isascii() and path.isprintable() and " " not in path):
        raise ValueError(f"{path!r} should be a path such as /health")
    return path


def _origin(text: str) -> str:
    """As a browser sends it, since the two are compared byte for byte."""
    origin = text.lower().rstrip("/")
    if not re.fullmatch(r"\*|null|[a-z][a-z+.-]*://([\w.-]+|\[[\w:]+\])(:\d+)?", origin, re.ASCII):
        raise ValueError(f"{text!r} is not an origin; write each like https://app.example.com, or give *")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def is_template(text: str) -> bool:
    return "{" in text or Path(text).expanduser().is_file()


def _template(text: str) -> str:
    if not is_template(text):
        raise ValueError(f"{text!r} is neither a file nor a template")
    return text


Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[ByteSize, Field(gt=0)]
Key = Annotated[SecretStr, AfterValidator(_header_text)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)]


class Listening(Options, title="listening"):
    host: str = Field("127.0.0.1", description="address for clients")
    port: Port = Field(30000, description="port for clients")
    admin_host: str = Field("127.0.0.1", description="address for metrics, the dashboard and admin calls")
    admin_port: Port = Field(29000, description="their port")
    tls_cert_path: FilePath | None = Field(None, description="serve clients over TLS with this PEM chain")
    tls_key_path: FilePath | None = Field(None, description="its private key, if in a file of its own")
    cors_allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(
        [], title="ORIGIN", description="answer CORS here, for these origins (default: as the replicas do)"
    )
    request_id_headers: list[str] = Field(
        ["x-request-id"], title="NAME", description="headers that carry a client's request id"
    )
    access_log: bool = Field(False, description="log every request, not only those that fail")
    # A supervisor keeps the sockets open across restarts, and learns when we accept on them.
    listen_fd: int | None = None
    admin_fd: int | None = None
    ready_fd: int | None = None


class Replicas(Options, title="replicas"):
    worker_urls: list[ServerUrl] = Field([], title="URL", description="the replicas")
    worker_api_key: Key | None = Field(
        None, description="key for the replicas, not asked of clients (default: the first --api-key)"
    )
    worker_ca_path: list[FilePath] = Field([], description="trust only these PEM files for https replicas")
    worker_cert_path: FilePath | None = Field(None, description="show them this PEM chain")
    worker_key_path: FilePath | None = Field(None, description="its private key, if in a file of its own")
    kv_event_source: list[SourceFlag] = Field(
        [], title="URL=ENDPOINT", description="a replica's event socket, where it does not name it itself"
    )
    kv_event_replay_source: list[SourceFlag] = Field(
        [], title="URL=ENDPOINT", description="its replay socket"
    )
    redis_url: RedisUrl | None = Field(
        None, description="read the replicas' events, and share load with other routers, through Redis"
    )
    redis_password: SecretStr | None = Field(None, description="its password, if not in the URL")


class Routing(Options, title="routing"):
    policy: PolicyName = Field(
        "cache_aware",
        description="cache_aware, round_robin, random, least_load, power_of_two or consistent_hash",
    )
    max_hold_secs: NonNegativeFloat = Field(45, description="longest wait in the router; 0 never holds")
    ttft_target_secs: PositiveFloat | None = Field(
        None, description="time to first token to aim for (default: from the replicas' speed)"
    )
    tpot_target_secs: PositiveFloat | None = Field(None, description="likewise, time per output token")
    slice_prompts: bool = Field(True, description="let warm turns pass between slices of a late, long prompt")
    queue_size: NonNegativeInt = Field(10_000, title="N", description="most requests held for one model")


class Tokens(Options, title="tokens"):
    tokenizer: list[str] = Field(
        [],
        title="[MODEL=]SOURCE",
        description="hub name or folder of the tokenizer, or `none` (default: what the replica names)",
    )
    chat_template: Annotated[str, AfterValidator(_template)] | None = Field(
        None, title="FILE", description="as given to vLLM"
    )
    chat_template_content_format: Literal["auto", "string", "openai"] = Field(
        "auto", description="as given to vLLM"
    )
    default_chat_template_kwargs: JsonObject = Field({}, title="JSON", description="as given to vLLM")
    tokenize_timeout_secs: PositiveFloat = Field(2, description="past this, a prompt is matched by its text")


class Faults(Options, title="faults"):
    health_check_endpoint: Annotated[str, AfterValidator(_path)] = Field(
        "/health", title="PATH", description="what to probe"
    )
    health_check_interval_secs: PositiveFloat = Field(1, description="between probes of an idle replica")
    health_check_timeout_secs: PositiveFloat = Field(2, description="for one probe")
    retry_max_retries: NonNegativeInt = Field(5, title="N", description="further tries for one request")
    disable_retries: bool = Field(False, description="the same as --retry-max-retries 0")
    resume_streams: bool = Field(False, description="carry a cut plain-text stream on at another replica")
    pool_idle_timeout_secs: PositiveFloat = Field(2, description="reuse a replica's connection for this long")
    request_timeout_secs: PositiveFloat = Field(3600, description="give up on a reply silent for this long")
    shutdown_delay_secs: NonNegativeFloat = Field(0, description="on SIGTERM, go on accepting for this long")
    shutdown_grace_period_secs: NonNegativeFloat = Field(
        180, description="then let requests finish for this long"
    )


class Access(Options, title="access"):
    api_key: list[Key] = Field([], description="keys that clients must present")
    tenants_file: Path | None = Field(None, description="YAML of tenants and their keys; reread on change")
    salt_secret: SecretStr | None = Field(
        None, description="keeps tenants' caches apart; the same on all routers"
    )
    admin_key: Key | None = Field(None, description="key for the admin port; needed off loopback")


class Limits(Options, title="limits"):
    max_payload_size: Size = Field(ByteSize(128 << 20), description="largest body (default 128MiB)")
    max_buffered_size: Size = Field(ByteSize(1 << 30), description="all bodies in memory (default 1GiB)")
    max_connections: PositiveInt = Field(50_000, title="N", description="open client connections")
    client_timeout_secs: PositiveFloat = Field(60, description="drop a client that stalls sending or reading")


class Settings(
    LogOptions,
    TracingOptions,
    InsightOptions,
    Limits,
    Access,
    Faults,
    Tokens,
    Routing,
    ScalingOptions,
    DiscoveryOptions,
    Replicas,
    Listening,
):
    """Route OpenAI- and Anthropic-style requests to the vLLM replica that has their prefix cached."""

    configurable = True
    other_names = {  # noqa: RUF012
        "admin_host": ("--prometheus-host",),
        "admin_port": ("--prometheus-port",),
        "tokenizer": ("--tokenizer-path",),
    }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.tls_key_path and not self.tls_cert_path:
            raise ValueError("--tls-key-path needs --tls-cert-path")
        if self.worker_key_path and not self.worker_cert_path:
            raise ValueError("--worker-key-path needs --worker-cert-path")
        if self.annotate_deletion_cost and not self.service_discovery:
            raise ValueError("--annotate-deletion-cost needs --service-discovery")
        if self.max_payload_size > self.max_buffered_size:
            if "max_buffered_size" not in self.model_fields_set:
                self.max_buffered_size = self.max_payload_size
            elif "max_payload_size" not in self.model_fields_set:
                self.max_payload_size = self.max_buffered_size
            else:
                raise ValueError("--max-payload-size cannot be over --max-buffered-size")
        return self

    @property
    def admin_is_local(self) -> bool:
        return is_loopback(self.admin_host)

    @property
    def replica_key(self) -> str | None:
        key = self.worker_api_key or next(iter(self.api_key), None)
        return key.get_secret_value() if key else None
