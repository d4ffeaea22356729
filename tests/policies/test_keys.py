import random

import pytest

from policies.keys import LONG_SPAN_BLOCKS, SPAN_BLOCKS, TokenPrompt, chain, next_key, root_key
from tests.support.index import prompt


def test_keys_do_not_change_within_a_version():
    assert list(prompt(range(8)).keys(4)) == [1955007909461803816, 15942361932354135870]


def test_roots_keep_adapters_salts_and_text_apart():
    roots = [root_key(), root_key("a"), root_key(None, "a"), root_key("a", "a"), root_key(text=True)]
    assert len(set(roots)) == len(roots)


def test_a_key_stands_for_its_whole_prefix():
    first, second = prompt([1, 2, 3, 4, 5, 6, 7]).keys(2), prompt([1, 2, 9, 4, 5, 6]).keys(2)
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]


def test_lookahead_keys_wait_for_and_cover_the_next_tokens():
    assert len(prompt([1, 2, 3, 4]).keys(2, 1)) == 1
    assert prompt([1, 2, 3]).keys(2, 1) != prompt([1, 2, 4]).keys(2, 1)


@pytest.mark.parametrize("lookahead", [0, 1, 3])
@pytest.mark.parametrize("length", [0, 1, 2, 5, 1024, 1025, 1027, 2100])
def test_each_key_follows_from_the_one_before(length, lookahead):
    tokens, keys = random.Random(length).randbytes(4 * length), [7]
    for at in range(0, length - 1 - lookahead, 2):
        keys.append(next_key(tokens[4 * at : 4 * (at + 2 + lookahead)], keys[-1]))
    assert list(chain(7, tokens, 2, lookahead)) == keys[1:]


@pytest.mark.parametrize("blocks", [SPAN_BLOCKS, LONG_SPAN_BLOCKS])
@pytest.mark.parametrize(("block_size", "lookahead"), [(1, 0), (4, 0), (4, 1), (5, 3)])
def test_remembered_spans_give_the_same_keys(block_size, lookahead, blocks):
    draw, span = random.Random(1), blocks * block_size
    tokens = [7] * (4 * span)  # equal spans, so only the parent tells them apart
    for length in (span - 1, span, span + 1, span + lookahead, 2 * span, 3 * span + 2, 4 * span, 4 * span):
        for salt in (None, "a"):
            one = prompt(tokens[:length], salt=salt)
            assert one.keys(block_size, lookahead) == chain(one.root, one.tokens, block_size, lookahead)
        tokens[draw.choice([span, draw.randrange(length)])] += 1


@pytest.mark.parametrize("length", [0, 5, 65_536, 150_001])
def test_keys_made_in_steps_are_the_same(length):
    tokens = random.Random(length).randbytes(4 * length)
    stepped = TokenPrompt(tokens, root_key(), length)
    assert len(list(stepped.prepare(16))) == -(-length // 65_536)
    assert stepped.keys(16) == chain(root_key(), tokens, 16)
