import json
from pathlib import Path

import pytest

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from loadgen.engine.engine import Engine
from loadgen.engine.fit import FitOptions, as_yaml, fit
from loadgen.engine.profile import load_profile, shipped_profiles
from loadgen.engine.regression import Decode, Prefill, fit_timing
from replica.command.errors import UsageError
from tests.support.emulated import one_replica
from tests.support.modelled import Arrival, play

H100 = Path(__file__).parents[2] / "fixtures" / "h100"


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_written_profile_reads_back(name, tmp_path):
    profile = load_profile(name).but(host_cache=4)
    (tmp_path / "p.yaml").write_text(as_yaml(profile), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "p.json").write_text(profile.model_dump_json())
    assert load_profile(str(tmp_path / "p.yaml")) == load_profile(str(tmp_path / "p.json")) == profile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2; this release reads up to 1"),
        ({"blocs": 5}, "did you mean blocks"),
        ({"blocks": 6}, "cannot hold any request"),
        ({"timing": {"step": -1, "token": 0}}, "timing.step"),
    ],
)
def test_a_bad_profile_names_its_fault(change, message, tmp_path):
    path = tmp_path / "p.json"
    path.write_text(json.dumps(load_profile("hybrid-27b").model_dump() | change))
    with pytest.raises(UsageError, match=message):
        load_profile(str(path))


@pytest.mark.parametrize("name", ["dense", "hybrid-2.7b"])
def test_a_wrong_name_gets_the_nearest(name):
    with pytest.raises(UsageError, match=f"did you mean {name[:5]}"):
        load_profile(name)


@pytest.mark.parametrize("name", shipped_profiles())
def test_the_h100_timings_fit(name):
    shape, data = load_profile(name), json.loads((H100 / f"{name}-timings.json").read_text())
    found = fit_timing(shape, [Prefill(**p) for p in data["prefill"]], [Decode(**d) for d in data["decode"]])
    assert max(found.prefill_error, found.decode_error) < 0.06
    for term in ("step", "token", "pair", "context", "floor"):
        assert getattr(found.timing, term) == pytest.approx(getattr(shape.timing, term), rel=0.15)


def test_fitting_the_model_gives_back_its_timing():
    profile, prefills = load_profile("hybrid-27b"), []
    for cached in (0, 20_000):
        for new in (64, 900, 3000, 20_000):
            warm = [Arrival(0, [1] * (cached + 1))]
            last = play(Engine(profile), [*warm, Arrival(100, [1] * cached + [2] * new)])[-1]
            prefills.append(Prefill(cached + new, last.cached_tokens, last.first_token - 100))
    t = profile.timing
    decodes = [Decode(b, c, t.step + b * (t.sequence + t.context * c)) for b in (1, 32) for c in (512, 8192)]
    assert fit_timing(profile, prefills, decodes).timing.model_dump() == pytest.approx(
        t.model_dump(), rel=0.01
    )


@pytest.mark.integration
async def test_fit_reads_a_live_replica():
    async with Emulator(EmulatorOptions(replicas=1, data_parallel_size=2, api_key="k", speed=2)) as emulator:
        options = FitOptions(url=emulator.urls[0], api_key="k", longest=4096, batch=4, repeats=1)
        profile = await fit(options)
    shape = ("block_size", "blocks", "state_blocks", "max_length")
    assert [getattr(profile, field) for field in shape] == [784, 881, 3, 262_144]
    assert profile.timing.step != 1


async def test_fit_says_why_it_cannot(free_port):
    with pytest.raises(UsageError, match="cannot reach"):
        await fit(FitOptions(url=f"http://127.0.0.1:{free_port}"))
    async with one_replica(api_key="k", instant=False) as (replica, client):
        with pytest.raises(UsageError, match="wants a valid key"):
            await fit(FitOptions(url=replica.url, api_key=None))
        body = {"prompt": "a", "max_tokens": 50_000, "stream": True}
        async with client.post("/v1/completions", json=body, headers={"Authorization": "Bearer k"}) as busy:
            await busy.content.readline()
            with pytest.raises(UsageError, match="has to be idle"):
                await fit(FitOptions(url=replica.url, api_key="k"))
