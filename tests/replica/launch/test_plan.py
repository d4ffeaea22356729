"""From options and a box with pretended GPUs to vLLM's command line and environment."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from replica.launch import host, plan
from replica.launch.offload import GIB
from replica.launch.plan import EngineOptions, prepare
from tests.support.box import Box


@pytest.fixture
def box(tmp_path, monkeypatch):
    box = Box(tmp_path, gpus=4)
    monkeypatch.setenv("PATH", box.env["PATH"])
    for name in (
        "CUDA_VISIBLE_DEVICES",
        "PYTORCH_CUDA_ALLOC_CONF",
        "KVROUTE_CPU_ENGINE",
        "CUDA_DEVICE_ORDER",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(plan, "find_vllm", lambda on_cpu: Path("/bin/vllm"))
    (box.model / "config.json").write_text('{"model_type": "llama"}')
    set_memory(monkeypatch, shared=400, available=800)
    return box


def set_memory(monkeypatch, shared, available):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(shared * GIB)))
    monkeypatch.setattr(host, "available_memory", lambda: available * GIB)


def engines(box, words="", replicas=None, **how):
    made = prepare(parse(EngineOptions, [str(box.model), *words.split()], "up"), replicas, **how)
    return [made.engine(n, Path("/private"), ("127.0.0.1", 9000 + n)) for n in range(len(made.gpu_groups))]


def config(engine, flag):
    command = engine.command()
    assert command.count(flag) == 1
    return json.loads(command[command.index(flag) + 1])


@pytest.mark.parametrize(
    ("visible", "words", "replicas", "expected"),
    [
        (None, "", None, ["0", "1", "2", "3"]),
        (None, "", 2, ["0", "1"]),
        (None, "-- -tp 2", None, ["0,1", "2,3"]),
        (None, "-- -tp 2 -pp 2", None, ["0,1,2,3"]),
        (None, "-- -pp 3", None, ["0,1,2"]),
        ("3, 1", "", None, ["3", "1"]),
        ("2,-1,0", "", None, ["2"]),
        ("GPU-1abc,MIG-9", "", None, ["GPU-1abc", "MIG-9"]),
        ("1", "-- --gpu-memory-utilization 0.4", 2, ["1", "1"]),
    ],
)
def test_gpus_are_dealt_out(box, monkeypatch, visible, words, replicas, expected):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environments = [engine.environment() for engine in engines(box, words, replicas)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments] == expected
    assert environments[0].get("CUDA_DEVICE_ORDER") == (None if visible else "PCI_BUS_ID")
    assert "KVROUTE_CPU_ENGINE" not in environments[0]


@pytest.mark.parametrize("why", ["hidden", "no driver", "asked"])
def test_with_no_gpu_two_replicas_use_the_cpu_engine(box, monkeypatch, why):
    if why == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if why == "no driver":
        box.install("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    first, _ = engines(box, "--cpu" if why == "asked" else "")
    assert first.environment()["KVROUTE_CPU_ENGINE"] == "1"
    assert "--kv-transfer-config" not in first.command()


def test_a_model_that_needs_a_gpu_is_refused_before_its_weights_are_fetched(box):
    (box.model / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(UsageError, match=r"its type is qwen3.*needs a GPU"):
        engines(box, "--cpu")


@pytest.mark.parametrize(
    ("words", "replicas", "message"),
    [
        ("", 5, "5 replicas need 5 GPUs, and there are 4.*--gpu-memory-utilization 0.45"),
        ("-- -tp 8", None, "each replica needs 8 GPUs"),
        ("-- --port=1", None, "--port cannot go to vLLM: put it before --"),
        ("-- -dp 2", None, "--data-parallel-size cannot go to vLLM"),
        ("-- --kv-events-config.endpoint tcp://*:5557", None, "4 replicas cannot share"),
        ("-- --kv-events-config [", None, "takes a JSON object"),
    ],
)
def test_what_cannot_work_is_refused(box, words, replicas, message):
    with pytest.raises(UsageError, match=message):
        engines(box, words, replicas)


def test_a_visible_gpu_that_is_not_there_is_named(box, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,7")
    with pytest.raises(UsageError, match="names GPU 7, but nvidia-smi lists 0, 1, 2, 3"):
        engines(box)


def test_defaults(box, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    engine = engines(box)[1]
    assert {"--enable-prefix-caching", "--enable-prompt-tokens-details"} < set(engine.command())
    assert engine.environment()["VLLM_NO_USAGE_STATS"] == "1"
    assert config(engine, "--kv-events-config") == {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": "ipc:///private/1-events",
        "replay_endpoint": "ipc:///private/1-replay",
    }


def test_a_hybrid_gets_no_more_sequences_than_vllm_can_start_with(box):
    assert "--max-num-seqs" not in engines(box)[0].command()
    (box.model / "config.json").write_text('{"text_config": {"layer_types": ["linear_attention"]}}')
    assert config(engines(box)[0], "--max-num-seqs") == 256
    assert config(engines(box, "-- --max-num-seqs 64")[0], "--max-num-seqs") == 64


def test_the_users_arguments_win(box):
    engine = engines(box, '-- --no-enable-prefix-caching --kv-events-config {"buffer_steps":5} --seed 1')[0]
    assert "--enable-prefix-caching" not in engine.command()
    assert engine.command()[-3:] == ["--no-enable-prefix-caching", "--seed", "1"]
    assert config(engine, "--kv-events-config")["buffer_steps"] == 5
    assert engine.event_endpoint == "ipc:///private/0-events"


@pytest.mark.parametrize(("shared", "available", "each"), [(400, 800, 50), (800, 80, 10)])
def test_offloading_takes_half_of_the_scarcer_memory_in_all(box, monkeypatch, shared, available, each):
    set_memory(monkeypatch, shared, available)
    connectors = [config(engine, "--kv-transfer-config") for engine in engines(box)]
    assert len({connector["engine_id"] for connector in connectors}) == 4
    for connector in connectors:
        assert connector["kv_connector_extra_config"] == {
            "cpu_bytes_to_use": each * GIB,
            "self_describing_kv_events": True,
        }


def test_a_lone_replica_leaves_memory_for_the_other_gpus(box):
    assert engines(box, "-- -tp 2", 1, has_neighbours=True)[0].offload_bytes == 100 * GIB


@pytest.mark.parametrize(
    "words",
    [
        "--no-host-offloading",
        "-- --kv-offloading-size 8",
        "-- --kv-transfer-config {}",
        "-- --kv_transfer_config.kv_connector LMCacheConnectorV1",
    ],
)
def test_offloading_gives_way_to_the_users_choice(box, words):
    assert "OffloadingConnector" not in " ".join(engines(box, words)[0].command())


def test_no_offloading_with_expandable_segments(box, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    assert engines(box)[0].offload_bytes == 0


def test_no_offloading_in_dockers_default_shared_memory(box, monkeypatch, caplog):
    set_memory(monkeypatch, shared=1 / 16, available=800)
    assert engines(box)[0].offload_bytes == 0
    assert "--ipc=host" in caplog.text
