"""What a simulated run is made of, apart from its workload."""

from dataclasses import dataclass, field

from loadgen.engine.profile import Profile
from policies.tuning import Tuning


@dataclass(frozen=True, slots=True)
class AddReplica:
    """A cold replica joins, under the next number. By default it is like the first."""

    at: float
    profile: Profile | None = None


@dataclass(frozen=True, slots=True)
class RemoveReplica:
    """It gets nothing new, and finishes what it has."""

    at: float
    replica: int


@dataclass(frozen=True, slots=True)
class SetSpeed:
    """It runs at `speed` times its profile's speed, and no router is told."""

    at: float
    replica: int
    speed: float


type FleetChange = AddReplica | RemoveReplica | SetSpeed


@dataclass(frozen=True, slots=True)
class Scenario:
    profile: Profile | tuple[Profile, ...]
    """One for all replicas, or one for each."""
    replicas: int = 4
    """Unused when there is a profile for each."""
    policy: str = "cache_aware"
    tuning: Tuning = field(default_factory=Tuning)
    seed: int = 0
    routers: int = 1
    """Each request goes to one of them at random."""
    events: bool = True
    event_delay: float = 0.01
    """From an engine's publishing a batch to the routers' applying it, in seconds."""
    block_size: int | None = None
    """Coarser blocks for dense profiles, to run faster. Hybrid profiles keep their own."""
    changes: tuple[FleetChange, ...] = ()

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return self.profile if isinstance(self.profile, tuple) else (self.profile,) * self.replicas
