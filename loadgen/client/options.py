"""The flags of a live run."""

import os
from typing import Any

from pydantic import Field, Json, field_validator

from loadgen.client.prompts import Form
from replica.command.options import Options


class ClientOptions(Options, title="requests"):
    model: str | None = Field(None, title="NAME", description="default: the first that the server lists")
    prompts: Form = Field("chat", title="FORM", description="how made-up prompts are sent")
    # Not OPENAI_API_KEY: that one would go to whatever server is being tested.
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("KVROUTE_API_KEY"),
        validate_default=True,
        repr=False,
        description="default: $KVROUTE_API_KEY",
    )
    timeout: float = Field(600, gt=0, title="SECS", description="give up on a request after this long")
    extra_body: Json[dict[str, Any]] | None = Field(None, title="JSON", description="added to every body")

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: str | None) -> str | None:
        if key and not key.strip().isprintable():
            raise ValueError("a key cannot hold line breaks or control characters")
        return key and key.strip()
