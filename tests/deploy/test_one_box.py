"""Compose, the systemd units and the Dockerfile: what their own tools and our commands make of them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from configparser import ConfigParser
from pathlib import Path
from string import Template

import pytest
import yaml

from replica.command.options import parse
from replica.serve import ServeOptions
from router.settings import Settings
from router.up.options import UpOptions
from tests.support.kube import CHART, ROOT, ToolError, example, run

DEPLOY = ROOT / "deploy"
UNITS = sorted((DEPLOY / "systemd").iterdir())
VARIABLES = {"MODEL": "org/model", "VLLM_ARGS": "--max-num-seqs 256", "ADDRESS": "127.0.0.2"}
COMMANDS = {"kvroute up": UpOptions, "kvroute serve": Settings, "kvroute-replica serve": ServeOptions}


def compose(tmp_path, **variables):
    (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    flags = ("--file", DEPLOY / "compose.yaml", "--env-file", tmp_path / "env")
    return json.loads(run("docker-compose", *flags, "config", "--format", "json"))["services"]


@pytest.mark.integration
def test_compose_runs_the_whole_box_and_publishes_only_on_loopback(tmp_path):
    services = compose(
        tmp_path, **VARIABLES, KVROUTE_ADMIN_KEY="a", KVROUTE_API_KEY="b", GRAFANA_PASSWORD="c"
    )
    verb, *words = services["kvroute"]["command"]
    options = parse(COMMANDS[f"kvroute {verb}"], words, "kvroute")
    assert (options.model, options.vllm_args) == ("org/model", ["--max-num-seqs", "256"])
    assert services["kvroute"]["environment"]["KVROUTE_API_KEY"] == "b"
    assert {port["target"] for port in services["kvroute"]["ports"]} == {options.port, options.admin_port}
    assert f"kvroute:{options.admin_port}" in (DEPLOY / "prometheus/prometheus.yaml").read_text()
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(each["source"]).is_file() for each in service["volumes"] if each["type"] == "bind")


@pytest.mark.integration
def test_compose_has_no_default_key(tmp_path):
    with pytest.raises(ToolError, match="choose a key for the admin port"):
        compose(tmp_path, **VARIABLES, GRAFANA_PASSWORD="c")


@pytest.mark.parametrize("path", UNITS, ids=lambda path: path.name)
def test_each_units_command_is_valid_and_has_time_to_drain(path):
    unit = ConfigParser(interpolation=None, strict=False)
    unit.read(path)
    line = Template(unit["Service"]["ExecStart"].replace("%i", "3")).substitute(VARIABLES)
    program, verb, *words = shlex.split(line)
    options = parse(COMMANDS[f"{Path(program).name} {verb}"], words, program)
    assert int(unit["Service"]["TimeoutStopSec"]) > options.shutdown_grace_period_secs + 30
    assert unit["Service"].get("KillMode") == "mixed" or not hasattr(options, "vllm_args")


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this system has no systemd")
def test_systemd_accepts_the_units(tmp_path):
    for path in UNITS:
        text = path.read_text().replace("/opt/kvroute/bin", str(Path(sys.executable).parent))
        (tmp_path / path.name.replace("@", "@3")).write_text(text)
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, "kvroute" in done.stderr) == (0, False), done.stderr


def test_images_and_the_chart_name_the_releases_that_are_tested():
    dockerfile, values = (
        (DEPLOY / "Dockerfile").read_text(),
        yaml.safe_load((CHART / "values.yaml").read_text()),
    )
    pins = dict(re.findall(r"=(vllm|torch)==(\S+)", (ROOT / "scripts/setup.sh").read_text()))
    assert f"VLLM_VERSION={pins['vllm']}\n" in dockerfile
    assert f"torch=={pins['torch']} " in dockerfile
    assert values["vllm"]["image"]["tag"] == f"v{pins['vllm']}"
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == ours
    assert example("cpu")["vllm"]["image"]["tag"] == f"{ours}-cpu"


def test_the_build_context_has_all_that_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
        project["project"]["readme"],
    }
    assert needed <= set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
