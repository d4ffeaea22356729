"""`kvroute up` with the real router, over stand-ins for the GPUs and vLLM."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.box import Box, Up, survivors
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

READY = "ready: "


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path, gpus=4)


def complete(url, key=None, **body):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.post(
        f"{url}/v1/completions",
        json={"prompt": "hello", **body},
        headers=headers,
        timeout=60,
        trust_env=False,
    )


def value(start, flag):
    return start["argv"][start["argv"].index(flag) + 1]


def socket_folder(start):
    return Path(json.loads(value(start, "--kv-events-config"))["endpoint"].removeprefix("ipc://")).parent


def test_one_replica_for_each_group_of_gpus_and_a_drain_before_they_stop(box):
    gate = box.folder / "gate"
    with Up(box.model, "--", "-tp", "2", env=box.env) as up, ThreadPoolExecutor() as pool:
        up.wait_for_log(READY)
        assert sorted(start["env"]["CUDA_VISIBLE_DEVICES"] for start in box.starts()) == ["0,1", "2,3"]
        assert len(up.healthy_replicas()) == 2
        assert "replica 1: loading weights" in up.log
        folder = socket_folder(box.starts()[0])
        assert folder.stat().st_mode & 0o777 == 0o700

        reply = pool.submit(complete, up.url, gate=str(gate))
        eventually(gate.with_suffix(".reached").exists)
        os.killpg(up.pid, signal.SIGINT)  # as a terminal does
        up.wait_for_log("draining")
        gate.touch()

        assert reply.result().status_code == 200
        assert up.popen.wait(60) == 0
        assert survivors(up.pid) == []
        assert not folder.exists()


def test_ready_gives_the_name_that_clients_must_use(box):
    with Up(box.model, "--replicas", 1, "--", "--served-model-name", "small", "alias", env=box.env) as up:
        up.wait_for_log(READY)
        assert f"ready: small is served at {up.url}/v1" in up.log


def test_nothing_outlives_a_launcher_that_is_killed(box):
    with Up(box.model, "--replicas", 2, env=box.env) as up:
        up.wait_for_log(READY)
        assert {start["core"] for start in box.starts()} < {process.pid for process in survivors(up.pid)}
        up.popen.kill()
        eventually(lambda: not survivors(up.pid))
        assert not socket_folder(box.starts()[0]).exists()


def test_closing_the_terminal_stops_everything(box):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "router", "up", box.model, "--replicas=1", "--port=0", "--admin-port=0"]
    with subprocess.Popen(command, env=os.environ | box.env, stderr=theirs, start_new_session=True) as up:
        try:
            os.close(theirs)
            with open(ours) as screen:
                assert any(READY in line for line in screen)
            up.send_signal(signal.SIGHUP)
            eventually(lambda: not survivors(up.pid))
        finally:
            up.kill()


@pytest.mark.parametrize(
    ("part", "fault"),
    [("pid", signal.SIGKILL), ("pid", signal.SIGSTOP), ("core", signal.SIGSTOP)],
    ids=["dies", "freezes", "hangs behind a live server"],
)
def test_a_lost_replica_is_swept_away_and_started_again(box, part, fault):
    with Up(box.model, "--replicas=1", "--hung-timeout-secs=3", env=box.env) as up:
        up.wait_for_log(READY)
        (first,) = box.starts()
        os.kill(first[part], fault)

        up.wait_for_log("replica 0: up after", times=2)
        assert box.starts()[1]["argv"][:6] == first["argv"][:6]
        assert {first["pid"], first["core"]}.isdisjoint(process.pid for process in survivors(up.pid))
        eventually(lambda: complete(up.url).status_code == 200)


def test_the_router_is_replaced_under_load_with_new_settings_and_no_failure(box):
    config, gate, done = box.folder / "kvroute.yaml", box.folder / "gate", threading.Event()
    config.write_text("api_key: [old]")

    def load():
        statuses = set()
        while not done.wait(0.01):
            statuses.add(complete(up.url, "old").status_code)
        return statuses

    with Up(box.model, "--replicas=2", "--config", config, env=box.env) as up, ThreadPoolExecutor() as pool:
        up.wait_for_log(READY)
        (old,) = up.children("--listen-fd")
        long_reply, statuses = pool.submit(complete, up.url, "old", gate=str(gate)), pool.submit(load)
        try:
            eventually(gate.with_suffix(".reached").exists)
            config.write_text("api_kee: [old]")
            up.popen.send_signal(signal.SIGHUP)
            up.wait_for_log("keeping the old router")

            config.write_text("api_key: [old, new]")
            up.popen.send_signal(signal.SIGHUP)
            up.wait_for_log("draining")
            eventually(lambda: complete(up.url, "new").status_code == 200)
            assert old.is_running()
        finally:
            gate.touch()
            done.set()
        assert long_reply.result().status_code == 200
        assert statuses.result() == {200}
        eventually(lambda: not old.is_running())
        assert len(box.starts()) == 2
        # The replicas have a key of their own, so there is no way round the router.
        assert complete(up.healthy_replicas()[0], "old").status_code == 401


def test_a_client_waits_for_a_router_that_crashed_rather_than_being_refused(box):
    with Up(box.model, "--replicas=1", env=box.env) as up:
        up.wait_for_log(READY)
        up.children("--listen-fd")[0].kill()
        up.wait_for_log("the router was killed by signal 9")
        assert complete(up.url).status_code == 200


def test_a_key_given_to_vllm_guards_the_router_and_stays_off_its_command_line(box):
    with Up(box.model, "--replicas=1", "--", "--api-key", "s3cret", env=box.env) as up:
        up.wait_for_log(READY)
        assert complete(up.url).status_code == 401
        assert complete(up.url, "s3cret").status_code == 200
        assert "s3cret" not in " ".join(up.children("--listen-fd")[0].cmdline()) + up.log


def test_a_failed_start_names_the_cause_and_leaves_nothing(box):
    with Up(box.model, "--no-host-offloading", env=box.env | {"STAND_IN_FAILS_ON": "serve"}) as up:
        assert up.popen.wait(60) == 1
        last = json.loads(up.log.splitlines()[-1])["message"]
        assert "exited with status 1 while starting: torch.OutOfMemoryError: CUDA out of memory." in last
        assert "Traceback" not in up.log
        assert "Traceback" in Path(last.partition("its log is ")[2].rstrip(")")).read_text()
        assert survivors(up.pid) == []


def test_a_router_that_cannot_start_ends_the_launch(box):
    with Up(box.model, "--replicas=1", "--tenants-file", box.folder / "absent.yaml", env=box.env) as up:
        assert up.popen.wait(60) == 1
        assert "absent.yaml" in up.log
        assert "Traceback" not in up.log
        assert survivors(up.pid) == []


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_busy_port_is_one_line_before_anything_starts(box, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Up(box.model, flag, port, env=box.env) as up:
            assert up.popen.wait(60) == 2
            assert up.log == f"kvroute: cannot listen on 127.0.0.1:{port} ({flag}): Address already in use\n"
    assert box.starts() == []
