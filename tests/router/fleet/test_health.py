from router.fleet.health import Breaker, Health, Standing, Watchdog


def test_a_silent_process_is_doubted_at_once_and_given_up_within_20_seconds():
    health = Health()
    health.passed()
    health.timed_out(3)
    assert (health.standing, health.frozen(3)) == (Standing.DOUBTFUL, False)
    health.timed_out(17)
    assert (health.standing, health.frozen(17)) == (Standing.DOWN, True)
    health.passed()
    assert (health.standing, health.frozen(18)) == (Standing.GOOD, False)


def test_a_timeout_does_not_revive_a_dead_replica():
    health = Health()
    health.failed("refused", 1)
    health.timed_out(2)
    assert health.standing is Standing.DOWN


def watch(seconds, pulse=lambda now: 0, has_work=lambda now: True, step=0.1, prefill=0.3):
    watchdog = Watchdog()
    for now in range(seconds + 1):
        watchdog.feel(pulse(now), has_work(now), now)
        watchdog.judge(step, prefill, now)
    return watchdog


def test_a_hung_engine_is_doubted_within_5_seconds_and_left_within_20():
    assert [watch(seconds).standing for seconds in (2, 4, 19)] == list(Standing)


def test_silence_is_no_hang_while_idle_working_or_prefilling():
    assert watch(600, has_work=lambda now: False).standing is Standing.GOOD
    assert watch(600, pulse=lambda now: now // 2).standing is Standing.GOOD
    assert watch(60, step=75, prefill=150).standing is Standing.GOOD


def test_clients_that_give_up_do_not_clear_a_hung_engine():
    assert watch(19, has_work=lambda now: now < 2).standing is Standing.DOWN


def test_an_engine_that_can_show_no_sign_of_life_is_not_condemned():
    watchdog = watch(4)
    watchdog.cannot_ask(has_counters=True, has_work=True, now=4)
    assert watchdog.standing is Standing.DOUBTFUL
    watchdog.cannot_ask(has_counters=False, has_work=True, now=4)
    assert watchdog.standing is Standing.GOOD


def test_a_hung_engine_that_cannot_be_tested_gets_another_chance():
    watchdog = watch(19)
    watchdog.cannot_ask(has_counters=True, has_work=False, now=20)
    assert watchdog.standing is Standing.DOWN
    watchdog.cannot_ask(has_counters=True, has_work=False, now=60)
    assert watchdog.standing is Standing.GOOD


def test_the_breaker_rests_a_replica_and_one_more_failure_rests_it_again():
    breaker = Breaker()
    for now in range(3):
        assert breaker.standing(now) is Standing.GOOD
        breaker.blame(now)
    assert [breaker.standing(now) for now in (3, 13)] == [Standing.DOUBTFUL, Standing.GOOD]
    breaker.blame(13)
    assert breaker.standing(14) is Standing.DOUBTFUL
