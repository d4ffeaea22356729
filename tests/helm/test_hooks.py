"""The chart's small programs, on the paths that a healthy fleet does not take."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.support.emulated import one_replica
from tests.support.kube import CHART, render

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


def test_a_restarted_container_frees_the_last_ones_offloaded_cache(tmp_path):
    (container,) = render()["Deployment/demo-kvroute-vllm"]["spec"]["template"]["spec"]["containers"]
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "vllm_offload_old.mmap").touch()
    command = [word.replace("/dev/shm", str(tmp_path)) for word in container["command"]]
    env = {"PATH": os.pathsep.join([str(tmp_path), *os.get_exec_path()])}
    given = subprocess.check_output([*command, *container["args"]], env=env, text=True)
    assert given.splitlines() == ["serve", *container["args"]]
    assert [path.name for path in tmp_path.iterdir()] == ["vllm"]


async def test_a_hung_or_dead_engine_fails_its_liveness_probe():
    async with one_replica() as (replica, client):
        assert (await run_file("alive.py", replica.port, 30)).returncode == 0
        replica.faults.hang = True
        assert "finished no step" in (await run_file("alive.py", replica.port, 30)).stderr
        await client.post("/emulator/crash")
        assert "is dead" in (await run_file("alive.py", replica.port, 30)).stderr
