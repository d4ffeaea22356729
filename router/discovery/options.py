"""The discovery flags. Those for Kubernetes have vllm-router's names."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from replica.command.options import Options, flag, split_commas
from replica.command.urls import ServerUrl

_LABEL = re.compile(r"([a-z0-9.-]+/)?[A-Za-z0-9][\w.-]*=[\w.-]*", re.ASCII)
_NAMESPACE = re.compile(r"\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def _labels(value: object) -> object:
    """Takes kubectl's `a=1,b=2` and a YAML mapping too."""
    if isinstance(value, dict):
        return [f"{key}={each}" for key, each in value.items()]
    return split_commas(value)


def _label(text: str) -> str:
    if not _LABEL.fullmatch(text := text.strip()):
        raise ValueError(f"{text!r} is not a label; write it like app=vllm")
    return text


def _namespace(text: str) -> str:
    if not _NAMESPACE.fullmatch(text):
        raise ValueError(f"{text!r} is not the name of a namespace")
    return text


def _plain_http(url: str) -> str:
    if not url.startswith("http://"):
        raise ValueError("replicas are called by address, which a certificate would not name; use http://")
    return url


class DiscoveryOptions(Options, title="discovery"):
    service_discovery: bool = Field(
        False, description="take as replicas the ready pods that match --selector"
    )
    selector: Annotated[list[Annotated[str, AfterValidator(_label)]], BeforeValidator(_labels)] = Field(
        [], title="KEY=VALUE", description="labels that each such pod has"
    )
    service_discovery_namespace: Annotated[str, AfterValidator(_namespace)] | None = Field(
        None, title="NAME", description="where they are, or * for everywhere (default: the router's own)"
    )
    service_discovery_port: int | None = Field(
        None, ge=1, le=65535, description="default: the pod's port named http, else its first, else 8000"
    )
    service_discovery_dns: list[Annotated[ServerUrl, AfterValidator(_plain_http)]] = Field(
        [], title="URL", description="take each address of this URL's host as a replica"
    )

    @model_validator(mode="after")
    def _names_pods(self) -> Self:
        if self.service_discovery and not self.selector:
            raise ValueError("--service-discovery needs --selector, or every pod would be sent prompts")
        for name in ("selector", "service_discovery_namespace", "service_discovery_port"):
            if getattr(self, name) and not self.service_discovery:
                raise ValueError(f"{flag(name)} needs --service-discovery")
        if len(self.labels) < len(set(self.selector)):
            raise ValueError("--selector gives one label two values, so no pod could match")
        return self

    @property
    def labels(self) -> dict[str, str]:
        return {key: value for key, _, value in (label.partition("=") for label in self.selector)}
