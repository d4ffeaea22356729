import json
import lzma
from pathlib import Path

import numpy as np
import pytest

from loadgen.engine.engine import Engine
from loadgen.engine.profile import load_profile
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic
from tests.support.modelled import Arrival, branching_traffic, play, toy_profile

H100 = Path(__file__).parents[2] / "fixtures" / "h100"


def rows_of(path):
    with lzma.open(path) as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize("load", ["light", "heavy"])
@pytest.mark.parametrize("name", ["dense-8b", "hybrid-27b"])
def test_the_h100_replays_are_predicted(name, load):
    path = H100 / f"{name}-replay-{load}.jsonl.xz"
    real, workload = rows_of(path), open_traffic(WorkloadOptions(trace=path)).at()
    ours = simulate(workload, Scenario(load_profile(name), 1, "round_robin", events=False))
    assert sum(r.cached_tokens for r in ours) == pytest.approx(
        sum(r["cached_tokens"] for r in real), rel=0.03
    )
    ttft = np.percentile([r.first_token - r.scheduled for r in ours], 90)
    assert ttft == pytest.approx(np.percentile([r["ttft_s"] for r in real], 90), rel=0.15)
    whole = np.median([r.ended - r.scheduled for r in ours])
    assert whole == pytest.approx(np.median([r["e2e_s"] for r in real]), rel=0.15)


@pytest.mark.parametrize(
    ("name", "capture", "blocks", "misses"),
    [("dense-8b", "events", None, 0), ("hybrid-27b", "events", None, 0), ("hybrid-27b", "churn", 159, 1)],
)
def test_the_h100_captures_hit_alike(shared_data, name, capture, blocks, misses):
    real = [row for row in rows_of(shared_data / "h100" / f"{name}-{capture}.jsonl.xz") if "prompt" in row]
    arrivals = [
        Arrival(100 * n, r["prompt"], r["max_tokens"], r.get("cache_salt")) for n, r in enumerate(real)
    ]
    ours = play(Engine(load_profile(name).but(blocks=blocks)), arrivals)
    assert sum(s.cached_tokens != row["cached_tokens"] for s, row in zip(ours, real, strict=True)) <= misses


def on_vllm(arrivals, blocks, states):
    """Each request's hit and the step at which it ended, and the number of preemptions."""
    from tests.support.scheduler_oracle import SchedulerOracle

    oracle = SchedulerOracle(blocks + 1, 16, ("mamba",) * states + ("full",), budget=64)
    step, added, ends = 0, 0, {}
    while added < len(arrivals) or oracle.busy:
        step = step if oracle.busy else max(step, arrivals[added].time)
        while added < len(arrivals) and arrivals[added].time <= step:
            oracle.add(str(added), arrivals[added].tokens, arrivals[added].outputs)
            added += 1
        step += 1
        ends |= {
            name: step for name in oracle.step().num_scheduled_tokens if oracle.requests[name].is_finished()
        }
    outcomes = [(oracle.cached_tokens[name], ends[name]) for name in oracle.requests]
    return outcomes, sum(request.num_preemptions for request in oracle.requests.values())


@pytest.mark.vllm
@pytest.mark.parametrize(("states", "gap"), [(0, 200), (0, 12), (0, 4), (1, 200), (1, 4), (3, 200), (3, 12)])
def test_hits_and_steps_are_those_of_vllms_scheduler(states, gap):
    arrivals = branching_traffic(0, 150, gap)
    ours = play(Engine(toy_profile(blocks=80, state_blocks=states)), arrivals)
    assert [(s.cached_tokens, s.handle) for s in ours] == on_vllm(arrivals, 80, states)[0]


@pytest.mark.vllm
@pytest.mark.parametrize(("states", "alike"), [(0, 135), (3, 120)])
def test_an_overloaded_engine_stays_near_vllms_scheduler(states, alike):
    arrivals, engine = (
        branching_traffic(0, 150, 4, longest_reply=120),
        Engine(toy_profile(blocks=80, state_blocks=states)),
    )
    ours, (theirs, preemptions) = play(engine, arrivals), on_vllm(arrivals, 80, states)
    assert sum(s.cached_tokens == hit for s, (hit, _) in zip(ours, theirs, strict=True)) >= alike
    assert ours[-1].handle == pytest.approx(theirs[-1][1], rel=0.05)
    assert engine.preemptions == pytest.approx(preemptions, rel=0.3)
