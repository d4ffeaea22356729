import tracemalloc
from types import SimpleNamespace

import pytest

from loadgen.report.knee import find_knee
from loadgen.report.summary import Targets, is_good, summarize
from loadgen.report.table import print_summaries
from loadgen.results import Result, Results

TARGETS = Targets(ttft_s=2, tpot_s=0.1)


def result(at=0.0, ttft=1.0, decode=1.0, output=100, **rest):
    return Result(at, 1000, first_token=at + ttft, ended=at + ttft + decode, output_tokens=output, **rest)


@pytest.mark.parametrize(
    ("case", "good"),
    [
        (result(ttft=2, decode=10), True),
        (result(ttft=2.1), False),
        (result(decode=10.1), False),
        (result(decode=1.9, output=3), True),
        (result(decode=2.1, output=3), False),
        (result(error="refused"), False),
        (Result(0, 10, first_token=1), False),
        (Result(0, 10, ended=11.9, output_tokens=100), True),
        (Result(0, 10, ended=12.1, output_tokens=100), False),
    ],
)
def test_what_is_good(case, good):
    assert is_good(case, TARGETS) is good


def test_figures_of_a_run():
    results = [result(at, cached_tokens=250, ideal_cached_tokens=500, replica="a") for at in range(8)]
    results += [
        result(8, ttft=3, cached_tokens=250, ideal_cached_tokens=500),
        Result(10, 9, ended=10, error="refused"),
    ]
    summary = summarize(results[::-1], TARGETS).to_json()
    assert summary["tokens"] == {"total": 9900, "prompt": 9000, "cached": 2250, "new": 6750, "decode": 900}
    assert (summary["hit_rate"], summary["ideal_hit_rate"]) == (0.25, 0.5)
    assert (summary["goodput"], summary["good_share"], summary["throughput"]) == (0.8, 0.8, 9 / 12)
    assert (summary["ttft_s"]["p50"], summary["ttft_s"]["max"], summary["tpot_s"]["p50"]) == (1, 3, 1 / 99)
    assert (summary["refused"], summary["replica_requests"]) == (1, {"a": 8})


def test_the_table_says_what_the_errors_were(capsys):
    results = [result(), *(result(error=kind) for kind in ("refused", "too_long", "too_long"))]
    print_summaries({"a": summarize(results, TARGETS), "b": summarize([result()], TARGETS)}, "simulated", "")
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Errors 2 too_long, 1 refused 0" in rows


def test_the_warm_up_is_the_first_requests_sent():
    results = [result(at, ttft=9 if at < 2 else 1) for at in reversed(range(10))]
    assert (summarize(results, TARGETS).good_share, summarize(results, TARGETS, 0.2).good_share) == (0.8, 1)


def test_a_burst_or_nothing_has_no_absurd_rate():
    assert summarize([result(at=n / 1e6) for n in range(10)], TARGETS).goodput == pytest.approx(5)
    assert (summarize([], TARGETS).goodput, summarize([], TARGETS).ttft_s.p99) == (0, None)


def fleet(knee):
    def measure(load):
        share = min(1.0, max(0.0, 0.9 - (load - knee) / knee))
        return SimpleNamespace(good_share=share, goodput=load * share)

    return measure


@pytest.mark.parametrize("start", [1, 12, 90])
@pytest.mark.parametrize("whole", [False, True])
def test_the_knee_is_found_from_either_side(start, whole):
    knee = find_knee(fleet(12.5), start, whole=whole)
    assert (knee.load, knee.goodput, knee.found) == (
        pytest.approx(12.5),
        pytest.approx(11.25, rel=0.01),
        True,
    )
    assert not whole or all(load == int(load) for load in knee.points)


def test_a_knee_out_of_reach_is_only_a_bound():
    never, always = find_knee(fleet(0.1), 8, whole=True), find_knee(fleet(1e9), 1, most_runs=3)
    assert (never.load, never.found, always.load, always.found) == (0, False, 2.25, False)


def test_results_are_packed_once_they_have_ended_and_lose_nothing():
    plain = [result(at / 3, replica="http://10.0.0.5:8000", cached_tokens=at or None) for at in range(2000)]
    late = Result(0.5, 9, tenant="a")
    packed = Results([late, *plain[:-1]])
    late.ended, late.error = 7.0, "timeout"
    packed.append(plain[-1])
    assert (list(packed), packed[-1]) == ([late, *plain], plain[-1])
    assert summarize(packed, TARGETS, 0.1) == summarize([late, *plain], TARGETS, 0.1)
    tracemalloc.start()
    again = Results(packed)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 100 * len(again)
