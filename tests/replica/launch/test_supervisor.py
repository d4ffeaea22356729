import asyncio
import os
from dataclasses import replace

import pytest

from replica.launch import offload
from replica.launch.arguments import VllmArguments
from replica.launch.engine import Engine
from replica.launch.lifetime import Backoff, StartFailed
from replica.launch.plan import EngineOptions
from replica.launch.supervisor import Supervisor
from tests.support.box import Box
from tests.support.waiting import eventually_async


@pytest.fixture
def box(tmp_path, monkeypatch):
    box = Box(tmp_path, gpus=1)
    monkeypatch.setenv("STAND_IN_STARTS", box.env["STAND_IN_STARTS"])
    monkeypatch.setattr(offload, "SHARED_MEMORY", tmp_path)
    return box


@pytest.fixture
def engine(box, free_port):
    return Engine(box.folder / "bin/vllm", "m", VllmArguments([]), free_port, box.folder / "0", gpus=("0",))


def supervise(engine, **options):
    return Supervisor("replica 0", engine, EngineOptions(**options), lambda line: None, "nowhere")


async def stop(task):
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@pytest.mark.integration
async def test_a_start_that_fails_with_offloading_goes_on_without_and_says_so(
    box, engine, monkeypatch, caplog
):
    monkeypatch.setenv("STAND_IN_FAILS_ON", "OffloadingConnector")
    supervisor = supervise(replace(engine, offload_bytes=1 << 30))
    task = asyncio.create_task(supervisor.run())
    await eventually_async(supervisor.has_served.is_set)
    await stop(task)
    assert ["--kv-transfer-config" in start["argv"] for start in box.starts()] == [True, False]
    assert "CUDA out of memory.; starting it without host offloading" in caplog.text


@pytest.mark.integration
async def test_a_killed_replicas_host_pool_is_freed(box, engine):
    supervisor = supervise(replace(engine, offload_bytes=1 << 30))
    task = asyncio.create_task(supervisor.run())
    await eventually_async(supervisor.has_served.is_set)
    pool = box.folder / f"vllm_offload_{box.folder.name}-0-pool.mmap"
    pool.touch()
    os.kill(box.starts()[0]["pid"], 9)
    await eventually_async(lambda: len(box.starts()) == 2)
    assert not pool.exists()
    assert "--kv-transfer-config" in box.starts()[1]["argv"]
    await stop(task)


@pytest.mark.integration
async def test_a_hybrid_with_too_few_blocks_gets_fewer_sequences_and_keeps_its_offloading(box, engine):
    error = "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (200). Each decode"
    otherwise = engine.program.read_text()
    box.install(
        "vllm", f'case "$*" in *"--max-num-seqs 150"*) ;; *) echo "{error}"; exit 1;; esac\n{otherwise}'
    )
    supervisor = supervise(replace(engine, offload_bytes=1 << 30))
    task = asyncio.create_task(supervisor.run())
    await eventually_async(supervisor.has_served.is_set)
    await stop(task)
    assert "--kv-transfer-config" in box.starts()[0]["argv"]

    with pytest.raises(StartFailed, match="exceeds available Mamba"):
        await supervise(replace(engine, arguments=VllmArguments(["--max-num-seqs=1024"]))).run()


@pytest.mark.integration
async def test_a_start_has_a_deadline(box, engine):
    box.install("vllm", "exec sleep 600")
    with pytest.raises(StartFailed, match="was still importing vLLM after"):
        await supervise(engine, start_timeout_secs=0.1).run()


def test_restarts_back_off_until_a_good_run():
    backoff = Backoff()
    assert [backoff.after_run(secs) for secs in [0] * 8 + [600, 0]] == [1, 2, 4, 8, 16, 32, 60, 60, 1, 2]
