"""The `emulate` command."""

import asyncio
import json
import signal

import uvloop
from pydantic import Field

from loadgen.emulator.fleet import Emulator
from loadgen.emulator.options import EmulatorOptions
from replica.command.options import parse


class EmulateOptions(EmulatorOptions):
    """Serve modelled replicas that speak like vLLM, all in this process."""

    port: int = Field(
        default=8100, ge=0, le=65535, description="the first of consecutive ports; 0 takes free ones"
    )
    keep_requests: int = Field(default=0, ge=0)
    as_json: bool = Field(default=False, description="once ready, print the addresses as one JSON line")


def main(argv: list[str], prog: str) -> None:
    uvloop.run(_serve(parse(EmulateOptions, argv, prog)))


async def _serve(options: EmulateOptions) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Emulator(options) as emulator:
        print(_as_json(emulator) if options.as_json else _as_text(emulator), flush=True)
        await stop.wait()
        # Like vLLM, it does not wait for running requests: they end with an error.
        for replica in emulator.replicas:
            replica.crash()
        await asyncio.sleep(0.05)


def _as_json(emulator: Emulator) -> str:
    replicas = [
        {
            "url": replica.url,
            "events": [publisher.endpoint for publisher in replica.publishers],
            "replay": [publisher.replay_endpoint for publisher in replica.publishers],
        }
        for replica in emulator.replicas
    ]
    return json.dumps(
        {"model": emulator.model, "block_size": emulator.profile.block_size, "replicas": replicas}
    )


def _as_text(emulator: Emulator) -> str:
    lines = [f"Emulating {emulator.profile.name} as the model {emulator.model}. Ctrl-C stops it."]
    for replica in emulator.replicas:
        sockets = (f"  events {p.endpoint}  replay {p.replay_endpoint or 'off'}" for p in replica.publishers)
        lines.append(replica.url + "".join(sockets))
    return "\n".join(lines)
