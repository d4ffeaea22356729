"""The flags of `compare`."""

import shlex
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from loadgen.client.options import ClientOptions
from loadgen.engine.options import ProfileOptions
from loadgen.report.summary import TargetOptions
from loadgen.workloads.options import WorkloadOptions
from policies.rules import POLICIES
from replica.command.options import split_commas
from replica.command.policy import PolicyNames
from replica.command.urls import ServerUrl, server_url

DEFAULT_POLICIES = ["round_robin", "least_load", "cache_aware"]


class Contender(NamedTuple):
    """One of our policies, a router that already runs, or a command that starts one."""

    name: str
    policy: str | None = None
    url: str | None = None
    command: tuple[str, ...] = ()


def policy_contender(policy: str) -> Contender:
    return Contender(policy + " (reimplemented rule)" * POLICIES[policy].peer, policy)


def _router(text: str) -> Contender:
    name, _, how = text.partition("=")
    if not name.strip() or not how.strip():
        raise ValueError("write it as NAME=URL or NAME=COMMAND")
    if how.startswith(("http://", "https://")):
        return Contender(name, url=server_url(how))
    if "{port}" not in how:
        raise ValueError(f"the command for {name} must say where {{port}} goes")
    return Contender(name, command=tuple(shlex.split(how)))


class CompareOptions(TargetOptions, ClientOptions, ProfileOptions, WorkloadOptions, title="comparison"):
    """Run one workload through several policies, each from cold caches. Ctrl-C keeps the results so far."""

    passed_on: ClassVar = "serve_args"

    out: Path = Field(Path("kvroute-report"), title="FOLDER", description="default: kvroute-report")
    policy: PolicyNames = Field(
        [], title="NAME", description=f"default {','.join(DEFAULT_POLICIES)}; any of {', '.join(POLICIES)}"
    )
    router: list[str] = Field(
        [],
        title="NAME=URL|COMMAND",
        description="another router; a command may use {port}, {admin_port}, {worker_urls}, {event_sources}",
    )
    worker_urls: list[ServerUrl] = Field([], title="URL", description="use these replicas, not emulated ones")
    replicas: int = Field(4, gt=0, le=256, title="N", description="how many to emulate or simulate")
    simulated: bool = Field(False, description="start no servers: simulate everything")
    loads: Annotated[list[PositiveFloat], BeforeValidator(split_commas)] = Field(
        [], title="LOAD", description="measure the curves at these rates, or numbers of users"
    )
    find_knee: bool = Field(False, description="search for each knee with live runs, not in simulation")
    parallel: int = Field(3, gt=0, title="N", description="emulated fleets that run at once")
    as_json: bool = Field(False, description="print results.json instead of tables")
    serve_args: list[str] = Field([], description="flags for `kvroute serve`")

    @field_validator("router")
    @classmethod
    def _readable(cls, routers: list[str]) -> list[str]:
        for router in routers:
            _router(router)
        return routers

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.simulated and (self.worker_urls or self.router or self.serve_args):
            raise ValueError("--simulated takes no --worker-urls, --router or flags for the router")
        if self.loads and self.find_knee:
            raise ValueError("give --loads or --find-knee, not both")
        names = [contender.name for contender in self.contenders]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two routers are named {twice}")
        return self

    @property
    def contenders(self) -> list[Contender]:
        """Routers that already run are compared with each other, unless a policy is named too."""
        routers = [_router(router) for router in self.router]
        only_running = routers and all(router.url for router in routers) and not self.worker_urls
        usual = [] if only_running else ["cache_aware"] if routers else DEFAULT_POLICIES
        return [*map(policy_contender, self.policy or usual), *routers]

    @property
    def modelled(self) -> bool:
        """Whether the replicas are ours to emulate or simulate."""
        return not self.worker_urls and not all(contender.url for contender in self.contenders)
