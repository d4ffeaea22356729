"""An index that is wrong for long says why, routes by placements meanwhile, and recovers."""

import pytest

from policies.index.trust import Cause
from tests.support.index import Index, batch, prompt, removed, stored


class Replica:
    """An unbounded engine behind an index, with switches for what can go wrong."""

    def __init__(self, usage=True):
        self.index = Index()
        self.view, self.trust = self.index.view, self.index.view.trust
        self.usage = usage
        self.held = set()
        self.token_shift = self.hit_counter = self.now = 0
        self.events_reach = "view"

    def ask(self, chat, turn):
        """(expected, real) hit of a chat's turn; all chats share two blocks."""
        self.now += 1
        tokens = [1] * 32 + [chat] * (48 * turn) + [2]
        request = prompt(token + self.token_shift for token in tokens)
        expected = self.view.match(request)
        placement = self.view.place(request, self.now)
        tokens = tokens[:-1]
        hashes = [hash(tuple(tokens[:end])) for end in range(16, len(tokens) + 1, 16)]
        hit = next((at for at, one in enumerate(hashes) if one not in self.held), len(hashes))
        self.held.update(hashes)
        self.hit_counter += 16 * hit
        if hit < len(hashes) and self.events_reach:
            event = stored(hashes[hit:], tokens[16 * hit :], hashes[hit - 1] if hit else None)
            update = self.index.ledger.apply(batch(event))
            if self.events_reach == "view":
                self.view.apply(update)
        if self.usage:
            self.view.check(expected, request, 16 * hit, self.now)
        self.view.release(placement, self.now, computed=True)
        self.view.check_counters(self.hit_counter, self.now)
        return expected.cached, 16 * hit

    def round(self, turn, chats=30):
        return [self.ask(chat, turn) for chat in range(10, 10 + chats)]


def all_right(pairs):
    return all(expected == real for expected, real in pairs)


@pytest.mark.parametrize("usage", [True, False])
def test_a_sound_index_keeps_full_trust(usage):
    replica = Replica(usage)
    assert all_right(replica.round(1) + replica.round(2))
    assert (replica.trust.score, replica.trust.cause, replica.trust.take_resync()) == (1, None, False)
    assert replica.trust.agreed >= 60


def test_wrong_tokens_are_named_and_affinity_goes_on():
    replica = Replica(usage=False)
    replica.token_shift = 1000
    replica.round(1)
    assert replica.trust.cause is Cause.WRONG_TOKENS
    assert all_right(replica.round(2))
    assert not replica.trust.take_resync()
    replica.token_shift = 0
    replica.round(3)
    assert replica.trust.cause is None
    assert sum(replica.trust.alarms.values()) == 1


def test_lost_stores_ask_for_one_resync_which_mends_them():
    replica = Replica()
    replica.round(1)
    replica.events_reach = "ledger"
    replica.round(2)
    assert replica.trust.cause is Cause.LOST_EVENTS
    assert [replica.trust.take_resync(), replica.trust.take_resync()] == [True, False]
    replica.events_reach = "view"
    for update in replica.index.ledger.snapshot():
        replica.view.apply(update)
    assert all_right(replica.round(3))
    assert (replica.trust.cause, replica.view.complete) == (None, True)


def test_one_reported_miss_lowers_trust_and_no_more():
    replica = Replica()
    replica.round(1)
    replica.held.clear()
    replica.ask(10, 2)
    assert replica.trust.score < 1
    assert (replica.trust.cause, replica.view.complete) == (None, True)


@pytest.mark.parametrize("usage", [True, False])
def test_a_silent_reset_drops_the_stale_blocks(usage):
    replica = Replica(usage)
    replica.round(4, chats=40)
    replica.held.clear()
    pairs = replica.round(5, chats=40)
    assert replica.trust.alarms == {Cause.SILENT_RESET: 1, Cause.LOST_EVENTS: 0, Cause.WRONG_TOKENS: 0}
    assert all_right(pairs[-10:])
    assert all_right(replica.round(6, chats=40)[10:])  # the first few were forgotten with the stale ones
    assert replica.trust.cause is None


def test_lost_removals_are_told_from_a_reset():
    replica = Replica()
    replica.round(1)
    kept = set(replica.held)
    replica.round(2)
    replica.held = kept
    replica.round(3, chats=4)
    assert replica.trust.cause is Cause.LOST_EVENTS
    assert replica.trust.take_resync()


def test_a_hit_evicted_while_its_request_queued_is_no_evidence():
    index = Index()
    for number in range(20):
        tokens, hashes = [number] * 64, range(4 * number + 1, 4 * number + 5)
        index.tell(stored(hashes, tokens))
        request = prompt([*tokens, 1])
        expected = index.view.match(request)
        index.tell(removed(*hashes))
        index.tell(stored(hashes, tokens))
        index.view.check(expected, request, 0, number)
    assert index.view.trust.score == 1


def test_a_prefill_assumed_too_early_is_no_evidence():
    index = Index()
    placements = [index.view.place(prompt([number] * 65), 0) for number in range(20)]
    for placement in placements:
        index.view.prefilled(placement, 1)
    index.view.tick(30)
    for number, placement in enumerate(placements):
        index.tell(stored(range(4 * number + 1, 4 * number + 5), [number] * 64))
        index.view.release(placement, 31, computed=True)
    assert index.view.trust.score == 1
