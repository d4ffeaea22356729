"""The scaling flags."""

from pydantic import Field

from replica.command.options import Options


class ScalingOptions(Options, title="scaling"):
    warm_replicas: bool = Field(
        True, description="send a new replica the hottest prefixes, and the others those of one that leaves"
    )
    annotate_deletion_cost: bool = Field(
        False, description="mark each pod with its cache's worth, so that Kubernetes removes the cheapest"
    )
