import json

import pytest

from loadgen.bench.index import main


@pytest.mark.integration
def test_a_small_run_prints_every_figure(capsys):
    assert (
        main(
            ["--targets=2", "--blocks=1100", "--prompt-tokens=19000", "--rounds=2", "--held=20", "--json"],
            "bench",
        )
        == 0
    )
    figures = json.loads(capsys.readouterr().out)
    assert figures.pop("full garbage collection, added (ms)") >= 0
    assert len(figures) == 32
    assert min(figures.values()) > 0
