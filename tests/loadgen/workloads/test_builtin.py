from collections import Counter
from itertools import pairwise

import pytest

from loadgen.workloads.builtin import BUILTINS
from loadgen.workloads.options import WorkloadOptions, open_traffic
from replica.command.errors import UsageError
from replica.command.options import parse
from tests.support.traffic import facts, ideal_hit_rate, ideal_hits, played


@pytest.mark.parametrize("name", BUILTINS)
def test_each_is_prefill_heavy_and_seeded(name):
    requests = played(workload=name, requests=500, users=1)
    assert len(requests) == 500
    assert 19 <= sum(r.prompt_tokens for r in requests) / sum(r.output_tokens for r in requests) <= 47
    assert facts(played(workload=name, requests=20, users=1)) == facts(requests[:20])
    assert facts(played(workload=name, requests=20, users=1, seed=1)) != facts(requests[:20])


def test_a_shared_prompt_saves_99_percent_and_the_control_nothing():
    assert open_traffic(WorkloadOptions(workload="shared-prompt")).load == 100
    assert ideal_hit_rate(played(workload="shared-prompt")) == pytest.approx(0.99, abs=0.003)
    assert ideal_hit_rate(played(workload="unique", requests=200)) == 0


def test_tenants_are_240_zipf_system_prompts():
    requests = played(workload="tenants")
    popularity = Counter(int(r.piece_ids[0]) for r in requests)
    assert 235 <= len(popularity) <= 240
    first_share = 1 / sum(rank**-0.7 for rank in range(1, 241))
    assert max(popularity.values()) / 4000 == pytest.approx(first_share, rel=0.15)
    assert all(
        8192 + 513 <= r.prompt_tokens <= 8192 + 1023 and 50 <= r.output_tokens <= 350 for r in requests
    )


def test_a_chat_turn_extends_the_last():
    requests = played(workload="chat", users=1, requests=4)
    assert ideal_hits(requests)[1:] == [r.prompt_tokens for r in requests[:-1]]


@pytest.mark.parametrize("rate", [2, 20])
def test_an_open_loop_keeps_its_rate_and_the_pace_of_its_conversations(rate):
    requests = played(workload="chat", rate=rate, duration=150)
    assert len(requests) == pytest.approx(150 * rate, rel=0.15)
    assert all(a.time <= b.time <= 150 for a, b in pairwise(requests))
    times = {}
    for r in requests:
        times.setdefault(int(r.piece_ids[1]), []).append(r.time)
    gaps = [b - a for turns in times.values() for a, b in pairwise(turns)]
    assert sum(gaps) / len(gaps) == pytest.approx(15, rel=0.2)


def test_users_send_the_same_whoever_is_served_first():
    workload = open_traffic(WorkloadOptions(workload="agents", users=3)).at()
    forward = [[next(user) for _ in range(30)] for user in workload.users()]
    backward = [[next(user) for _ in range(30)] for user in reversed(workload.users())]
    assert [facts(turns) for turns in forward] == [facts(turns) for turns in reversed(backward)]


def test_scaled_lengths_keep_the_sharing():
    whole, small = (played(workload="agents", users=1, requests=60, length_scale=x) for x in (1, 0.1))
    assert [r.prompt_tokens for r in small] == pytest.approx([r.prompt_tokens / 10 for r in whole], abs=1)
    assert ideal_hit_rate(small) == pytest.approx(ideal_hit_rate(whole), abs=0.002)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workload agent", "did you mean agents"),
        ("--workload chat --trace x", "not both"),
        ("--rate 1 --users 2", "not both"),
        ("--rate 0", "--rate"),
        ("--workload tenants --max-context 4096", "try --length-scale"),
    ],
)
def test_wrong_flags_name_the_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        open_traffic(parse(WorkloadOptions, flags.split(), "test"))
