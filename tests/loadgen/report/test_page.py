import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from loadgen.report.files import prepare_folder, write_report
from loadgen.report.knee import knee_of
from loadgen.report.runs import Curve, Report, Run
from loadgen.report.summary import Targets, summarize
from loadgen.report.table import print_report
from loadgen.results import Result
from replica.command.errors import UsageError

NAME = "</title></svg><script>x</script>[/bold]&\"'"


def run(name, kind, load, ttft, count=30, error=None):
    results = [
        Result(n / load, 100, 50, n / load + ttft, n / load + ttft + 1, 40, 30, replica=NAME, error=error)
        for n in range(count)
    ]
    return Run(name, kind, load, summarize(results, Targets()), results, notes=[NAME])


def report(runs, curves=()):
    return Report(NAME, "requests/s", Targets(), 0, {"Good means": "x", "Replicas": NAME}, runs, list(curves))


def full_report():
    points = {load: run(NAME, "simulated", load, ttft=load).summary for load in (1, 4, 8)}
    runs = [run(NAME, "emulated", 4, 0.2), run("other", "emulated", 4, 7)]
    return report(runs, [Curve(NAME, "simulated", knee_of(points))])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.plots, self.captions, self.text = [], set(), [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()
        if tag == "svg":
            self.plots.append(dict(attributes)["aria-label"])
        if tag == "caption":
            self.text = ""

    def handle_endtag(self, tag):
        if tag == "caption":
            self.captions.append(self.text)

    def handle_data(self, data):
        self.text += data


def test_every_plot_and_table_says_how_it_was_made(tmp_path):
    write_report(full_report(), tmp_path)
    page = Page(tmp_path / "report.html")
    assert [plot.partition(" (")[2][:9] for plot in page.plots[1:]] == ["Simulated"] + ["Emulated)"] * 4
    assert all(words in page.plots[0] for words in ("Lines: simulated", "diamonds: emulated", "knee"))
    assert [caption.split()[-1] for caption in page.captions] == ["simulated", "emulated"]
    assert json.loads((tmp_path / "results.json").read_text())["curves"][0]["knee"]["load"] == pytest.approx(
        4.4
    )


def test_names_stay_text_and_nothing_is_fetched(tmp_path, capsys):
    write_report(full_report(), tmp_path)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert NAME in page.text
    assert NAME in "".join(ElementTree.parse(tmp_path / "goodput.svg").getroot().itertext())
    print_report(full_report())
    assert NAME in capsys.readouterr().out.splitlines()[0]


@pytest.mark.parametrize(("count", "error"), [(0, None), (1, None), (5, "connect")])
def test_a_run_with_little_to_show_still_has_a_page(tmp_path, count, error):
    write_report(report([run(name, "real", 1, 0.0, count, error) for name in "ab"]), tmp_path)
    assert Page(tmp_path / "report.html").captions == ["All figures real"]


def test_a_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="--out: cannot write"):
        prepare_folder(tmp_path / "file")
