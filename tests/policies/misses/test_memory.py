from array import array
from random import Random

import pytest

from policies.keys import TokenPrompt
from policies.misses import memory as limits
from policies.misses.memory import Memory
from policies.misses.overlap import common, compare
from tests.support.traffic import shared_length

random = Random(3)


def fresh(count):
    return array("I", random.choices(range(30_000), k=count)).tobytes()


def meet(memory, *parts, now=0.0, tenant=""):
    tokens = b"".join(parts)
    return memory.meet(TokenPrompt(tokens, 1, len(tokens) // 4), 16, tenant, b"body", now)


def test_common_agrees_with_a_plain_comparison_in_both_directions():
    for _ in range(200):
        one = random.randbytes(random.choice((0, 5, 256, 257, 9000)))
        cut = random.randint(0, len(one))
        other = one[:cut] + random.randbytes(random.randint(0, 2)) + one[cut:]
        assert common(one, other) == shared_length(one, [other])
        back = common(one, other, len(one), len(other), back=len(one))
        assert back == shared_length(one[::-1], [other[::-1]])


def test_every_edit_and_move_is_seen_through():
    parts = [fresh(300) for _ in range(8)]
    edited = b"".join(fresh(random.randint(1, 40)) + part for part in parts)
    for ours in (edited, b"".join(reversed(parts))):
        overlap = compare(ours, b"".join(parts))
        assert overlap.nearly_same
        assert overlap.beyond(0) // 4 == pytest.approx(2400, abs=8)


def test_a_comparison_that_runs_out_of_work_estimates_the_rest():
    parts = [fresh(200) for _ in range(100)]
    overlap = compare(b"".join(fresh(20) + part for part in parts), b"".join(parts), work=300_000)
    assert len(overlap.runs) < 50
    assert overlap.beyond(0) // 4 == pytest.approx(20_000, rel=0.05)


def test_a_change_is_found_among_many_other_prompts():
    memory, stamp = Memory(1 << 26), fresh(5)
    documents = [fresh(size) for size in (200, 2000, 60_000)]
    for document in (*documents, *(fresh(500) for _ in range(100))):
        assert meet(memory, stamp, document).changed == 0
    for document in documents:
        assert meet(memory, fresh(7), document, fresh(30)).changed == pytest.approx(len(document) // 4, abs=2)


def test_a_change_is_found_in_text_that_repeats_itself():
    memory, filler = Memory(1 << 20), fresh(3) * 300
    meet(memory, fresh(4), filler, fresh(10))
    assert meet(memory, fresh(4), filler, fresh(10)).changed == pytest.approx(900, abs=20)


def test_new_questions_turns_and_a_passage_in_common_are_not_changes():
    memory, system, closing, passage = Memory(1 << 26), fresh(2001), fresh(80), fresh(200)
    meet(memory, system, fresh(20), closing)
    likeness = meet(memory, system, fresh(20), closing)
    assert (likeness.blocks, likeness.exactly, likeness.changed) == (2000, 2001, 0)
    history = system
    for _ in range(4):
        history += fresh(300) + passage
        assert meet(memory, history).changed == 0
    assert meet(memory, system, fresh(900), passage, fresh(900)).changed == 0


def test_a_conversation_is_kept_once_and_all_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "MOST_RUNS", 20)
    memory, history = Memory(40_000), b""
    for _ in range(10):
        meet(memory, history := history + fresh(100))
    assert memory.size == len(history) + len(b"body")
    for _ in range(200):
        meet(memory, fresh(100))
        assert memory.size <= 40_000
    assert meet(memory, history).blocks == 0
    memory.expire(limits.KEEP_SECS)
    assert memory.size == 0
