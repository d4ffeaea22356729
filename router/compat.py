"""Takes the command lines of vllm-router and sglang-router, so that switching is a change of program name."""

from itertools import takewhile
from typing import NamedTuple

from replica.command.errors import UsageError

RENAMED = {
    "--model-path": "--tokenizer",
    "--queue-timeout-secs": "--max-hold-secs",
    "--ca-cert-paths": "--worker-ca-path",
    "--client-cert-path": "--worker-cert-path",
    "--client-key-path": "--worker-key-path",
}
POLICIES = {
    "kv_aware": "cache_aware",
    "manual": "consistent_hash",
    "prefix_hash": "consistent_hash",
    "rendezvous_hash": "consistent_hash",
    "sticky_least_loaded": "consistent_hash",
}


def _by_flag(reasons: dict[str, str]) -> dict[str, str]:
    return {f"--{name}": reason for reason, names in reasons.items() for name in names.split()}


IGNORED = _by_flag(
    {
        "costs are learned from traffic": """
            cache-threshold balance-abs-threshold balance-rel-threshold router-temperature kv-penalty-host
            kv-penalty-external kv-penalty-disk kv-aware-session-affinity-ttl-secs
            assignment-mode max-idle-secs
            bucket-adjust-interval-secs enable-program-scheduling program-scheduling-config-json""",
        "the index is as large as the replicas' caches": """
            max-tree-size eviction-interval eviction-interval-secs""",
        "the replicas are asked for this": """
            kv-event-block-size kv-event-model intra-node-data-parallel-size dp-aware enable-igw backend""",
        "replicas join whenever they are up": "worker-startup-timeout-secs worker-startup-check-interval",
        "a retry goes at once to another replica": """
            retry-initial-backoff-ms retry-max-backoff-ms retry-backoff-multiplier retry-jitter-factor""",
        "faults are judged without settings": """
            cb-failure-threshold cb-success-threshold cb-timeout-duration-secs cb-window-duration-secs
            disable-circuit-breaker health-failure-threshold health-success-threshold disable-health-check""",
        "the scheduler limits load, and --tenants-file sets rates": """
            max-concurrent-requests rate-limit-tokens-per-second""",
        "tokens are always cached": """
            tokenizer-cache-enable-l0 tokenizer-cache-l0-max-entries tokenizer-cache-enable-l1
            tokenizer-cache-l1-max-memory disable-tokenizer-autoload""",
        "the replicas parse their own output": "reasoning-parser tool-call-parser",
        "logs go to standard error": "log-dir control-plane-audit-enabled",
        "the buckets are fixed": "prometheus-duration-buckets",
        "the router stores no conversations": """
            history-backend redis-pool-max redis-retention-days postgres-pool-max oracle-pool-min
            oracle-pool-max oracle-pool-timeout-secs""",
    }
)
# Going on without these would give wrong answers, lose data or leave a door open.
REFUSED = _by_flag(
    {
        "kvroute has no prefill/decode disaggregation": """
            vllm-pd-disaggregation pd-disaggregation prefill decode prefill-policy decode-policy
            prefill-selector decode-selector pd-kv-events kv-connector vllm-discovery-address mini-lb""",
        "kvroute runs no middleware or tools": """
            wasm-middleware wasm-middleware-sha256 wasm-middleware-route mcp-config-path""",
        "kvroute guards its admin port with --admin-key": """
            control-plane-api-keys jwt-issuer jwt-audience jwt-jwks-uri jwt-role-mapping""",
        "kvroute stores no conversations": """
            postgres-db-url oracle-wallet-path oracle-tns-alias oracle-connect-descriptor oracle-username
            oracle-password""",
    }
)


class Translation(NamedTuple):
    argv: list[str]
    remarks: list[str]


def translate(argv: list[str]) -> Translation:
    ours, remarks, at = [], [], 0
    while at < len(argv):
        name, equals, value = argv[at].partition("=")
        if not name.startswith("--"):
            ours.append(argv[at])
            at += 1
            continue
        following = list(takewhile(lambda word: not word.startswith("--"), argv[at + 1 :]))
        at += 1 + len(following)
        if name in REFUSED:
            raise UsageError(f"{name} is not supported: {REFUSED[name]}")
        if name in IGNORED:
            remarks.append(f"{name} has no effect here: {IGNORED[name]}")
            continue
        policy = value or "".join(following[:1])
        if name == "--policy" and policy in POLICIES:
            remarks.append(f"--policy {policy} is {POLICIES[policy]} here")
            equals, value, following = "=", POLICIES[policy], following[0 if equals else 1 :]
        ours += [RENAMED.get(name, name) + equals + value, *following]
    return Translation(ours, list(dict.fromkeys(remarks)))
