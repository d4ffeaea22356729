"""Small workloads and traces for the load generator's tests."""

import json
from itertools import takewhile

from loadgen.workloads.base import Request
from loadgen.workloads.ideal import IdealCache
from loadgen.workloads.options import WorkloadOptions, open_traffic
from loadgen.workloads.pieces import listed


def request(*pieces, output=4, **rest):
    return Request(*listed(pieces), output, **rest)


def played(**options):
    """Every request of a workload; of a closed loop, one user's after another's."""
    traffic = open_traffic(WorkloadOptions(**options))
    workload = traffic.at()
    return [
        r for requests in (workload.users() if traffic.closed else [workload.requests()]) for r in requests
    ]


def ideal_hits(requests):
    cache = IdealCache()
    return [cache.admit(r) for r in requests]


def ideal_hit_rate(requests):
    return sum(ideal_hits(requests)) / sum(r.prompt_tokens for r in requests)


def facts(requests):
    return [(r.time, r.piece_ids.tolist(), r.piece_tokens.tolist(), r.output_tokens) for r in requests]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def mooncake_row(timestamp, length, ids, output=10, **rest):
    return {"timestamp": timestamp, "input_length": length, "output_length": output, "hash_ids": ids} | rest


def shared_length(prompt, earlier):
    """The longest start that it has in common with any of the `earlier` prompts."""
    pairs = (zip(prompt, other, strict=False) for other in earlier)
    return max((sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], p)) for p in pairs), default=0)
