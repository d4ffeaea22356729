import json

import pytest

from loadgen.bench import overhead
from loadgen.bench.contenders import OURS, command_for

pytestmark = pytest.mark.integration


def test_every_router_gets_every_figure(monkeypatch, capsys):
    # A second kvroute stands in for a peer, whose installation would take a minute.
    monkeypatch.setattr(overhead, "command_for", lambda name, folder: command_for(OURS, folder))
    overhead.main(["--peers", "smg", "--rounds", "1", "--seconds", "0.5", "--json"], "overhead")
    results = json.loads(capsys.readouterr().out)
    assert list(results) == [OURS, "smg"]
    assert results[OURS].keys() == results["smg"].keys()
    for figures in results.values():
        costs = [value for name, value in figures.items() if name.startswith("CPU")]
        assert len(costs) == 7
        assert min(costs) > 0
        assert figures[overhead.RENDERS] == 0
