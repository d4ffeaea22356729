"""`kvroute doctor`."""

import asyncio
import logging
from typing import ClassVar

import msgspec
from pydantic import Field

from replica.command.errors import UsageError
from replica.command.logs import start_logging
from replica.command.options import Options, parse
from replica.command.urls import ServerUrl
from replica.launch.engine import local_url
from router.compat import translate
from router.doctor.findings import Report
from router.insight.asking import NoRouterError, ask
from router.up.options import UpOptions

MOST_SECS = 900.0
_NAMING_FLAGS = ("--worker-urls", "--config", "--service-discovery")


class _Own(Options, title=None):
    """Check a fleet end to end, and name the fix for each fault. Exits with 1 on a fault.

    With no flags it asks the router on this machine, with KVROUTE_ADMIN_KEY or --admin-key. It also
    takes every flag of `kvroute serve`: where --worker-urls, --service-discovery or --config name replicas,
    it checks those itself.
    """

    admin_url: ServerUrl | None = Field(
        None, description="ask the router with this admin port (default: --admin-host and --admin-port)"
    )
    as_json: bool = Field(False, description="print the report as JSON")
    strict: bool = Field(False, description="exit with 1 on a warning too")
    timeout_secs: float = Field(30, gt=0, le=600, description="for each test request to a replica")


class DoctorSettings(UpOptions, _Own):
    """The file of `kvroute up` names no replicas, but says where its router is."""

    positional = ()
    passed_on = None
    other_names: ClassVar = UpOptions.other_names | _Own.other_names

    @property
    def names_replicas(self) -> bool:
        return bool(self.worker_urls or self.service_discovery or self.service_discovery_dns)

    @property
    def router_url(self) -> str:
        return self.admin_url or local_url(self.admin_host, self.admin_port)


def main(argv: list[str], prog: str) -> int:
    if {"-h", "--help"} & set(argv):  # the router's flags would bury these few
        parse(_Own, ["--help"], prog)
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
    key = settings.admin_key.get_secret_value() if settings.admin_key else None
    query = {"timeout_secs": settings.timeout_secs}
    try:
        return ask(settings.router_url, "/doctor", Report, key=key, secs=MOST_SECS, query=query)
    except NoRouterError as error:
        if must_answer:
            raise UsageError(f"{error}, or --worker-urls the replicas") from None
        return None


def _examine_alone(settings: DoctorSettings) -> Report:
    from router.doctor.alone import examine
    from router.tenants.directory import Directory

    Directory(settings)  # a tenants file that would stop the router stops the check too
    if "log_level" in settings.model_fields_set:
        start_logging(settings)
    else:  # the report says all that the router's parts would log
        logging.disable(logging.WARNING)
    return asyncio.run(examine(settings, settings.timeout_secs))
