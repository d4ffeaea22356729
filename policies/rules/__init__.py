"""The policies by name. Importing this loads none of them."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from policies.rules.base import Policy


class Entry(NamedTuple):
    path: str
    peer: bool = False
    """Another router's rule, reimplemented as a baseline."""

    def load(self) -> type[Policy]:
        module, name = self.path.split(":")
        policy: type[Policy] = getattr(import_module(f"policies.{module}"), name)
        return policy


def _peer(path: str) -> Entry:
    return Entry(f"rules.{path}", peer=True)


POLICIES = {
    "cache_aware": Entry("scheduler.policy:CacheAware"),
    "round_robin": Entry("rules.simple:RoundRobin"),
    "random": Entry("rules.simple:Random"),
    "least_load": Entry("rules.simple:LeastLoad"),
    "power_of_two": Entry("rules.simple:PowerOfTwo"),
    "consistent_hash": Entry("rules.simple:ConsistentHash"),
    "vllm_router_kv_aware": _peer("vllm_router:KvAware"),
    "vllm_router_cache_aware": _peer("vllm_router:CacheAware"),
    "llm_d_guide": _peer("llm_d:Guide"),
    "llm_d_chart": _peer("llm_d:Chart"),
    "dynamo": _peer("dynamo:Dynamo"),
    "dynamo_queue": _peer("dynamo:DynamoQueue"),
    "sglang": _peer("sglang:SGLang"),
    "sglang_exact": _peer("sglang:SGLangExact"),
    "smg": _peer("smg:Smg"),
}
