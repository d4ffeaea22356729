"""The manual names everything that there is, and links to nothing that there is not."""

import re
from pathlib import Path

import pytest

from loadgen.engine.profile import load_profile
from loadgen.sim.run import simulate
from loadgen.sim.scenario import Scenario
from loadgen.workloads.options import WorkloadOptions, open_traffic
from policies.rules import POLICIES, simple
from replica.command.options import flag
from router import compat
from router.settings import Settings
from tests.support.scripted import rig

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_setting_is_listed():
    flags = {flag(name) for name, field in Settings.model_fields.items() if field.description}
    assert set(re.findall(r"^\| `(--[\w-]+)`", page("configuration.md"), re.MULTILINE)) == flags


def test_every_flag_of_the_other_routers_is_mapped():
    named = set(re.findall(r"`(--[\w-]+)`", page("switching.md")))
    assert {*compat.RENAMED, *compat.IGNORED, *compat.REFUSED} <= named


async def test_every_metric_is_listed():
    async with rig() as r:
        exported = re.findall(r"# HELP (kvroute_\w+)", (await r.admin("/metrics")).data.decode())
    assert set(re.findall(r"^\| `(kvroute_\w+)`", page("monitoring.md"), re.MULTILINE)) == set(exported)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", path.read_text()):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert all(f"(docs/{path.name})" in PAGES[0].read_text() for path in PAGES[1:])


def test_the_example_of_a_policy_runs(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", page("architecture.md"), re.DOTALL)
    exec(code, names := dict(vars(simple)))
    monkeypatch.setattr(simple, "LeastNewWork", names["LeastNewWork"], raising=False)
    monkeypatch.setitem(POLICIES, "new", POLICIES["random"]._replace(path="rules.simple:LeastNewWork"))
    workload = open_traffic(WorkloadOptions(workload="documents", requests=40, rate=0.2)).at()
    ours, blind = (
        sum(r.cached_tokens for r in simulate(workload, Scenario(load_profile("hybrid-27b"), 4, policy)))
        for policy in ("new", "round_robin")
    )
    assert ours > blind
