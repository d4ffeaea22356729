import json
from dataclasses import replace

import pytest

from loadgen.results import Result
from loadgen.suite import command, runs
from loadgen.suite.cases import HOLD_OUTS, ROWS
from loadgen.suite.contest import Contest, Duel, Figures, KneeFigures, Standing
from loadgen.suite.verdicts import verdicts
from replica.command.errors import UsageError

PEER = Figures("peer", 1.0, 2.0, 10.0, 0.0, 0, 50.0, 0)


def standing(case, **ours):
    light = Duel(7, PEER, PEER, 2.0)
    past = Duel(17, PEER, replace(PEER, **{"goodput": 2.5, "throughput": 2.5} | ours), 2.0)
    return Standing(case, KneeFigures("peer", 10, 2), KneeFigures("ours", 11, 2), light, past, None, None)


def test_the_cases_have_distinct_names():
    assert len(ROWS) == 16
    assert len({case.name for case in ROWS + HOLD_OUTS}) == len(ROWS + HOLD_OUTS)


def test_a_missed_claim_names_its_case():
    hybrid, dense = (case for case in ROWS if case.closed and not case.host)
    assert all(verdict.holds for verdict in verdicts([standing(hybrid), standing(dense)]))
    found = verdicts([standing(hybrid), standing(dense, goodput=1.9)])
    assert [(v.claim, v.misses) for v in found if not v.holds] == [
        ("Agents with no host tier, goodput: at least 2", {"dense/agents": 1.9})
    ]


def test_a_case_where_no_peer_has_a_knee_still_has_loads():
    case = replace(ROWS[1], start=10)
    assert Contest(case, None, 1).loads(KneeFigures("peer", 0, 0)) == (7, 12.5, 20)


def test_a_users_wait_runs_through_refusals():
    refused = [Result(20.0 * n, 10, ended=20.0 * n + 5, user=0, error="refused") for n in range(3)]
    run = runs.run_of(ROWS[0], [*refused, Result(60.0, 10, first_token=62.0, ended=63.0, user=0)])
    assert (run.longest_gap_s, run.lost_turns) == (62, 1)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "--traces is required"),
        (["--traces", "."], "has no claude-code"),
        (["--only", "dense/tenant"], "dense/tenants"),
        (["--peers", "dinamo"], "dynamo"),
    ],
)
def test_bad_flags_are_named(argv, message):
    with pytest.raises(UsageError, match=message):
        command.main(argv, "suite")


@pytest.mark.integration
def test_a_row_runs_once_and_then_comes_from_the_cache(tmp_path, monkeypatch, capsys):
    tenants = next(case for case in ROWS if case.name == "hybrid/tenants")
    monkeypatch.setattr(command, "ROWS", [replace(tenants, replicas=1, start=2, size=0.04)])
    argv = ["--seeds", "1", "--peers", "smg", "dynamo", "--cache", str(tmp_path)]
    status = command.main([*argv, "--json"], "suite")
    document = json.loads(capsys.readouterr().out)
    (case,) = document["cases"]
    assert case["light"]["load"] < case["peer_knee"]["load"] < case["past"]["load"] < case["double"]["load"]
    assert case["double"]["ours"]["goodput"] > case["double"]["peer"]["goodput"]
    assert status == any(verdict["misses"] for verdict in document["verdicts"])

    monkeypatch.setattr(runs, "simulate", None)
    assert command.main(argv, "suite") == status
    assert "At twice the knee (simulated)" in capsys.readouterr().out


def test_a_case_where_no_peer_has_a_knee_does_not_lift_the_means():
    usual, kneeless = standing(ROWS[1]), replace(standing(ROWS[2]), peer_knee=KneeFigures("peer", 0, 0))
    alone, both = (
        [verdict.figure for verdict in verdicts(cases) if "mean" in verdict.claim]
        for cases in ([usual], [usual, kneeless])
    )
    assert len(alone) == 2
    assert both == alone


def test_having_no_knee_is_a_miss_even_where_no_peer_has_one():
    none = KneeFigures("any", 0, 0)
    found = verdicts([replace(standing(ROWS[1]), peer_knee=none, our_knee=none)])
    assert [verdict.claim for verdict in found if not verdict.holds] == ["The knee: at least 0.98"]
