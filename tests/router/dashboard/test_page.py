"""The page in a real browser. One browser serves all the scenes, since starting it is most of the time."""

import pytest

from tests.support.browser import open_page
from tests.support.planted import complete, emulated, new_ids, router_for
from tests.support.scripted import ScriptedReplica, rig

pytestmark = pytest.mark.integration

MARKUP = "<img src=x onerror=alert(1)>"
BACKGROUND = "getComputedStyle(document.body).backgroundColor"
SPILLS = """[document.documentElement, ...document.querySelectorAll("section")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id)"""


async def test_the_page():
    async with open_page() as page:
        await from_idle_to_busy_to_gone(page)
        page.problems.clear()
        await with_64_replicas_of_two_models(page)


async def from_idle_to_busy_to_gone(page):
    async with (
        emulated({}, {}, model=MARKUP, host_cache=1) as replicas,
        router_for(replicas, "--admin-key", "sesame", "--policy", "round_robin") as router,
    ):
        await page.type_when_asked("sesame")
        await page.view(1280)
        await page.call("Page.navigate", url=router.admin_url)
        await page.shows("#status", "2 replicas up")
        assert page.prompts == 1
        assert "no prompts yet" in await page.text("#hits")
        await assert_is_tidy(page)

        start = new_ids(1600)
        for _ in range(4):
            usage = {"stream_options": {"include_usage": True}}
            await complete(router, start + new_ids(1), model=MARKUP, stream=True, **usage)
        await page.shows("#hits", "of 75% possible")
        await page.shows("#tokens", "4 requests")
        await page.shows("#prefixes", "1,600 tokens")
        assert await page.text("#hits strong") == "50%"
        assert "Routed away" in await page.text("#misses")
        assert "Host" in await page.text("#replicas")
        assert await page.run("document.querySelectorAll('.trend .line').length") >= 9
        assert MARKUP in await page.text("#facts")
        await assert_is_tidy(page)
        assert all(url.startswith(router.admin_url) for url in page.urls)
        assert await page.run("try { document.body.innerHTML = '<p>' } catch { 'refused' }") == "refused"
    await page.shows("#status", "does not answer")


async def with_64_replicas_of_two_models(page):
    replicas = [await ScriptedReplica([{"id": MARKUP if n < 4 else "long-" * 40}]).start() for n in range(64)]
    replicas[-1].kill()
    async with rig(replicas) as router:
        await page.call("Page.navigate", url=router.admin_url)
        await page.shows("#status", "63 of 64 replicas up")
        assert await page.run("document.querySelectorAll('.tiles li:not([class])').length") == 64
        assert "cannot connect" in await page.text(".tiles li:not([class])")
        page.problems = [each for each in page.problems if router.admin_url in str(each)]
        await assert_is_tidy(page)

        await page.run("const form = document.forms[0]; form.model.selectedIndex = 1; form.window[1].click()")
        await page.shows("#status", "4 of 5 replicas up")
        assert "window=3600" in page.urls[-1]


async def assert_is_tidy(page):
    backgrounds = set()
    for width, scheme in ((360, "dark"), (800, "light"), (1280, "light")):
        await page.view(width, scheme=scheme)
        assert await page.run(SPILLS) == []
        backgrounds.add(await page.run(BACKGROUND))
    assert len(backgrounds) == 2
    assert not {"NaN", "undefined", "null", "Infinity"} & set((await page.text()).replace("%", " ").split())
    assert await page.run("document.images.length") == 1
    assert page.problems == []
