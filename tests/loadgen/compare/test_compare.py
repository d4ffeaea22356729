import asyncio
import json
import shlex
import signal
import sys

import psutil
import pytest

from loadgen.compare.command import main
from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from replica.command.errors import UsageError
from tests.support.openai_server import PlainServer

QUICK = "--workload documents --length-scale 0.05 --pause-scale 0 --profile dense-8b --replicas 2"
PEER = f"{shlex.quote(sys.executable)} -m router serve --port {{port}} --admin-port={{admin_port}}"


async def start(folder, flags, *more):
    command = sys.executable, "-m", "loadgen", "compare", "--out", folder, *flags.split(), *more
    return await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )


async def compare(folder, flags, *more):
    process = await start(folder, flags, *more)
    _, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()
    return results(folder)


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy round_robin,cache-aware", "did you mean cache_aware"),
        ("--router smg", "NAME=URL or NAME=COMMAND"),
        ("--router smg=smg", "where {port} goes"),
        ("--router cache_aware=x{port}", "two routers are named"),
        ("--simulated --worker-urls http://127.0.0.1:1", "--simulated takes no"),
        ("--loads 1,0", "--loads"),
    ],
)
def test_wrong_flags_name_the_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        main(flags.split(), "compare")


def test_a_simulated_comparison_at_given_loads(tmp_path):
    flags = (
        f"{QUICK} --simulated --requests 16 --users 2 --loads 1,2 --policy round_robin,smg --out {tmp_path}"
    )
    assert main(flags.split(), "compare") == 0
    report = results(tmp_path)
    assert [run["policy"] for run in report["runs"]] == ["round_robin", "smg (reimplemented rule)"]
    assert [[point["load"] for point in curve["points"]] for curve in report["curves"]] == [[1, 2]] * 2
    assert {part["kind"] for part in report["runs"] + report["curves"]} == {"simulated"}


def test_a_workload_too_small_to_overload_has_only_a_bound_for_a_knee(tmp_path):
    main(
        f"{QUICK} --simulated --requests 4 --users 1 --policy round_robin --out {tmp_path}".split(), "compare"
    )
    knee = results(tmp_path)["curves"][0]["knee"]
    assert (knee["load"], knee["found"]) == (5, False)


@pytest.mark.integration
async def test_emulated_runs_hit_as_simulated_ones_do(tmp_path):
    report = await compare(tmp_path, f"{QUICK} --users 1 --requests 12 --policy round_robin,cache_aware")
    blind, aware = report["runs"]
    assert (blind["kind"], blind["completed"], aware["completed"]) == ("emulated", 12, 12)
    assert aware["hit_rate"] > blind["hit_rate"] + 0.15
    for run, curve in zip(report["runs"], report["curves"], strict=True):
        simulated = next(point for point in curve["points"] if point["load"] == 1)
        assert (curve["kind"], run["hit_rate"]) == (
            "simulated",
            pytest.approx(simulated["hit_rate"], abs=0.02),
        )


@pytest.mark.integration
async def test_given_replicas_are_cold_for_every_run_and_every_router(tmp_path):
    async with Emulator(EmulatorOptions(replicas=1, profile="dense-8b", instant=True)) as emulator:
        flags = "--workload unique --requests 4 --users 1 --pause-scale 0 --loads 1,2"
        routers = f"peer={PEER} --worker-urls {{worker_urls}}", f"direct={emulator.urls[0]}"
        report = await compare(tmp_path, flags, "--worker-urls", *emulator.urls, "--router", *routers)
    assert [curve["policy"] for curve in report["curves"]] == ["cache_aware", "peer", "direct"]
    for curve in report["curves"]:
        assert curve["kind"] == "emulated"
        assert [(point["completed"], point["hit_rate"] < 0.01) for point in curve["points"]] == [
            (4, True)
        ] * 2


@pytest.mark.integration
async def test_a_router_that_cannot_start_is_quoted(tmp_path):
    process = await start(tmp_path, f"{QUICK} --loads 1 --router", f"peer={PEER} --policy nonsense")
    _, errors = await process.communicate()
    assert process.returncode == 2
    assert "peer exited with status 2" in errors.decode()
    assert "'nonsense' is not a policy" in errors.decode()


@pytest.mark.integration
async def test_ctrl_c_keeps_the_results_and_leaves_no_process(tmp_path):
    async with Emulator(EmulatorOptions(replicas=1, profile="dense-8b", instant=True)) as emulator:
        flags = (
            f"--workload unique --users 1 --pause-scale 0.01 --duration 600 --worker-urls {emulator.urls[0]}"
        )
        process = await start(tmp_path, flags)
        while emulator.replicas[0].requests < 8 and process.returncode is None:
            await asyncio.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        await process.communicate()
    (run,) = results(tmp_path)["runs"]
    assert (process.returncode, run["interrupted"], run["errors"]) == (130, True, 0)
    assert run["completed"] >= 1
    assert children
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]


def test_a_replica_that_is_down_is_named_before_any_router_starts(tmp_path, free_port):
    with pytest.raises(UsageError, match=f"cannot reach http://127.0.0.1:{free_port}"):
        main(f"--worker-urls http://127.0.0.1:{free_port} --out {tmp_path}".split(), "compare")


@pytest.mark.integration
async def test_a_live_search_finds_the_users_that_a_server_can_take(tmp_path):
    async with PlainServer(first_token_secs=0.3, most_at_once=3).running() as server:
        flags = "--workload unique --length-scale 0.01 --pause-scale 0 --requests 6 --users 2 --find-knee"
        report = await compare(tmp_path, flags, "--router", f"small={server.url}")
    (curve,) = report["curves"]
    assert [point["load"] for point in curve["points"]] == [2, 3, 4, 5]
    assert (curve["kind"], curve["knee"]["found"], int(curve["knee"]["load"])) == ("real", True, 3)


@pytest.mark.integration
async def test_our_routers_ignore_the_settings_of_one_in_service(tmp_path, monkeypatch):
    monkeypatch.setenv("KVROUTE_CONFIG", str(tmp_path / "in-service.yaml"))
    report = await compare(tmp_path, f"{QUICK} --users 1 --loads 1 --requests 1 --policy random")
    assert report["runs"][0]["completed"] == 1
