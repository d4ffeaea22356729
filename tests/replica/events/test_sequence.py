import random
from collections import deque

import pytest

from replica.events.sequence import Counts, Sequence, Step


class Follower:
    """Drives a sequence as the subscriber does, against an engine's buffer held in memory."""

    def __init__(self, buffer=None, position=None):
        self.counts, self.buffer = Counts(), buffer
        self.sequence = Sequence(self.counts, position)
        self.applied, self.complete, self.answers = [], False, True

    def take(self, step, payload=None):
        if step in (Step.BEGIN, Step.JOIN, Step.REPLAY):
            self.applied, self.complete = [], step is Step.BEGIN
        if payload and step not in (Step.SKIP, Step.REPLAY):
            self.applied.append(payload)
        return step

    def replay(self):
        start = self.sequence.replay_from()
        if not self.answers:
            return False
        for number, payload in self.buffer:
            if number >= start and self.take(self.sequence.replayed(number, payload), payload) is Step.REPLAY:
                return self.replay()
        return self.take(self.sequence.replay_ended()) is not Step.REPLAY or self.replay()

    def live(self, number, payload):
        step = self.sequence.live(number, payload, can_replay=self.buffer is not None)
        if step is Step.REPLAY:
            step = self.sequence.live_again(number, payload, answered=self.replay())
        self.take(step, payload)


def boot(name, start, stop):
    return [(number, f"{name}{number}".encode()) for number in range(start, stop)]


def payloads(batches):
    return [payload for _, payload in batches]


def following(batches, buffer=None):
    follower = Follower(buffer)
    for batch in batches:
        follower.live(*batch)
    return follower


@pytest.mark.parametrize(("first", "complete"), [(0, True), (7, False)])
def test_only_a_stream_from_zero_is_complete(first, complete):
    follower = following(boot("a", first, 9))
    assert (follower.applied, follower.complete) == (payloads(boot("a", first, 9)), complete)
    assert follower.counts == Counts()


def test_an_empty_replay_buffer_is_complete():
    follower = Follower([])
    follower.replay()
    assert follower.complete


def test_a_batch_sent_twice_is_applied_once():
    follower = following(boot("a", 0, 3) + boot("a", 1, 4))
    assert (follower.applied, follower.counts) == (payloads(boot("a", 0, 4)), Counts())


def test_numbers_that_go_back_are_a_restart():
    follower = following(boot("a", 50, 51) + boot("b", 0, 1))
    assert (follower.applied, follower.complete, follower.counts) == ([b"b0"], True, Counts(restarts=1))


@pytest.mark.parametrize("reached", [0, 2, 5, 9])
def test_a_replay_finds_a_restart_however_far_it_has_got(reached):
    follower = following(boot("a", 0, 5), boot("b", 0, reached))
    follower.replay()
    assert (follower.applied, follower.complete) == (payloads(boot("b", 0, reached)), True)
    assert follower.counts == Counts(restarts=1)


def test_a_gap_is_filled_by_replay():
    batches = boot("a", 0, 5)
    follower = following(batches[:2] + batches[4:], batches)
    assert (follower.applied, follower.complete, follower.counts) == (payloads(batches), True, Counts(gaps=1))


@pytest.mark.parametrize("buffer", [None, boot("a", 4, 5)])
def test_a_gap_that_cannot_be_filled_forgets(buffer):
    follower = following(boot("a", 0, 2) + boot("a", 4, 5), buffer)
    assert (follower.applied, follower.complete, follower.counts) == ([b"a4"], False, Counts(gaps=1))


def test_live_batches_older_than_a_short_replay_are_no_restart():
    follower = Follower(boot("a", 8, 10))
    follower.replay()
    for batch in boot("a", 5, 11):
        follower.live(*batch)
    assert (follower.applied, follower.counts) == (payloads(boot("a", 8, 11)), Counts())


def test_what_was_forgotten_while_replay_was_silent_comes_back():
    batches = boot("a", 0, 5)
    follower = Follower(batches)
    follower.answers = False
    follower.live(*batches[4])
    assert follower.sequence.owed
    follower.answers = True
    follower.replay()
    assert (follower.applied, follower.complete, follower.sequence.owed) == (payloads(batches), True, False)


def test_a_saved_position_goes_on_past_the_start_of_the_buffer():
    follower = Follower(boot("a", 3, 8), following(boot("a", 0, 5)).sequence.position)
    follower.complete = True
    follower.replay()
    assert (follower.applied, follower.complete) == (payloads(boot("a", 5, 8)), True)


@pytest.mark.parametrize("seed", range(200))
def test_after_any_faults_one_replay_leaves_an_unbroken_run_of_this_boot(seed):
    rng = random.Random(seed)
    buffer, wire, history, boots = deque(maxlen=rng.choice([3, 20, 1000])), deque(), [], 0
    follower = Follower(buffer)
    for _ in range(150):
        roll = rng.random()
        if roll < 0.5:
            history.append(f"{boots}-{len(history)}".encode())
            buffer.append((len(history) - 1, history[-1]))
            wire.extend([buffer[-1]] * rng.choice([0, 1, 1, 1, 1, 2]))
        elif roll < 0.9 and wire:
            follower.live(*wire.popleft())
        elif roll > 0.98:
            # A restart closes the socket: the subscriber drops what is queued, and replays once it is back.
            history, boots = [f"{boots + 1}-{n}".encode() for n in range(rng.choice([0, 30]))], boots + 1
            buffer.clear()
            buffer.extend(enumerate(history))
            wire.clear()
            follower.sequence.reconnected()
            if not follower.replay():
                follower.sequence.lose()
                follower.take(Step.JOIN)
                follower.sequence.owed = True
        elif roll > 0.94:
            follower.answers = not follower.answers
        elif roll > 0.9:
            follower.replay()
    follower.answers = True
    follower.replay()
    assert follower.applied == history[len(history) - len(follower.applied) :]
    assert len(follower.applied) >= len(buffer)
    assert follower.complete == (follower.applied == history)
