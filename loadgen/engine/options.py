"""The flags that choose a profile, shared by every command that models an engine."""

from pydantic import Field

from loadgen.engine.profile import Profile, load_profile, shipped_profiles
from replica.command.options import Options


class ProfileOptions(Options, title="engine"):
    profile: str = Field(
        default="hybrid-27b",
        title="NAME_OR_FILE",
        description=f"{', '.join(shipped_profiles())}, or a file from fit",
    )
    host_cache: float | None = Field(
        default=None, ge=0, title="X", description="a host memory tier, as a multiple of the GPU cache"
    )
    disk_cache: float | None = Field(
        default=None, ge=0, title="X", description="a disk tier, in the same way"
    )
    speed: float | None = Field(
        default=None, gt=0, title="X", description="an engine this many times as fast"
    )
    gpu_blocks: int | None = Field(
        default=None, gt=0, title="N", description="another size of GPU cache, in blocks"
    )

    def engine_profile(self) -> Profile:
        return load_profile(self.profile).but(
            host_cache=self.host_cache, disk_cache=self.disk_cache, speed=self.speed, blocks=self.gpu_blocks
        )
