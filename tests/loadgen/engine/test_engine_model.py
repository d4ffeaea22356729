from collections import Counter
from math import inf
from random import Random

import pytest

from loadgen.engine.engine import Engine
from loadgen.engine.profile import Timing, load_profile
from policies.index.updates import Tier
from tests.support.modelled import Arrival, branching_traffic, play, sequence_for, toy_profile

A, B = list(range(100, 200)), list(range(200, 300))
TIMING = Timing(
    step=1, token=0.01, pair=1e-5, sequence=0.1, context=1e-3, floor=1.5, intake=0.3, host_token=0.01
)
SHAPES = [
    {},
    {"host_cache": 2, "disk_cache": 4},
    {"state_blocks": 3},
    {"state_blocks": 2, "states": "chunk_ends", "host_cache": 2},
    {"state_blocks": 1, "token_budget": 8, "max_sequences": 7},
]


def hits(profile, *prompts):
    arrivals = [Arrival(1000 * n, prompt) for n, prompt in enumerate(prompts)]
    return [sequence.cached_tokens for sequence in play(Engine(profile), arrivals)]


def test_the_last_token_is_never_a_hit():
    assert hits(toy_profile(), A[:64], A[:64], A[:65]) == [0, 48, 64]


def test_the_oldest_prompt_loses_its_last_blocks_first():
    assert hits(toy_profile(blocks=10), A, B, A) == [0, 0, 48]


def test_a_shared_prefix_first_hits_on_its_third_request_on_a_hybrid_model():
    prompts = [A[:48] + [n] * 40 for n in range(4)]
    assert hits(toy_profile(state_blocks=3), *prompts) == [0, 0, 48, 48]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_lower_tier_returns_an_evicted_prompt_at_its_fetch_time(tier):
    timing = Timing(step=1, token=0, **{f"{tier}_token": 0.5})
    profile = toy_profile(blocks=10, timing=timing, **{f"{tier}_cache": 4})
    *_, again = play(Engine(profile), [Arrival(0, A), Arrival(100, B), Arrival(200, A)])
    assert (again.cached_tokens, again.fetched_tokens, again.first_token) == (96, 48, 200 + 24 + 1)


def test_a_prompt_that_does_not_fit_blocks_the_queue():
    arrivals = [Arrival(0, A, 10), Arrival(0, B), Arrival(0, [1])]
    first, second, tiny = play(Engine(toy_profile(blocks=10)), arrivals)
    assert first.handle == second.admitted < tiny.admitted


def test_the_newest_request_is_preempted_and_keeps_its_first_token():
    engine = Engine(toy_profile(blocks=8))
    old, new = play(engine, [Arrival(0, A[:30], 60), Arrival(0, B[:30], 60)])
    assert (engine.preemptions, old.handle, new.first_token, new.cached_tokens) == (1, 60, 1, 0)
    assert new.handle > 60


@pytest.mark.parametrize(("asynchronous", "first_token"), [(False, 12), (True, 13)])
def test_asynchronous_scheduling_sees_an_arrival_a_step_later(asynchronous, first_token):
    engine = Engine(toy_profile(async_scheduling=asynchronous))
    _, late = play(engine, [Arrival(0, A[:10], 50), Arrival(10.5, B[:10])])
    assert late.first_token == first_token


def test_step_times_follow_the_formula():
    profile = load_profile("dense-8b").but(speed=2)
    t = profile.timing
    (only,) = play(Engine(profile), [Arrival(0, list(range(1000)), 101)])
    prefill = t.step + 1000 * (t.token + t.pair * 500)
    assert only.first_token == pytest.approx(t.intake + 1000 * t.intake_token + prefill / 2)
    decode = sum(t.step + t.sequence + t.context * length for length in range(1001, 1101))
    assert only.handle - only.first_token == pytest.approx(decode / 2)


class StepByStep(Engine):
    def _steps_without_change(self):
        return 1


@pytest.mark.parametrize("shape", SHAPES)
def test_runs_of_steps_in_closed_form_equal_single_steps(shape):
    profile = toy_profile(timing=TIMING, async_scheduling=True, blocks=60, **shape)
    arrivals = branching_traffic(1, 60, gap=40, longest_reply=150)
    quick, slow = Engine(profile), StepByStep(profile)
    for ours, theirs in zip(play(quick, arrivals), play(slow, arrivals), strict=True):
        assert ours.cached_tokens == theirs.cached_tokens
        assert (ours.first_token, ours.handle) == pytest.approx((theirs.first_token, theirs.handle))
    assert quick.preemptions == slow.preemptions > 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_events_account_for_every_block_under_pressure_and_aborts(shape, seed):
    profile = toy_profile(timing=TIMING, async_scheduling=True, blocks=50, **shape)
    engine, random, copies = Engine(profile), Random(seed), Counter()

    def each(now, progress):
        for event in progress.events:
            before = {key: copies[event.tier, event.state, key] for key in event.keys}
            for key in event.keys:
                copies[event.tier, event.state, key] += 1 if event.stored else -1
            assert list(event.changed) == [key for key in event.keys if before[key] == (not event.stored)]
        assert 0 <= engine.cache.gpu.empty <= engine.cache.gpu.available <= profile.blocks
        if engine.running and random.random() < 0.02:
            engine.abort(random.choice(list(engine.running)), now)

    # The last one is never aborted, and its step publishes what the others left.
    sequences = play(engine, [*branching_traffic(seed, 80, 20, 100), Arrival(1e6, [1])], each)
    assert 30 < sum(sequence.handle is not None for sequence in sequences) < len(sequences)
    assert engine.gauges() == (0, 0, 0)
    for pool in (engine.cache.gpu, *(pool for pool, _ in engine.cache.lower)):
        held = [(state, n) for (tier, state, _), n in copies.items() if tier is pool.tier]
        assert (
            sum(n * (profile.state_blocks if state else 1) for state, n in held) == pool.capacity - pool.empty
        )
    assert all(
        (key in engine.cache.gpu) == (n > 0)
        for (t, state, key), n in copies.items()
        if t is Tier.GPU and not state
    )


@pytest.mark.parametrize("after", [0.1, 1, 20])
def test_an_abort_before_or_during_a_fetch_leaves_nothing(after):
    engine = Engine(
        toy_profile(blocks=10, host_cache=4, timing=Timing(step=1, token=0, intake=0.5, host_token=1))
    )
    play(engine, [Arrival(0, A), Arrival(100, B)])
    sequence = sequence_for(Arrival(200, A), 16)
    engine.submit(sequence, 200)
    while engine.next_at < 200 + after:
        engine.advance()
    engine.abort(sequence, 200 + after)
    assert engine.advance().started == []
    assert (engine.next_at, engine.gauges()) == (inf, (0, 0, 0))
