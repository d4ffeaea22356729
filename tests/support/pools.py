"""Pools driven by hand, with prompts made of named pieces."""

from random import Random

from policies.jobs import Booking, Job, Outcome
from policies.keys import TokenPrompt, root_key
from policies.pool import Pool, Tuning
from policies.target import Target


def prompt(*pieces):
    """From (name, tokens) pairs. Pieces of one name begin alike."""
    tokens = b"".join(Random(str(name)).randbytes(4 * count) for name, count in pieces)
    return TokenPrompt(tokens, root_key(), len(tokens) // 4)


def job(*pieces, now=0.0, **fields):
    return Job(prompt(*pieces), now, **fields)


def make_pool(policy="cache_aware", targets=4, capacity=0, seed=0, **tuning):
    pool = Pool(policy, Tuning(**tuning), seed)
    for number in range(targets):
        target = Target(f"http://replica-{number}")
        target.cache.configure(16, capacity)
        pool.add(target, 0.0)
    return pool


def send(pool, request):
    (booking,) = pool.submit(request, request.arrived)
    assert isinstance(booking, Booking)
    return booking


def serve(pool, request, ttft=0.1, tokens=100, step=0.01):
    """Play one request from its arrival to its end."""
    booking = send(pool, request)
    finish(pool, booking, request.arrived + ttft, tokens, step)
    return booking


def finish(pool, booking, first_output, tokens=100, step=0.01):
    booking.output_tokens = 1
    pool.first_output(booking, first_output)
    booking.output_tokens = tokens
    pool.release(booking, Outcome.SERVED, first_output + (tokens - 1) * step)


def taught(pool, tokens_per_sec=10_000, step=0.01):
    """The pool, once it has timed some requests, all before time 0."""
    for number, tokens in enumerate((200, 2000, 500, 4000) * 2):
        request = job((f"lesson {number}", tokens), now=-1000.0 + 100 * number)
        serve(pool, request, 3 * step + tokens / tokens_per_sec, step=step)
    return pool


def pressed(pool, *, chat=True):
    """A `taught` pool, once many requests have missed their targets, all before time 0."""
    for number in range(70):
        piece = ("slow chat", 200 + 40 * number) if chat else (f"slow {number}", 100)
        booking = send(pool, request := job(piece, now=-290.0 + 4 * number))
        booking.output_tokens = 1
        pool.first_output(booking, request.arrived + 0.04)
        pool.release(booking, Outcome.SERVED, request.arrived + 3.9)
    assert pool.status(0.0)["pressure"] == 1
    return pool


def run_until(pool, end):
    """(time, decision) for what the pool decides by its own wake-ups, while no reply comes."""
    decided = []
    while pool.wake_at is not None and (now := pool.wake_at) <= end:
        decided += [(now, decision) for decision in pool.poll(now)]
        assert pool.wake_at is None or pool.wake_at > now
    return decided


def assert_empty(pool):
    assert (pool.held, pool.wake_at) == (0, None)
    for target in pool.targets:
        assert target.bookings == target.mirrors == target.prefilling == {}
        assert (target.load, target.prefill_tokens, target.cache.pinned) == (0, 0, 0)
        assert target.sequences == target.foreign
        target.cache.check_integrity()
