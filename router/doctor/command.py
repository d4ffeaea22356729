"""`kvroute doctor`."""

import asyncio
import logging
from typing import ClassVar

import httpx
import msgspec
from pydantic import Field

from replica.command.errors import UsageError
from replica.command.logs import start_logging
from replica.command.options import Options, parse
from replica.command.urls import ServerUrl
from router.compat import translate
from router.doctor.findings import Report
from router.settings import Settings

CONNECT_SECS = 5.0
MOST_SECS = 900.0
_NAMING_FLAGS = ("--worker-urls", "--config", "--service-discovery")


class _Own(Options, title="doctor"):
    admin_url: ServerUrl | None = Field(
        None, description="ask the router with this admin port (default: --admin-host and --admin-port)"
    )
    as_json: bool = Field(False, description="print the report as JSON")
    strict: bool = Field(False, description="exit with 1 on a warning too")
    timeout_secs: float = Field(30, gt=0, le=600, description="for each test request to a replica")


class DoctorSettings(Settings, _Own):
    """Check a fleet end to end, and name the fix for each fault. With no flags it asks the router on this
    machine. Given a router's own flags or --config, it checks those replicas itself. Exits with 1 on a fault.
    """

    other_names: ClassVar = Settings.other_names | {"as_json": ("--json",)}

    @property
    def names_replicas(self) -> bool:
        return bool(self.worker_urls or self.service_discovery or self.service_discovery_dns)

    @property
    def router_url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.admin_host, self.admin_host)
        return self.admin_url or f"http://{f'[{host}]' if ':' in host else host}:{self.admin_port}"


def main(argv: list[str], prog: str) -> int:
    settings = parse(DoctorSettings, translate(argv)[0], prog)
    may_go_alone = settings.names_replicas and settings.admin_url is None
    # In a router's container its variables name the replicas too, and there the router knows more.
    goes_alone = may_go_alone and any(word.startswith(_NAMING_FLAGS) for word in argv)
    report = None if goes_alone else _ask_router(settings, must_answer=not may_go_alone)
    subject = f"through the router at {settings.router_url}" if report else "checked from here"
    report = report or _examine_alone(settings)
    if settings.as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        from router.doctor.printing import show

        show(report, subject)
    return int(not report.ok or (settings.strict and any(c.status == "warning" for c in report.checks)))


def _ask_router(settings: DoctorSettings, *, must_answer: bool) -> Report | None:
    url, key = settings.router_url, settings.admin_key
    try:
        reply = httpx.post(
            f"{url}/doctor",
            params={"timeout_secs": settings.timeout_secs},
            headers={"authorization": f"Bearer {key.get_secret_value()}"} if key else {},
            timeout=httpx.Timeout(MOST_SECS, connect=CONNECT_SECS),
            trust_env=False,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if not must_answer and isinstance(error, httpx.ConnectError):
            return None
        raise UsageError(
            f"no router answers at {url} ({str(error) or 'timed out'}); "
            "name its admin port with --admin-url, or the replicas with --worker-urls"
        ) from None
    if reply.status_code == 401:
        raise UsageError(f"the router at {url} wants its admin key: set KVROUTE_ADMIN_KEY or --admin-key")
    try:
        if reply.is_success:
            return msgspec.json.decode(reply.content, type=Report)
        raise UsageError(f"the router at {url} says: {reply.json()['error']['message']}")
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        raise UsageError(f"{url} is not a router's admin port, which is 29000 by default") from None


def _examine_alone(settings: DoctorSettings) -> Report:
    from router.doctor.alone import examine

    if "log_level" in settings.model_fields_set:
        start_logging(settings)
    else:  # the report says all that the router's parts would log
        logging.disable(logging.WARNING)
    return asyncio.run(examine(settings, settings.timeout_secs))
