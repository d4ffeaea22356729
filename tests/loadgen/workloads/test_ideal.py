from random import Random

import numpy as np

from loadgen.workloads.base import Request
from loadgen.workloads.ideal import IdealCache
from loadgen.workloads.pieces import from_blocks
from tests.support.traffic import ideal_hits, request, shared_length


def test_merged_runs_of_blocks_share_exactly_what_the_blocks_do():
    random, prompts, requests = Random(0), [], []
    for number in range(300):
        ids = [random.choice((1, 2, 3, 4, 2**64 - 1, 0)) for _ in range(random.randint(1, 6))]
        length = 4 * len(ids) - random.randrange(4)
        prompts.append([(block, offset) for block in ids for offset in range(4)][:length])
        requests.append(Request(*from_blocks(np.array(ids, np.uint64), 4, length, number + 100), 1))
    longest = [shared_length(p, prompts[:n]) for n, p in enumerate(prompts)]
    assert ideal_hits(requests) == longest


def test_it_forgets_what_is_long_unused_and_keeps_what_is_hot():
    cache = IdealCache(capacity=10)
    cache.admit(request((1, 5)))
    hits = [cache.admit(request((2, 7), (100 + n, 3))) for n in range(100)]
    assert hits[1:] == [7] * 99
    assert cache.admit(request((1, 5))) == 0
