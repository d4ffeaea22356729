"""The manual names everything that there is, and links to nothing that there is not."""

import re
from pathlib import Path

import pytest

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
