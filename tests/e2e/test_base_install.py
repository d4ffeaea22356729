"""The commands as `pip install .` leaves them, with no vLLM, torch or development tools."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.chats import client_for
from tests.support.ports import free_port
from tests.support.processes import Process
from tests.support.vllm import MODEL

pytestmark = pytest.mark.integration

BIN = Path(__file__).parents[2] / ".tools/base/bin"
MESSAGES = [{"role": "user", "content": "Name the 12 longest rivers in Europe. " * 20}]


def run(program, *words):
    done = subprocess.run([BIN / program, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_has_no_engine():
    names = {each["name"] for each in json.loads(run("python", "-m", "pip", "list", "--format=json"))}
    assert names & {"kvroute", "vllm", "torch", "transformers"} == {"kvroute"}


def test_it_routes_by_exact_tokens_and_replays_text(tmp_path):
    replica, port, admin = free_port(), free_port(), free_port()
    emulate = [BIN / "kvroute-loadgen", "emulate", "--replicas=1", "--instant", "--block-size=16"]
    serve = [BIN / "kvroute", "serve", "--port", port, "--admin-port", admin]
    (trace := tmp_path / "body.json").write_text(json.dumps({"messages": MESSAGES, "max_tokens": 2}))
    with (
        Process([*emulate, "--port", replica, "--tokenizer", MODEL]),
        Process([*serve, "--worker-urls", f"http://127.0.0.1:{replica}"]) as router,
        client_for(url := f"http://127.0.0.1:{port}") as client,
    ):
        router.wait_for_200(f"{url}/readiness")
        usage = client.chat.completions.create(model=MODEL, messages=MESSAGES, max_tokens=1).usage
        route = json.loads(run("kvroute", "explain", trace, "--admin-port", admin, "--json"))
        assert (route["exact_tokens"], route["prompt_tokens"]) == (True, usage.prompt_tokens)
        assert route["replicas"][0]["cached_tokens"] > 0
        played = run("kvroute-loadgen", "run", "--url", url, "--trace", trace, "--tokenizer", MODEL, "--json")
        assert json.loads(played)["tokens"]["prompt"] == usage.prompt_tokens
