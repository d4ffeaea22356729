"""The chart's small programs, on the paths that a healthy fleet does not take."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.support.emulated import one_replica
from tests.support.kube import CHART, ROOT, render

pytestmark = pytest.mark.integration


async def run_file(name, *words):
    command = [sys.executable, CHART / "files" / name, *map(str, words)]
    env = os.environ | {"POD_IP": "127.0.0.1"}
    return await asyncio.to_thread(
        subprocess.run, command, env=env, capture_output=True, text=True, timeout=120
    )


async def test_helm_test_fails_if_nothing_is_ever_cached():
    async with one_replica(prefix_caching=False) as (replica, _):
        done = await run_file("check.py", replica.url, replica.model)
    assert (done.returncode, "never hit the cache" in done.stderr) == (1, True), done.stderr


async def test_a_replica_that_never_started_is_not_waited_for(free_port):
    assert (await run_file("drain.py", free_port, 0, 3600)).returncode == 0


async def test_a_request_that_never_ends_is_waited_for_only_until_the_deadline():
    async with one_replica(instant=False, time_scale=0.1) as (replica, client):
        body = {"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True, "stream": True}
        async with client.post("/v1/completions", json=body) as reply:
            await reply.content.readline()
            began = asyncio.get_running_loop().time()
            assert (await run_file("drain.py", replica.port, 0, 1)).returncode == 0
            assert asyncio.get_running_loop().time() - began >= 1
            assert replica.in_flight == 1


def start_vllm(folder, **env):
    """Runs its container's command. Gives the PYTHONPATH that vLLM gets, and the arguments added to ours."""
    (container,) = render()["Deployment/demo-kvroute-vllm"]["spec"]["template"]["spec"]["containers"]
    (folder / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$PYTHONPATH" "$@"\n')
    (folder / "vllm").chmod(0o755)
    command = [word.replace("/dev/shm", str(folder)) for word in container["command"]]
    env["PATH"] = os.pathsep.join([str(folder), *os.get_exec_path()])
    path, *given = subprocess.check_output([*command, *container["args"]], env=env, text=True).splitlines()
    ours = ["serve", *container["args"]]
    assert given[: len(ours)] == ours
    return path, given[len(ours) :]


def test_a_restarted_container_frees_the_last_ones_offloaded_cache(tmp_path):
    (tmp_path / "vllm_offload_old.mmap").touch()
    start_vllm(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["vllm"]


@pytest.mark.parametrize(
    ("env", "path"),
    [
        ({}, "/middleware"),
        ({"PYTHONPATH": "/the/images own"}, "/the/images own:/middleware"),
        ({"VLLM_USE_RUST_FRONTEND": "1"}, ""),
        ({"VLLM_API_KEY": ""}, ""),
    ],
)
def test_vllm_gets_the_lock_if_it_has_a_key_and_can_take_one(tmp_path, env, path):
    added = ["--middleware=kvroute_lock.Lock"] if path else []
    assert start_vllm(tmp_path, **{"VLLM_API_KEY": "k"} | env) == (path, added)


def test_the_charts_lock_is_the_launchers():
    original = (ROOT / "replica/launch/middleware/kvroute_lock.py").read_text()
    assert render()["ConfigMap/demo-kvroute-vllm-lock"]["data"] == {"kvroute_lock.py": original}


async def test_a_hung_or_dead_engine_fails_its_liveness_probe():
    async with one_replica() as (replica, client):
        assert (await run_file("alive.py", replica.port, 30)).returncode == 0
        replica.faults.hang = True
        assert "finished no step" in (await run_file("alive.py", replica.port, 30)).stderr
        await client.post("/emulator/crash")
        assert "is dead" in (await run_file("alive.py", replica.port, 30)).stderr
