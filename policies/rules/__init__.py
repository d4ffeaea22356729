"""The policies by name. Importing this loads none of them."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from policies.rules.base import Policy


class Entry(NamedTuple):
    path: str
    summary: str
    peer: bool = False
    """Another router's rule, reimplemented as a baseline."""

    def load(self) -> "type[Policy]":
        module, name = self.path.split(":")
        policy: type[Policy] = getattr(import_module(f"policies.{module}"), name)
        return policy


def _peer(path: str, summary: str) -> Entry:
    return Entry(f"rules.{path}", f"Reimplemented rule: {summary}", peer=True)


POLICIES = {
    "cache_aware": Entry("scheduler.policy:CacheAware", "Decides where and when, by cost in seconds"),
    "round_robin": Entry("rules.simple:RoundRobin", "Each replica in turn"),
    "random": Entry("rules.simple:Random", "Any replica"),
    "least_load": Entry("rules.simple:LeastLoad", "The fewest requests in flight"),
    "power_of_two": Entry("rules.simple:PowerOfTwo", "The less loaded of two at random"),
    "consistent_hash": Entry("rules.simple:ConsistentHash", "By session or prefix, with bounded load"),
    "vllm_router_kv_aware": _peer("vllm_router:KvAware", "vllm-router's kv_aware"),
    "vllm_router_cache_aware": _peer("vllm_router:CacheAware", "vllm-router's cache_aware"),
    "llm_d_guide": _peer("llm_d:Guide", "llm-d's optimized baseline"),
    "llm_d_chart": _peer("llm_d:Chart", "the default of llm-d's chart"),
    "dynamo": _peer("dynamo:Dynamo", "Dynamo's KV router"),
    "dynamo_queue": _peer("dynamo:DynamoQueue", "Dynamo's KV router with its queue"),
    "sglang": _peer("sglang:SGLang", "SGLang's cache_aware on its own tree"),
    "sglang_exact": _peer("sglang:SGLangExact", "SGLang's cache_aware on an exact index"),
    "smg": _peer("smg:Smg", "smg's cache_aware on an exact index"),
}
