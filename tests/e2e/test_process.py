"""The router as a process: its memory, its limits under a cap, TLS and what it logs."""

import asyncio
import json
import random
import ssl
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from statistics import median

import aiohttp
import psutil
import pytest

from router.http.upstream import Upstream
from tests.support.certificates import certificate
from tests.support.routers import Router
from tests.support.scripted import CHAT, ScriptedReplica, answer, chat, chunk, status
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.integration

SMALL_CACHE = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="500"} 1\n'


async def started(router, scheme="http", **options):
    async with aiohttp.ClientSession() as http:

        async def ready():
            with suppress(aiohttp.ClientError):
                return (await http.get(router.url.replace("http", scheme) + "/readiness", **options)).ok

        await eventually_async(ready, timeout=60)
    return psutil.Process(router.pid)


async def test_memory_is_flat_over_50_000_requests_with_errors_and_aborts():
    rng, replicas = random.Random(0), [await ScriptedReplica().start() for _ in range(2)]

    async def mostly_well(seen):
        for replica in replicas:
            replica.requests.clear()
        luck = rng.random()
        if b"leave" in seen.body:
            seen.start()
            seen.write(chunk())
            await seen.stall()
        elif luck < 0.002:
            seen.drop()
        else:
            await (status(rng.choice([400, 500, 503])) if luck < 0.03 else answer)(seen)

    for replica in replicas:
        replica.script, replica.metrics = mostly_well, SMALL_CACHE
    flags = ["--tokenizer", "none", "--misses-memory-size", "1MiB"]
    with Router([*flags, "--worker-urls", *(replica.url for replica in replicas)]) as router:
        process, upstream, results = await started(router), Upstream(router.url, 60), Counter()

        async def client(count):
            for _ in range(count):
                # Few enough prompts that the bounded caches are full before we measure.
                leaves, number = rng.random() < 0.01, rng.randrange(2000)
                body = chat(f"{number} " * 40, stream=number % 2 == 0, plan="leave" if leaves else "stay")
                try:
                    wait = 0.005 if leaves else 60
                    reply = await upstream.fetch(b"POST", CHAT.encode(), b"", wait, json.dumps(body).encode())
                    results[reply.status] += 1
                except TimeoutError:
                    results["left"] += 1

        await asyncio.gather(*(client(1000) for _ in range(20)))
        sizes = [process.memory_info().rss]
        for _ in range(6):
            await asyncio.gather(*(client(250) for _ in range(20)))
            sizes.append(process.memory_info().rss)
        assert results[200] > 45_000
        assert results["left"] > 250
        # A leak shows in every stretch. A table that fills, or a burst of buffers, shows in a few.
        growth = [after - before for before, after in pairwise(sizes)]
        print("bytes gained in each 5,000 requests:", growth)
        assert median(growth) < 5_000 * 50
        assert sum(growth) < 8 << 20
        assert "Traceback" not in router.log


async def test_a_first_replica_whose_name_cannot_be_looked_up_does_not_stop_it():
    replica = await ScriptedReplica().start()
    with Router(["--tokenizer", "none", "--worker-urls", "http://a..b:1", replica.url]) as router:
        await started(router)
        await eventually_async(lambda: "its host name is not valid" in router.log)
        assert "Traceback" not in router.log


async def test_a_flood_of_large_bodies_is_refused_rather_than_buffered():
    replica, body = await ScriptedReplica().start(), json.dumps(chat(padding="x" * 20_000_000)).encode()
    release = asyncio.Event()

    async def slowly(seen):
        seen.body = b""
        await release.wait()
        await answer(seen)

    replica.script = slowly
    with Router(
        ["--tokenizer", "none", "--max-buffered-size", "64MiB", "--worker-urls", replica.url]
    ) as router:
        process, upstream = await started(router), Upstream(router.url, 60)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (256 << 20),) * 2)
        flood = [
            asyncio.create_task(upstream.fetch(b"POST", CHAT.encode(), b"", 120, body)) for _ in range(40)
        ]
        await eventually_async(lambda: sum(task.done() for task in flood) + len(replica.requests) == 40, 90)
        release.set()
        assert {reply.status for reply in await asyncio.gather(*flood)} <= {200, 503}
        assert len(replica.requests) <= 3
        assert (await upstream.fetch(b"POST", CHAT.encode(), b"", 120, body)).status == 200


async def test_tls_on_both_sides_and_no_secret_in_logs_or_metrics(tmp_path):
    cert, key = certificate(tmp_path)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    server.load_cert_chain(cert, key)
    server.verify_mode = ssl.CERT_REQUIRED
    replica, trust = await ScriptedReplica().start(tls=server), ssl.create_default_context(cafile=cert)
    (tenants := tmp_path / "t.yaml").write_text(
        "{secret: hush-the-salt-secret, tenants: {a: {keys: [hush-key]}}}"
    )
    shown = [
        "--worker-cert-path",
        cert,
        "--worker-key-path",
        key,
        "--worker-urls",
        replica.url.replace("http", "https"),
    ]
    ours = ["--tls-cert-path", cert, "--tls-key-path", key, "--tenants-file", tenants, "--log-level", "debug"]
    with Router(
        ["--tokenizer", "none", "--worker-api-key", "hush-inner", "--worker-ca-path", cert, *ours, *shown]
    ) as router:
        await started(router, "https", ssl=trust)
        body = chat("hush prompt", cache_salt="hush-salt", padding="x" * 3_000_000, stream=True)
        async with aiohttp.ClientSession(headers={"x-api-key": "hush-key"}) as http:
            for script, expected in [(answer, 200), (status(500), 500)]:
                replica.script = script
                reply = await http.post(router.url.replace("http", "https") + CHAT, json=body, ssl=trust)
                assert (reply.status, bool(await reply.read())) == (expected, True)
            shown_to_operators = [
                await (await http.get(router.admin_url + path)).text() for path in ("/metrics", "/workers")
            ]
        salt = json.loads(replica.requests[0].body)["cache_salt"]
        assert '"status":500' in router.log
        assert not any("hush" in text or salt in text for text in (router.log, *shown_to_operators))
    with Router(["--tokenizer", "none", *shown]) as router:  # it trusts only the system's authorities
        await eventually_async(lambda: "certificate verify failed" in router.log, timeout=60)
