"""Two routers, Redis and emulated replicas, with each part killed, frozen and restarted under load.

KVROUTE_CHAOS_SECS=900 makes it the long run, and KVROUTE_CHAOS_SEED picks another order of faults.
"""

import asyncio
import os
import random
import time
from collections import Counter
from urllib.parse import quote

import pytest

from tests.support.fleet import deployment

pytestmark = pytest.mark.integration

SECS = float(os.environ.get("KVROUTE_CHAOS_SECS", 0))
SEED = int(os.environ.get("KVROUTE_CHAOS_SEED", 1))


class Chaos:
    """Each fault lasts `secs` and then mends."""

    def __init__(self, deployed):
        self.deployed = deployed
        self.router_deaths = []

    async def kill_replica(self, replica, secs):
        await replica.restart(down_for=secs)

    async def crash_engine(self, replica, secs):
        replica.crash()
        await asyncio.sleep(secs)
        await replica.restart()

    def switch(name, value):
        async def fault(self, replica, secs):
            setattr(replica.faults, name, value)
            await asyncio.sleep(secs)
            replica.faults.clear()

        return fault

    async def freeze(self, process, secs):
        process.pause()
        await asyncio.sleep(min(secs, 5))
        process.resume()

    async def kill(self, process, secs):
        process.kill()
        await asyncio.sleep(secs)
        await asyncio.to_thread(process.start)

    async def kill_router(self, router, secs):
        self.deployed.serving.remove(router)
        self.router_deaths.append((router, time.monotonic()))
        await self.kill(router, secs)
        await self.deployed.ready(router)
        self.deployed.serving.append(router)

    ON_REPLICAS = (
        *(kill_replica, crash_engine, switch("freeze", True), switch("hang", True)),
        *(switch("refuse", 503), switch("abort_after", 3), switch("drop_batches", 5)),
    )

    def lanes(self):
        """Faults in different lanes overlap. At most two replicas and one router are down at a time."""
        deployed, on_processes = self.deployed, (Chaos.freeze, Chaos.kill)
        return [
            (deployed.replicas[::2], self.ON_REPLICAS),
            (deployed.replicas[1::2], self.ON_REPLICAS),
            (deployed.routers, (Chaos.freeze, Chaos.kill_router)),
            ([deployed.redis], on_processes),
            (deployed.publishers, on_processes),
        ]

    async def run_lane(self, parts, faults, rng):
        """Every fault at least once, and again until the time is up."""
        end = time.monotonic() + SECS
        while True:
            for fault in rng.sample(faults, len(faults)):
                await asyncio.sleep(rng.uniform(0.5, 2 if len(faults) > 2 else 6))
                await fault(self, rng.choice(parts), rng.uniform(0.5, 25 if SECS else 3))
            if time.monotonic() > end:
                return


@pytest.mark.timeout(SECS + 600)
async def test_no_request_is_lost_while_each_part_is_killed_frozen_and_restarted():
    async with deployment(8) as deployed:
        chaos = Chaos(deployed)
        async with deployed.load(users=16, seed=SEED):
            # Each lane has its own draws, so the faults do not depend on how fast the machine is.
            await asyncio.gather(
                *(chaos.run_lane(*lane, random.Random(f"{SEED} {n}")) for n, lane in enumerate(chaos.lanes()))
            )
        async with deployed.load(users=16, seed=-SEED):  # an idle engine shows no events to be exact about
            await asyncio.sleep(2)
        await deployed.settled()

        def lost_its_router(sent):
            return any(r is sent.router and sent.began <= at <= sent.ended for r, at in chaos.router_deaths)

        results = Counter("router killed" if lost_its_router(each) else each.result for each in deployed.sent)
        print(f"{len(deployed.sent)} requests: {dict(results)}")
        assert set(results) <= {"whole", "left", "cut", "router killed"}
        assert results["whole"] > 0.7 * len(deployed.sent)
        assert not any("Traceback" in process.log for process in (*deployed.routers, *deployed.publishers))


async def test_a_rolling_restart_of_everything_fails_no_request():
    async with deployment(3, "--shutdown-delay-secs", 3) as deployed:

        async def on_each_router(method, path, **options):
            for router in deployed.routers:
                async with deployed.http.request(method, router.admin_url + path, **options) as response:
                    assert response.status == 200

        async def all_up():
            return all([(await deployed.metrics(router))["replica_up"] == 3 for router in deployed.routers])

        async with deployed.load(users=12, seed=SEED, leaving=0):
            for replica, publisher in zip(deployed.replicas, deployed.publishers, strict=True):
                await on_each_router("DELETE", f"/workers/{quote(replica.url, safe='')}?wait=true")
                assert await asyncio.to_thread(publisher.stop) == 0
                await replica.restart(down_for=0.2)
                publisher.start()
                await on_each_router("POST", "/workers", json={"url": replica.url})
                await deployed.until(all_up)
            await asyncio.to_thread(deployed.redis.restart)
            for router in deployed.routers:
                router.popen.terminate()
                while (await deployed.get(router.url + "/readiness"))[0] == 200:
                    await asyncio.sleep(0.02)
                deployed.serving.remove(router)
                assert await asyncio.to_thread(router.popen.wait, 60) == 0
                router.start()
                await deployed.ready(router)
                deployed.serving.append(router)
        assert set(Counter(each.result for each in deployed.sent)) == {"whole"}
        await deployed.settled()
