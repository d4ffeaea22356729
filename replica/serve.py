"""`kvroute-replica serve`: one vLLM replica with its publisher, for routers that run elsewhere."""

from typing import Self

from pydantic import Field, NonNegativeInt, SecretStr, model_validator

from replica.command.logs import LogOptions, start_logging
from replica.command.options import parse
from replica.command.urls import ServerUrl
from replica.launch import ports
from replica.launch.child import private_folder
from replica.launch.lifetime import run_until_stopped
from replica.launch.plan import EngineOptions, prepare
from replica.launch.publishing import keep_publishing
from replica.launch.supervisor import Supervisor
from replica.store.connection import RedisUrl


class ServeOptions(LogOptions, EngineOptions):
    """Starts vLLM with prefix caching and events, keeps it running, and keeps its block keys in Redis."""

    configurable = True

    host: str = Field("127.0.0.1", description="address for vLLM")
    port: int = Field(8000, ge=1, le=65535, description="its port")
    advertise_url: ServerUrl | None = Field(None, description="what routers call it (default: host and port)")
    redis_url: RedisUrl | None = Field(
        None,
        repr=False,
        description="where to publish; without it, only a router on this machine gets events",
    )
    redis_password: SecretStr | None = Field(None, description="better given as KVROUTE_REDIS_PASSWORD")
    shutdown_grace_period_secs: NonNegativeInt = Field(
        180, description="on SIGTERM, let requests finish for this long"
    )

    @model_validator(mode="after")
    def _can_be_found(self) -> Self:
        if self.redis_url and self.host in ("0.0.0.0", "::") and not self.advertise_url:
            raise ValueError(
                f"--host {self.host} needs --advertise-url: the URL in the routers' --worker-urls"
            )
        return self


def main(argv: list[str], prog: str) -> int:
    options = parse(ServeOptions, argv, prog)
    start_logging(options)
    # vLLM binds with SO_REUSEPORT, and so would silently share a port with another vLLM.
    ports.listen(options.host, options.port, "--port").close()
    plan = prepare(options, replicas=1, has_neighbours=True)
    with private_folder() as folder:
        address = (options.host, options.port)
        engine = plan.engine(0, folder, address, drain_secs=options.shutdown_grace_period_secs)
        supervisor = Supervisor("vLLM", engine, options, _echo, "above")
        publishers = []
        if options.redis_url:
            publishers = [
                keep_publishing(engine, options.redis_url, options.redis_password, options.advertise_url)
            ]
        return run_until_stopped([supervisor.run()], publishers)


def _echo(line: str) -> None:
    print(line, end="", flush=True)
