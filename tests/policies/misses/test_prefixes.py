from random import Random

from policies.keys import TokenPrompt
from policies.misses.memory import Memory
from policies.misses.prefixes import HEAT_SECS, MOST_PREFIXES, Prefixes

random = Random(5)


def counted(starts):
    memory, prefixes = Memory(1 << 20), Prefixes()
    for start in starts:
        prompt = TokenPrompt(start + random.randbytes(80), 0, 0)
        prefixes.count(prompt, 16, memory.meet(prompt, 16, "", b"", 0).blocks, "", 1)
    return prefixes


def shape(nodes):
    return [(node["tokens"], node["requests"], shape(node["children"])) for node in nodes]


def test_two_families_hang_from_the_start_that_they_share():
    system = random.randbytes(640)
    prefixes = counted([system + random.randbytes(320)] * 6 + [system + random.randbytes(640)] * 4)
    assert shape(prefixes.tree("m", [], 0)) == [(160, 10, [(240, 6, []), (320, 4, [])])]


def test_the_table_is_bounded_keeps_the_hottest_and_fades():
    starts = [random.randbytes(128)] * 20 + [random.randbytes(64) for _ in range(100)] * 3
    prefixes = counted(starts)
    tree = shape(prefixes.tree("m", [], 0))
    assert (len(tree), tree[0]) == (MOST_PREFIXES, (32, 20, []))
    prefixes.fade(4 * HEAT_SECS)
    assert prefixes.tree("m", [], 0) == []
