from random import Random

import msgspec

from policies.jobs import Outcome
from policies.sharing import LEASE_SECS, MAX_KEY_BYTES
from policies.target import Gauges
from tests.support.pools import assert_empty, job, make_pool, pressed, send, serve, taught


def two_routers():
    ours, theirs = make_pool(), make_pool()
    ours.hear("theirs", theirs.report(0.0), 0.0)
    return ours, theirs


def loads(pool):
    return {target.name: (target.load, target.prefill_tokens) for target in pool.targets}


def test_load_follows_the_other_routers_bookings():
    ours, theirs = two_routers()
    bookings = [send(theirs, job((n, 800))) for n in range(6)]
    ours.hear("theirs", theirs.report(0.1), 0.1)
    assert loads(ours) == loads(theirs)
    theirs.first_output(bookings[0], 0.15)
    theirs.release(bookings[1], Outcome.FAILED, 0.15)
    ours.hear("theirs", theirs.report(0.2), 0.2)
    assert loads(ours) == loads(theirs)
    for booking in bookings:
        theirs.release(booking, Outcome.SERVED, 0.25)
    ours.hear("theirs", theirs.report(0.3), 0.3)
    assert_empty(ours)


def test_a_later_turn_finds_the_replica_that_another_router_chose():
    ours, theirs = two_routers()
    homes = [serve(theirs, job((chat, 800)), tokens=2).target.name for chat in range(8)]
    ours.hear("theirs", theirs.report(0.2), 0.2)
    for chat, home in enumerate(homes):
        booking = serve(ours, job((chat, 1000), now=1.0 + 2 * chat))
        assert (booking.target.name, booking.match.cached) == (home, 800)


def test_the_roll_call_makes_up_for_lost_reports():
    ours, theirs = two_routers()
    ended = send(theirs, job(("ended", 800)))
    ours.hear("theirs", theirs.report(0.1), 0.1)
    theirs.release(ended, Outcome.SERVED, 0.15)
    for n in range(3):
        theirs.first_output(send(theirs, job((n, 800), now=0.15)), 0.18)
    theirs.report(0.2)
    ours.hear("theirs", theirs.report(1.1), 1.1)
    assert loads(ours) == loads(theirs)


def test_a_silent_routers_bookings_lapse():
    ours, theirs = two_routers()
    send(theirs, job(("a", 800)))
    ours.hear("theirs", theirs.report(0.1), 0.1)
    ours.report(LEASE_SECS)
    assert sum(target.load for target in ours.targets) == 1
    ours.observe(ours.targets[0], Gauges(0, 0, 0.0), LEASE_SECS + 0.2)
    assert_empty(ours)


def test_reports_hold_no_tokens_and_are_bounded():
    _, theirs = two_routers()
    request = job(("secret", 800), session="secret-session")
    send(theirs, request)
    report = theirs.report(0.1)
    assert request.prompt.tokens[:16] not in report
    assert b"secret" not in report
    assert len(report) < 8 * 800 // 16 + 200
    long = job(("long", 200_000))
    for _ in range(8):
        send(theirs, long)
    assert len(theirs.report(0.2)) < MAX_KEY_BYTES + 2000


def test_garbage_and_other_versions_are_ignored():
    ours, theirs = two_routers()
    send(theirs, job(("a", 800)))
    report = theirs.report(1.0)
    _, *rest = msgspec.msgpack.decode(report)
    for data in b"", b"\xc1", b"{}", report[:-3], msgspec.msgpack.encode([2, *rest]), b"\x91" * 100_000:
        ours.hear("theirs", data, 1.0)
    assert_empty(ours)
    random = Random(0)
    for _ in range(300):
        data = bytearray(report)
        data[random.randrange(len(data))] = random.randrange(256)
        ours.hear("theirs", bytes(data), 1.0)
    ours.report(1.1 + LEASE_SECS)
    assert_empty(ours)


def test_a_late_job_leaves_the_room_to_another_routers_that_is_in_time():
    ours, theirs = (pressed(taught(make_pool(targets=1, capacity=16_000))) for _ in range(2))
    theirs.report(0.0), ours.report(0.0)
    running = send(ours, job(("running", 12_000)))
    ours.first_output(running, 1.2)
    late, fresh = job(("late", 9000), now=2.0), job(("fresh", 9000), now=20.0)
    assert ours.submit(late, 2.0) == ours.poll(20.0) == []
    theirs.hear("ours", ours.report(20.0), 20.0)
    assert theirs.submit(fresh, 20.0) == []
    ours.hear("theirs", theirs.report(20.1), 20.1)

    ours.release(running, Outcome.SERVED, 20.15)
    assert ours.poll(20.15) == []
    theirs.hear("ours", ours.report(20.2), 20.2)
    assert [booking.job for booking in theirs.poll(20.2)] == [fresh]


def test_a_silent_routers_held_jobs_stop_counting():
    ours, theirs = (pressed(taught(make_pool(targets=1))) for _ in range(2))
    send(theirs, job(("running", 20_000)))
    assert theirs.submit(job(("held", 9000)), 0.0) == []
    ours.hear("theirs", theirs.report(0.0), 500.0)
    (want,) = ours.targets[0].wants
    assert 500 < want.rank < 510
    ours.report(500.1 + LEASE_SECS)
    assert not ours.targets[0].wants
