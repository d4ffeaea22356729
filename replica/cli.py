"""The `kvroute-replica` command."""

import sys

from replica.command.dispatch import Command, dispatch

COMMANDS = {
    "serve": Command("replica.serve", "start vLLM, and publish what it caches to Redis"),
    "publish": Command("replica.publish", "publish what a running vLLM caches to Redis, as a sidecar"),
}


def main() -> None:
    dispatch("kvroute-replica", "What runs beside a vLLM replica.", COMMANDS, sys.argv[1:])
