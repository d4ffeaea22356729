"""`kvroute up`: takes the ports, plans the replicas, and runs everything until told to stop."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from replica.command.logs import start_logging
from replica.command.options import parse
from replica.launch import ports
from replica.launch.child import private_folder
from replica.launch.engine import Engine, local_url
from replica.launch.engine_log import log_file
from replica.launch.lifetime import run_until_stopped
from replica.launch.plan import Plan, prepare
from replica.launch.publishing import keep_publishing
from replica.launch.supervisor import Supervisor
from router.up.keeper import Launch, RouterKeeper
from router.up.options import UpOptions, as_flags_and_environment, router_settings

log = logging.getLogger(__name__)


def main(argv: list[str], prog: str) -> int:
    options = parse(UpOptions, argv, prog)
    start_logging(options)
    with ExitStack() as stack:
        clients = stack.enter_context(ports.listen(options.host, options.port, "--port"))
        admin = stack.enter_context(ports.listen(options.admin_host, options.admin_port, "--admin-port"))
        plan = prepare(options, options.replicas)
        folder, key = stack.enter_context(private_folder()), _replica_key(options, plan)
        addresses = [stack.enter_context(ports.reserve()).getsockname() for _ in plan.gpu_groups]
        engines = [plan.engine(number, folder, address, key) for number, address in enumerate(addresses)]

        def launch(options: UpOptions) -> Launch:
            settings = router_settings(options, plan, engines)
            drain_secs = options.shutdown_delay_secs + options.shutdown_grace_period_secs + 10
            return Launch(*as_flags_and_environment(settings), drain_secs)

        router = RouterKeeper(clients, admin, launch(options), lambda: launch(parse(UpOptions, argv, prog)))
        replicas = _supervisors(engines, options, clients.getsockname()[1])
        redis_url = options.redis_url
        # They stop in this order, so a replica goes only once the router has drained.
        return run_until_stopped(
            [router.run(), _announce(plan.served_name, options, router, replicas, clients, admin)],
            [replica.run() for replica in replicas],
            [keep_publishing(engine, redis_url, options.redis_password) for engine in engines if redis_url],
            on_hangup=router.replace,
        )


def _replica_key(options: UpOptions, plan: Plan) -> str | None:
    """Where the router asks for keys, other users of the machine must not get round it."""
    if keys := plan.arguments.api_keys():
        return keys[0]
    if options.worker_api_key or options.worker_urls:
        return options.replica_key
    return secrets.token_urlsafe() if options.api_key or options.tenants_file else None


def _supervisors(engines: Sequence[Engine], options: UpOptions, port: int) -> list[Supervisor]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = options.log_dir or cache / "kvroute" / str(port)
    turns: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
    supervisors = []
    for number, engine in enumerate(engines):
        path = folder / f"replica-{number}.log"
        turn = turns[engine.gpus or number]
        supervisors.append(Supervisor(f"replica {number}", engine, options, log_file(path), str(path), turn))
    log.info("the replicas' logs are in %s", folder)
    return supervisors


async def _announce(
    model: str,
    options: UpOptions,
    router: RouterKeeper,
    replicas: Sequence[Supervisor],
    clients: socket.socket,
    admin: socket.socket,
) -> None:
    for event in (router.accepting, *(replica.has_served for replica in replicas)):
        await event.wait()
    url = local_url(options.host, clients.getsockname()[1], "https" if options.tls_cert_path else "http")
    admin_url = local_url(options.admin_host, admin.getsockname()[1])
    await _until_routable(admin_url, options, {replica.engine.url for replica in replicas})
    log.info("ready: %s is served at %s/v1, with admin and metrics at %s", model, url, admin_url)


async def _until_routable(admin_url: str, options: UpOptions, urls: set[str]) -> None:
    """The router learns of a replica at its next probe, a moment after we do."""
    headers = {"authorization": f"Bearer {options.admin_key.get_secret_value()}"} if options.admin_key else {}
    deadline = time.monotonic() + 30
    async with httpx.AsyncClient(trust_env=False, headers=headers) as client:
        while time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                workers = (await client.get(f"{admin_url}/workers")).raise_for_status().json()["workers"]
                healthy = {worker["url"] for worker in workers if worker["is_healthy"]}
                if urls <= healthy and (await client.get(f"{admin_url}/readiness")).is_success:
                    return
            await asyncio.sleep(0.1)
