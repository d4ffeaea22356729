import random

import pytest

from policies.index.matching import Matcher, match_all
from policies.target import Target
from tests.support.index import Index, prompt, removed, serve, stored, stub

OPENINGS = [list(range(start, start + 24)) for start in (100, 200)]


def ask(draw):
    tokens = draw.choice(OPENINGS)[: draw.choice([24, 24, 24, 10])]
    for _ in range(draw.randrange(4)):
        tokens += [draw.randrange(3)] * 4
    tokens += [9] * draw.randrange(3)
    return prompt(tokens, exact=draw.choice([None] * 6 + [len(tokens) // 2]))


def announce(index, request, size, **fields):
    if hashes := list(request.keys(size)):
        tokens = memoryview(request.tokens).cast("I")[: size * len(hashes)]
        index.tell(stored(hashes, tokens, block_size=size, **fields))


@pytest.mark.parametrize("seed", range(6))
def test_all_at_once_is_as_one_by_one_whatever_the_targets_are_like(seed, monkeypatch):
    draw, indexes, flying = random.Random(seed), [Index(complete=number != 1) for number in range(10)], []
    views = [index.view for index in indexes]
    for index in indexes:
        index.view.configure(8 if index is indexes[2] else 4, 400)
        for opening in OPENINGS:
            announce(index, prompt(opening), index.view.block_size)
    last = prompt(OPENINGS[0]).keys(4)[-1]
    indexes[3].tell(stored([last], OPENINGS[0], None, 4, group_idx=1, kv_cache_spec_kind="mamba"))
    views[4].lose_events()
    views[5].configure(4, 400, match_unit=2)
    worked_out = []
    whole_way = Matcher._match
    monkeypatch.setattr(Matcher, "_match", lambda *given: worked_out.append(1) or whole_way(*given))

    spared = 0
    for now in range(300):
        request, index, action = ask(draw), draw.choice(indexes), draw.random()
        keys = request.keys(index.view.block_size)
        if action < 0.3:
            flying.append((index.view, index.view.place(request, now)))
        elif action < 0.6 and flying:
            view, placement = flying.pop(draw.randrange(len(flying)))
            view.release(placement, now, computed=draw.random() < 0.7)
        elif action < 0.8:
            announce(index, request, index.view.block_size)
        elif action < 0.82:
            index.view.configure(index.view.block_size, 400, match_unit=draw.choice([0, 2]))
        elif action < 0.83:
            index.view.forget()
        elif action < 0.98:
            index.tell(removed(draw.choice(keys)))
        else:
            index.tell(stub(keys), removed(keys[-1]))
        for request in (ask(draw), ask(draw)):
            draw.shuffle(views)
            worked_out.clear()
            together = match_all([Target("", cache=view) for view in views], request)
            spared += len(views) - len(worked_out)
            assert together == [view.match(request) for view in views]
    assert spared > 20


LONGER = [*OPENINGS[0], 7, 7, 7, 7, 7]


def offload(index):
    last = prompt(LONGER).keys(4)[-1]
    announce(index, prompt(LONGER), 4)
    index.tell(stub([last]), removed(last))


CHANGES = {
    "placed": lambda index: serve(index.view, prompt(LONGER)),
    "stored": lambda index: announce(index, prompt(LONGER), 4),
    "offloaded": offload,
    "evicted": lambda index: index.tell(removed(prompt(LONGER).keys(4)[2])),
    "flushed": lambda index: index.view.forget(),
    "hybrid": lambda index: index.tell(
        stored([1], [1] * 4, None, 4, group_idx=1, kv_cache_spec_kind="mamba")
    ),
}


def three_alike():
    indexes = [Index() for _ in range(3)]
    for index in indexes:
        announce(index, prompt(OPENINGS[0]), 4)
        index.match(LONGER)
    return indexes[2], [Target("", cache=index.view) for index in indexes]


@pytest.mark.parametrize("change", CHANGES)
def test_a_target_stops_holding_the_same_as_the_others(change):
    index, targets = three_alike()
    assert [match.gpu for match in match_all(targets, prompt(LONGER))] == [24] * 3
    CHANGES[change](index)
    first, _, changed = match_all(targets, prompt(LONGER))
    assert changed == index.match(LONGER) != first


def test_placements_that_are_joined_as_they_end_are_still_found():
    index, targets = three_alike()
    placements = [index.view.place(prompt(tokens), 0.0) for tokens in (OPENINGS[0], LONGER)]
    assert [match.gpu for match in match_all(targets, prompt([*OPENINGS[0], 8, 8, 8, 8, 8]))] == [24] * 3
    for placement in placements:
        index.view.release(placement, 0.0, computed=True)
    assert [match.gpu for match in match_all(targets, prompt(LONGER))] == [24, 24, 28]
