"""`kvroute-replica serve`, with real vLLM (a hybrid layout and no model), a real Redis and a router."""

import sys

import httpx
import pytest

from replica import cpu
from replica.command.errors import UsageError
from replica.serve import main
from tests.support.box import survivors
from tests.support.chats import client_for
from tests.support.processes import Process
from tests.support.routers import run_router
from tests.support.vllm import MODEL, START_SECS

KEY = "hush"


def test_a_replica_that_routers_could_not_find_is_refused():
    with pytest.raises(UsageError, match="needs --advertise-url"):
        main(["--host=0.0.0.0", "--redis-url=redis://127.0.0.1:1"], "serve")


@pytest.mark.vllm
def test_it_publishes_its_cache_and_finishes_its_streams_before_it_stops(redis_url, free_port):
    url = f"http://127.0.0.1:{free_port}"
    command = [
        sys.executable,
        "-m",
        "replica",
        "serve",
        "--cpu",
        "--port",
        free_port,
        "--redis-url",
        redis_url,
    ]
    env = {cpu.NO_MODEL: "10,0", cpu.LAYOUT: "mamba", "PYTHONDONTWRITEBYTECODE": "", "VLLM_API_KEY": KEY}
    with Process(command, env) as replica, client_for(url).with_options(api_key=KEY) as client:
        replica.wait_for_200(f"{url}/health", START_SECS)
        body = {
            "model": MODEL,
            "messages": [{"role": "user", "content": "Name the three longest rivers in Europe."}],
        }
        client.chat.completions.create(**body, max_tokens=1)
        cached = client.chat.completions.create(
            **body, max_tokens=1
        ).usage.prompt_tokens_details.cached_tokens
        assert cached > 0
        for key, status in ((KEY, 200), ("wrong", 401)):  # a path that vLLM itself leaves open
            call = {"json": body | {"max_tokens": 1}, "headers": {"authorization": f"Bearer {key}"}}
            assert httpx.post(f"{url}/invocations", **call, timeout=60, trust_env=False).status_code == status

        with run_router("--worker-urls", url, "--redis-url", redis_url, "--worker-api-key", KEY) as router:
            admin = httpx.Client(base_url=router.admin_url, timeout=30, trust_env=False)

            def knows_it_from_redis():
                (target,) = admin.get("/workers").json()["workers"][0]["targets"]
                assert (target["events"]["kind"], target["hybrid"]) == ("redis", True)
                return admin.post("/explain", json=body).json()["replicas"][0]["cached_tokens"] == cached

            with admin:
                router.wait_until(knows_it_from_redis)

        stream = client.chat.completions.create(**body, max_tokens=300, stream=True)
        next(stream)
        replica.popen.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert replica.popen.wait(120) == 0
        assert survivors(replica.pid) == []
