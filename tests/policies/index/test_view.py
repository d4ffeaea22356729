import random
from collections import OrderedDict

import pytest

from policies.index.updates import Tier
from policies.index.view import GRACE_SECS, UNKNOWN_CAPACITY, CacheView, Match
from tests.support.index import Index, prompt, removed, serve, stored, stub

TOKENS = list(range(64))
LONGER = [*TOKENS, 1]
FOUR = stored([1, 2, 3, 4], TOKENS)


def fresh(number, length=65):
    return prompt(range(1000 * number, 1000 * number + length))


def test_the_last_token_is_always_computed():
    index = Index()
    index.tell(FOUR)
    assert [index.cached(range(length)) for length in (0, 1, 16, 17, 64, 65, 99)] == [0, 0, 0, 16, 48, 64, 64]


def test_a_hole_ends_the_match():
    index = Index()
    index.tell(FOUR)
    index.tell(removed(2))
    assert index.cached(LONGER) == 16


def test_each_tier_continues_the_one_above():
    index = Index()
    index.tell(FOUR, stub([1, 2, 4]), stub([3], medium="STORAGE"), removed(2, 3, 4))
    assert index.match(LONGER) == Match(gpu=16, host=16, disk=32, shared=64)
    assert index.view.blocks() == {Tier.GPU: 1, Tier.HOST: 3, Tier.DISK: 1}


def test_a_prompt_in_flight_is_pending_and_then_cached():
    view = CacheView()
    placement = view.place(prompt(TOKENS), 1.0)
    assert view.match(prompt(LONGER)) == Match(pending=64, shared=64)
    view.prefilled(placement, 2.0)
    assert view.match(prompt(LONGER)).gpu == 64
    view.release(placement, 3.0, computed=False)  # its client left, but the prompt had been computed
    assert view.match(prompt(LONGER)) == Match(gpu=64, shared=64)


def test_a_refused_prompt_leaves_only_what_was_there():
    view = CacheView()
    serve(view, prompt(TOKENS[:32]))
    view.release(view.place(prompt(TOKENS), 1.0), 1.0, computed=False)
    assert view.match(prompt(LONGER)).cached == 32


def test_pinned_counts_a_shared_prefix_once():
    view = CacheView()
    first, second = view.place(prompt(TOKENS), 0), view.place(prompt(TOKENS[:32] + [9] * 48), 0)
    assert view.pinned == 64 + 48
    for _ in range(2):
        view.release(first, 0, computed=True)
    assert view.pinned == 80
    view.release(second, 0, computed=True)
    assert view.pinned == 0


@pytest.mark.parametrize(
    ("events_come", "complete"),
    [
        ("first", True),
        ("first", False),
        ("after the reply", True),
        ("after the reply", False),
        ("long after", True),
    ],
)
def test_placements_do_not_override_an_eviction(complete, events_come):
    index = Index(complete)
    placement = index.view.place(prompt(LONGER), 0)
    if events_come == "first":
        index.tell(FOUR)
    index.view.release(placement, 0, computed=True)
    assert index.match(LONGER).gpu == 64
    if events_come == "long after":
        index.view.tick(GRACE_SECS)
    if events_come != "first":
        index.tell(FOUR)
    index.tell(removed(4, 3))
    assert index.cached(LONGER) == 32
    index.view.place(prompt(LONGER), 9)
    assert index.match(LONGER)[:4] == (32, 0, 0, 32)


def test_a_prompt_stored_and_evicted_in_one_batch_is_gone():
    index = Index()
    serve(index.view, prompt(LONGER))
    index.tell(FOUR, removed(4, 3, 2, 1))
    assert index.cached(LONGER) == 0


def test_after_a_late_attach_placements_answer_for_orphans():
    index = Index(complete=False)
    index.tell(stored([3, 4], TOKENS[32:], parent=2))
    assert (index.cached(LONGER), index.ledger.counters.orphans) == (0, 2)
    serve(index.view, prompt(LONGER))
    index.view.tick(100)
    assert index.cached(LONGER) == 64


@pytest.mark.parametrize("exact", [40, 65], ids=["known to be inexact", "found to be"])
def test_placements_answer_past_what_events_name_while_the_start_is_held(exact):
    index = Index()
    index.tell(stored([1, 2], TOKENS[:32]))
    serve(index.view, prompt(LONGER, exact=exact))
    index.view.tick(100)
    assert index.cached(LONGER, exact=exact) == 64
    index.tell(removed(2))
    assert index.cached(LONGER, exact=exact) == 16


def test_text_matches_by_placement_until_the_cache_is_cleared():
    index = Index()
    index.tell(FOUR)
    assert index.cached(LONGER, exact=0) == 0
    serve(index.view, prompt(LONGER, exact=0))
    for update in index.ledger.snapshot():
        index.view.apply(update)
    assert index.cached(LONGER, exact=0) == 64
    index.tell({"type": "AllBlocksCleared"}, FOUR)
    assert index.cached(LONGER, exact=0) == 0


def test_when_the_feed_stops_placements_answer_until_a_reset():
    index = Index()
    index.tell(FOUR)
    serve(index.view, prompt(TOKENS[:32]))
    index.view.lose_events()
    index.tell(stored([5], [1] * 16, parent=4))
    assert (index.view.exact, index.cached(LONGER)) == (False, 32)
    for update in index.ledger.snapshot():
        index.view.apply(update)
    assert (index.view.exact, index.view.complete, index.cached(LONGER)) == (True, True, 64)


def test_forget_empties_both_layers():
    index = Index()
    index.tell(FOUR)
    serve(index.view, prompt(LONGER, exact=0))
    placement = index.view.place(fresh(1), 0)
    index.view.forget()
    index.view.release(placement, 0, computed=False)
    assert index.cached(LONGER) == index.cached(LONGER, exact=0) == index.view.match(fresh(1)).cached == 0


def test_events_outrank_the_reported_block_size():
    index = Index()
    placement = index.view.place(fresh(1), 0)
    index.tell(stored([1, 2], TOKENS, block_size=32))
    index.view.configure(16, 1000, hybrid=True)
    index.view.release(placement, 0, computed=True)
    assert (index.view.block_size, index.view.hybrid, index.view.pinned) == (32, False, 0)
    assert index.cached(LONGER) == 64


def test_on_a_hybrid_model_a_shared_prefix_first_hits_on_its_third_prompt():
    view = CacheView()
    view.configure(16, 10_000, hybrid=True)
    seen = []
    for number in range(1, 5):
        question = prompt(TOKENS + [number] * 40)
        seen.append(view.match(question))
        view.place(question, 0)
    assert [(match.cached, match.shared) for match in seen] == [(0, 0), (0, 64), (64, 64), (64, 64)]


def test_next_evicted_is_oldest_first_after_free_space_and_skips_prompts_in_use():
    view = CacheView()
    view.configure(16, 14 * 16)
    for number in (1, 2, 3):
        serve(view, fresh(number), now=number)
    assert list(view.next_evicted(32)) == []
    assert list(view.next_evicted(32 + 80)) == [(64, 1), (16, 2)]
    view.place(fresh(1), 4)
    assert list(view.next_evicted(10_000)) == [(64, 2), (64, 3)]


def test_next_evicted_leaves_out_what_events_already_evicted():
    index = Index()
    index.view.configure(16, 8 * 16)
    index.tell(FOUR, stored([5, 6, 7, 8], range(1000, 1064)))
    serve(index.view, prompt(LONGER), now=1)
    serve(index.view, fresh(1), now=2)
    index.tell(removed(4, 3, 2, 1), stored([9, 10, 11, 12], [5] * 64))
    assert list(index.view.next_evicted(16)) == [(16, 2)]


def test_memory_is_bounded_when_the_capacity_is_unknown():
    view = CacheView()
    view.configure(500, 0)
    for number in range(30):
        serve(view, prompt([number] * 50_000))
    assert view.blocks()[Tier.GPU] * 500 == UNKNOWN_CAPACITY


def grow(draw, known):
    start = draw.choice(known)
    tokens = start[: draw.choice([len(start), draw.randint(0, len(start))])][:150]
    tokens = tokens + [draw.randrange(1000) for _ in range(draw.randrange(50))]
    known[draw.randrange(len(known))] = tokens
    return prompt(tokens)


@pytest.mark.parametrize("seed", range(3))
def test_placements_age_as_a_block_by_block_lru_would(seed):
    draw, known, blocks = random.Random(seed), [[] for _ in range(12)], OrderedDict()
    view = CacheView()
    view.configure(4, 4 * 70)
    for now in range(500):
        request = grow(draw, known)
        keys = request.keys(4)
        usable = keys[: max(request.length - 1, 0) // 4]
        held = next((at for at, key in enumerate(usable) if key not in blocks), len(usable))
        match = view.match(request)
        assert match.cached == 4 * held
        ages = [used for tokens, used in view.next_evicted(10_000) for _ in range(tokens // 4)]
        assert ages == list(blocks.values())
        serve(view, request, now)
        for key in reversed(keys):
            blocks[key] = now
            blocks.move_to_end(key)
        while len(blocks) > 70:
            blocks.popitem(last=False)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_keeps_the_tables_sound(seed, hybrid):
    draw, known, flying = random.Random(seed), [[] for _ in range(6)], {}
    index = Index()
    view = index.view
    view.configure(8, 8 * 60, hybrid=hybrid, match_unit=2 * hybrid)
    for step in range(600):
        now, request, action = step / 10, grow(draw, known), draw.random()
        before = view.match(request)
        placement = draw.choice(list(flying)) if flying else None
        if action < 0.3 or placement is None:
            flying[view.place(request, now)] = request
        elif action < 0.45:
            view.prefilled(placement, now)
        elif action < 0.75:
            view.release(placement, now, computed=draw.random() < 0.7)
            del flying[placement]
        elif action < 0.85 and not hybrid and (hashes := list(flying[placement].keys(8))):
            tokens = memoryview(flying[placement].tokens).cast("I")[: 8 * len(hashes)]
            index.tell(stored(hashes, tokens, block_size=8))
        elif action < 0.93:
            index.tell(removed(*request.keys(8)[draw.randrange(5) :]))
        elif action < 0.97:
            view.check(before, request, 0, now)
        else:
            draw.choice([view.forget, view.lose_events, lambda v=view: v.apply(index.ledger.clear(True))])()
        view.check_integrity()
        after = view.match(request)
        assert min(after[:5]) >= 0
        assert after.cached <= after.shared <= max(request.length - 1, 0)
        assert view.pinned == 8 * len({key for one in flying.values() for key in one.keys(8)})
