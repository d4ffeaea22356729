import subprocess
import sys

import pytest

from replica.command.errors import UsageError
from replica.command.options import parse
from router.discovery.discovery import Discovery
from router.settings import Settings


def settings(line):
    return parse(Settings, line.split(), "kvroute serve")


@pytest.mark.parametrize("words", ["a=1 x.io/b=", "a=1,x.io/b=", "a=1 --selector x.io/b="])
def test_a_selector_is_written_as_for_vllm_router_or_kubectl(words):
    assert settings(f"--service-discovery --selector {words}").labels == {"a": "1", "x.io/b": ""}


def test_a_file_may_give_the_selector_as_a_mapping(tmp_path):
    (tmp_path / "router.yaml").write_text("service_discovery: true\nselector: {app: vllm, shard: 1}")
    assert settings(f"--config {tmp_path}/router.yaml").labels == {"app": "vllm", "shard": "1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--service-discovery", "needs --selector"),
        ("--selector a=1", "--selector needs --service-discovery"),
        ("--service-discovery --selector vllm", "write it like app=vllm"),
        ("--service-discovery --selector a=1 a=2", "two values"),
        (
            "--service-discovery --selector a=1 --service-discovery-namespace a/b",
            "not the name of a namespace",
        ),
        ("--service-discovery-dns vllm:8000", "did you mean http://vllm:8000"),
        ("--service-discovery-dns https://vllm", "use http://"),
    ],
)
def test_a_wrong_flag_is_named(line, message):
    with pytest.raises(UsageError, match=message):
        settings(line)


@pytest.mark.parametrize("text", [None, "", "a: [", "clusters: 3", "clusters: []\ncontexts: []\nusers: []"])
def test_without_a_usable_kubeconfig_the_router_says_so(tmp_path, monkeypatch, text):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(UsageError, match="service account, or a kubeconfig"):
        Discovery(settings("--service-discovery --selector a=1"), None)


@pytest.mark.integration
def test_the_kubernetes_client_is_not_imported_unless_asked_for():
    code = "import sys, router.app; sys.exit('lightkube' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
