"""A profile: the cache, limits and speed of one model on one kind of hardware."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from policies.index.updates import Group, Kind, Layout
from replica.command.errors import UsageError, suggest
from replica.command.files import read_yaml
from replica.command.options import describe

VERSION = 1
_SHIPPED = Path(__file__).with_name("profiles")


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Timing(_Frozen):
    """In seconds. docs/engine-model.md has the formula."""

    step: PositiveFloat
    token: NonNegativeFloat
    pair: NonNegativeFloat = 0.0
    sequence: NonNegativeFloat = 0.0
    context: NonNegativeFloat = 0.0
    floor: NonNegativeFloat = 0.0
    intake: NonNegativeFloat = 0.0
    intake_token: NonNegativeFloat = 0.0
    host_token: NonNegativeFloat = 4e-6
    disk_token: NonNegativeFloat = 5e-5

    def chunk(self, done: int, new: int) -> float:
        """What `new` prompt tokens, after `done` others, add to a step."""
        return new * (self.token + self.pair * (done + new / 2)) + self.context * done


class Profile(_Frozen):
    version: Annotated[int, Field(ge=1, le=VERSION)]
    name: str
    about: str = ""
    block_size: PositiveInt
    blocks: PositiveInt
    """Usable GPU blocks: vLLM's `num_gpu_blocks` less the one that it reserves."""
    state_blocks: NonNegativeInt = 0
    """What one recurrent state takes: a block for each Mamba group. 0 on a dense model."""
    states: Literal["checkpoints", "chunk_ends"] = "checkpoints"
    """Which states are kept: as in vLLM 0.36, or as in 0.26."""
    max_length: PositiveInt
    token_budget: PositiveInt = 8192
    max_sequences: PositiveInt = 1024
    async_scheduling: bool = True
    host_cache: NonNegativeFloat = 0.0
    """The host tier, as a multiple of the GPU cache."""
    disk_cache: NonNegativeFloat = 0.0
    speed: PositiveFloat = 1.0
    """Divides the time of every step."""
    timing: Timing
    ttft_target_secs: PositiveFloat = 5.0
    tpot_target_secs: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _holds_a_request(self) -> Self:
        if self.longest < 2:
            raise ValueError(f"a cache of {self.blocks} blocks cannot hold any request")
        return self

    @property
    def hybrid(self) -> bool:
        return self.state_blocks > 0

    @property
    def capacity(self) -> int:
        """Of the GPU cache, in tokens."""
        return self.blocks * self.block_size

    @property
    def longest(self) -> int:
        """The most tokens, prompt and output together, that one request may have."""
        return min(self.max_length, (self.blocks - 2 * self.state_blocks) * self.block_size)

    @property
    def layout(self) -> Layout:
        """The state groups come first, and attention last."""
        groups = dict.fromkeys(range(self.state_blocks), Group(Kind.STATE))
        return Layout(self.block_size, groups | {self.state_blocks: Group(Kind.FULL)})

    def but(self, **changes: object) -> Profile:
        """A copy with other values, such as `host_cache=4` or `speed=0.5`. None leaves a value as it is."""
        given = {name: value for name, value in changes.items() if value is not None}
        return validated(dict(self) | given, f"profile {self.name}")

    def with_block_size(self, block_size: int) -> Profile:
        """The same memory in other blocks."""
        return self.but(block_size=block_size, blocks=self.capacity // block_size)


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def load_profile(name: str) -> Profile:
    """A shipped profile by name, or a YAML or JSON file by path."""
    path = _SHIPPED / f"{name}.yaml" if name in shipped_profiles() else Path(name)
    if path.suffix not in (".yaml", ".yml", ".json") and not path.exists():
        raise UsageError(f"{name!r} is not a profile or a file{suggest(name, shipped_profiles())}")
    document = read_yaml(path)
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise UsageError(f"{path} is a profile of version {version}; this release reads up to {VERSION}")
    return validated({str(key): value for key, value in document.items()}, str(path))


def validated(values: dict[str, object], source: str) -> Profile:
    try:
        return Profile.model_validate(values)
    except ValidationError as error:
        names = {name: name for name in (*values, *Profile.model_fields)}
        raise UsageError(f"{source}: {describe(error.errors()[0], Profile, names)}") from None
