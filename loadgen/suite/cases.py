"""The suite's 16 rows, and variations of them that the scheduler was not tuned on."""

from dataclasses import dataclass, replace
from pathlib import Path

from loadgen.engine.profile import Profile, load_profile
from loadgen.report.summary import Targets
from loadgen.workloads.options import WorkloadOptions

MAX_CONTEXT = 131_072
HOST_CACHE = 4
REQUESTS = 4000
AGENT_SECS = 2000
SKIP_PER_SEED = 50
"""A recorded trace has nothing random in it, so each seed starts a little later in it."""

TRACES = {
    "agents": "claude-code.jsonl.xz",
    "conversation": "mooncake-conversation.jsonl.xz",
    "synthetic": "mooncake-synthetic.jsonl.xz",
    "ragpulse": "ragpulse.tar.xz",
}


@dataclass(frozen=True)
class Case:
    profile: str
    host: bool
    workload: str
    start: float
    """Where the search for the peers' knee begins."""
    variation: str = ""
    replicas: int = 4
    routers: int = 1
    speed: float = 1.0
    skip: int = 0
    length_scale: float = 1.0
    pause_scale: float = 1.0
    max_pause: float = 60.0
    size: float = 1.0
    """Multiplies the number of requests, or an agent run's length."""

    @property
    def name(self) -> str:
        model = self.profile.partition("-")[0] + ("+host" if self.host else "")
        return "/".join(filter(None, (model, self.workload, self.variation)))

    @property
    def closed(self) -> bool:
        return self.workload == "agents"

    @property
    def past_knee(self) -> float:
        return 1.75 if self.closed else 1.25

    def engine(self) -> Profile:
        return load_profile(self.profile).but(host_cache=HOST_CACHE if self.host else 0, speed=self.speed)

    def targets(self) -> Targets:
        """Those of the profile, stretched for a slower engine and tightened for a faster one."""
        profile = load_profile(self.profile)
        return Targets(profile.ttft_target_secs / self.speed, profile.tpot_target_secs / self.speed)

    def traffic(self, traces: Path, seed: int) -> WorkloadOptions:
        recorded = self.workload in TRACES
        options = {
            "workload": None if recorded else self.workload,
            "trace": traces / TRACES[self.workload] if recorded else None,
            "users": 1 if self.closed else None,
            "duration": AGENT_SECS * self.size if self.closed else None,
            "requests": None if self.closed else round(REQUESTS * self.size),
            "skip": self.skip + (SKIP_PER_SEED * seed if recorded and not self.closed else 0),
            "seed": seed,
            "max_context": MAX_CONTEXT,
            "length_scale": self.length_scale,
            "pause_scale": self.pause_scale,
            "max_pause": self.max_pause,
        }
        return WorkloadOptions.model_validate(options)


_WORKLOADS = ("agents", "conversation", "synthetic", "tenants")
_STARTS = {
    ("hybrid-27b", False): (29, 2.4, 2.7, 9),
    ("hybrid-27b", True): (66, 2.9, 4.4, 11.4),
    ("dense-8b", False): (21, 3.6, 4.6, 21.8),
    ("dense-8b", True): (35, 4, 7.2, 24.6),
}
ROWS = [
    Case(profile, host, workload, start)
    for (profile, host), starts in _STARTS.items()
    for workload, start in zip(_WORKLOADS, starts, strict=True)
]


def _hold_outs() -> list[Case]:
    row = {case.name: case for case in ROWS}
    agents, first_user = row["hybrid/agents"], row["hybrid+host/agents"]
    conversation, tenants = row["dense/conversation"], row["hybrid/tenants"]

    def fleet(case: Case, replicas: int, size: float) -> Case:
        start = case.start * replicas / case.replicas
        return replace(case, variation=f"{replicas}-replicas", replicas=replicas, start=start, size=size)

    def engine(case: Case, variation: str, speed: float) -> Case:
        start = case.start if case.closed else case.start * speed
        return replace(case, variation=variation, speed=speed, start=start)

    return [
        fleet(agents, 2, 1),
        fleet(conversation, 2, 1),
        fleet(agents, 16, 0.5),
        fleet(conversation, 16, 2),
        fleet(agents, 64, 0.25),
        fleet(conversation, 64, 3),
        Case("hybrid-27b", False, "ragpulse", 10, "other-trace"),
        Case("dense-8b", False, "ragpulse", 35, "other-trace"),
        replace(row["hybrid/conversation"], variation="later", skip=8000),
        replace(row["dense/agents"], variation="later", skip=400),
        replace(agents, variation="short-pauses", pause_scale=0.3),
        replace(first_user, variation="long-pauses", pause_scale=2, max_pause=120, start=90),
        replace(row["dense/agents"], variation="half-size", length_scale=0.5, start=30),
        replace(row["dense/tenants"], variation="double-size", length_scale=2, start=5),
        *(engine(case, "3x-faster", 3) for case in (agents, conversation)),
        *(engine(case, "3x-slower", 1 / 3) for case in (agents, conversation)),
        *(
            replace(case, variation="2-routers", routers=2)
            for case in (agents, first_user, conversation, tenants)
        ),
    ]


HOLD_OUTS = _hold_outs()
