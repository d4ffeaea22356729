from random import Random

import pytest

from policies.learning.replies import BUCKET_BITS, Replies
from policies.learning.residents import STAY_SECS, Residents
from policies.learning.reuse import Reuse
from tests.support.pools import job, make_pool, prompt, serve


def test_reply_lengths_follow_the_traffic():
    replies = Replies()
    for n in range(1000):
        replies.add(100 if n % 4 else 900)
    assert replies.mean == pytest.approx(300, rel=0.05)
    assert replies.longer[500 >> BUCKET_BITS] == pytest.approx(0.25, abs=0.02)
    replies.add(10**7)
    assert min(replies.longer) > 0


@pytest.mark.parametrize(
    ("pieces", "conversational"),
    [
        (lambda n: [("system", 500), (n % 5, 200 * (1 + n // 5))], True),
        (lambda n: [("system", 2000), (n, 16 + n % 40)], False),
        (lambda n: [(f"tenant {n % 5}", 2000), (n, 600)], False),
    ],
)
def test_conversations_are_told_from_shared_prefixes(pieces, conversational):
    pool = make_pool()
    for n in range(120):
        serve(pool, job(*pieces(n), now=2.0 * n))
    share = pool.status(240.0)["conversational"]
    assert share > 0.8 if conversational else share < 0.1


@pytest.mark.parametrize("block_size", [1, 16, 784])
def test_a_turn_is_known_by_its_next_however_much_that_adds(block_size):
    random, reuse = Random(block_size), Reuse()
    for chat in range(40):
        length, tail = 0, None
        for _ in range(4):
            shared = length
            length += random.choice((120, 900, 2048, 9000)) + block_size
            keys = prompt((chat, length)).keys(block_size)
            earlier, next_tail = reuse.identify(keys, length, random.choice((0, shared)), block_size)
            assert earlier == tail
            reuse.arrived(earlier, length, 0.0)
            reuse.ended(tail := next_tail, keys, 0.0)


def test_a_reply_that_has_outlasted_the_short_ones_is_expected_to_go_on():
    replies = Replies()
    for n in range(1000):
        replies.add(100 if n % 10 else 3000)
    assert replies.left(0) == pytest.approx(replies.mean, rel=0.01)
    assert replies.left(200) == pytest.approx(2800, rel=0.05)
    assert replies.left(10**6) >= replies.left(200)


def test_a_conversation_resides_once_where_its_latest_turn_went_until_it_is_stale():
    residents, (here, there) = Residents(), make_pool(targets=2).targets
    residents.settle(None, 1, here, 1000, 0.0)
    residents.settle(None, 7, here, 500, 0.0)
    residents.settle(1, 2, here, 1200, 10.0)
    assert residents.others(None, 10.0) == {here: 1700}
    assert residents.others(2, 10.0) == {here: 500}
    residents.settle(2, 3, there, 1400, 100.0)
    assert residents.others(None, 100.0) == {here: 500, there: 1400}
    assert residents.others(None, STAY_SECS + 1) == {there: 1400}
    assert residents.others(None, STAY_SECS + 101) == {}
