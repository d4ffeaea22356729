"""The flags of a live run."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, Field, Json

from loadgen.client.prompts import Form
from replica.command.options import Options


def _fits_a_header(key: str) -> str:
    if not key.strip().isprintable():
        raise ValueError("a key cannot hold line breaks or control characters")
    return key.strip()


def _names_a_key(text: str) -> str:
    name, _, key = text.partition("=")
    if not (name and _fits_a_header(key)):
        raise ValueError("write each as TENANT=KEY")
    return f"{name}={key.strip()}"


class ServerOptions(Options, title="requests"):
    """What any client of a server needs."""

    model: str | None = Field(
        None, title="NAME", description="default: the trace's, or the first that the server lists"
    )
    # Not OPENAI_API_KEY: that one would go to whatever server is being tested.
    api_key: Annotated[str, AfterValidator(_fits_a_header)] | None = Field(
        default_factory=lambda: os.environ.get("KVROUTE_API_KEY"),
        validate_default=True,
        repr=False,
        description="default: $KVROUTE_API_KEY",
    )


class ClientOptions(ServerOptions, title="requests"):
    tenant_keys: list[Annotated[str, AfterValidator(_names_a_key)]] = Field(
        [], title="TENANT=KEY", repr=False, description="keys for a trace's tenants; * for those not named"
    )
    prompts: Form = Field("chat", title="FORM", description="how made-up prompts are sent")
    timeout: float = Field(600, gt=0, title="SECS", description="give up on a request after this long")
    extra_body: Json[dict[str, Any]] | None = Field(None, title="JSON", description="added to every body")

    @property
    def usual_key(self) -> str | None:
        """For trial requests, and for tenants with no key of their own."""
        return self.api_key or next((text.partition("=")[2] for text in self.tenant_keys), None)
