"""The settings of a fleet of emulated replicas."""

from typing import Self

from pydantic import Field, model_validator

from loadgen.emulator.faults import FaultOptions
from loadgen.engine.options import ProfileOptions
from loadgen.engine.profile import Profile


class EmulatorOptions(FaultOptions, ProfileOptions, title="servers"):
    """Serve modelled replicas that speak like vLLM, all in this process."""

    replicas: int = Field(default=4, gt=0, le=256, title="N", description="how many servers")
    host: str = Field(default="127.0.0.1", description="the address to listen on")
    port: int = Field(
        default=0, ge=0, le=65535, description="the first of consecutive ports; 0 takes free ones"
    )
    event_port: int = Field(
        default=0,
        ge=0,
        le=65535,
        description="the same for events: each engine takes one, and the next for replay",
    )
    events: bool = Field(default=True, description="publish cache events")
    replay_batches: int = Field(
        default=10_000, ge=0, title="N", description="batches kept for replay; 0 for no socket"
    )
    event_delay: float = Field(
        default=0, ge=0, title="SECS", description="publish each batch this much later"
    )
    data_parallel_size: int = Field(
        default=1, gt=0, le=64, title="N", description="engines behind each server"
    )
    model: str | None = Field(
        default=None,
        title="NAME",
        description="the name served (default: the tokenizer's, or else the profile's)",
    )
    tokenizer: str | None = Field(
        default=None, title="NAME_OR_FOLDER", description="a real tokenizer; without one, 4 bytes are a token"
    )
    lora_modules: list[str] = Field(default=[], title="NAME", description="adapters that requests may name")
    api_key: str | None = Field(default=None, title="KEY", description="required under /v1 and /emulator")
    render: bool = Field(default=False, description="serve the render endpoints, which otherwise answer 403")
    responses_store: bool = Field(default=False, description="keep responses, for previous_response_id")
    block_size: int | None = Field(
        default=None, gt=0, title="TOKENS", description="the same memory in other blocks"
    )
    max_model_len: int | None = Field(
        default=None, gt=1, title="TOKENS", description="another context length"
    )
    time_scale: float = Field(
        default=1, gt=0, title="X", description="run this many times as fast as real time"
    )
    instant: bool = Field(default=False, description="answer at once, with hits and events as usual")
    prefix_caching: bool = Field(
        default=True, description="off with --instant, no engine runs: the cheapest server"
    )
    keep_requests: int = Field(default=16, ge=0)
    """How many of the latest requests `Replica.received` holds."""

    @model_validator(mode="after")
    def _ports_exist(self) -> Self:
        engines = self.replicas * self.data_parallel_size
        if self.port + self.replicas > 65536 or self.event_port + 2 * engines > 65536:
            raise ValueError("consecutive ports would pass 65535; start lower")
        return self

    def engine_profile(self) -> Profile:
        """`gpu_blocks` counts blocks of the size asked for."""
        profile = super().engine_profile()
        if self.block_size:
            profile = profile.with_block_size(self.block_size)
        return profile.but(blocks=self.gpu_blocks, max_length=self.max_model_len)
