"""The `kvroute` command."""

import sys

from replica.command.dispatch import Command, dispatch

COMMANDS = {
    "up": Command("router.up.command", "start one vLLM replica per GPU, and the router in front of them"),
    "serve": Command("router.serve", "start the router alone, in front of replicas that already run"),
    "doctor": Command("router.doctor.command", "check a deployment, and name the fix for each fault"),
    "explain": Command("router.insight.explain", "show where a request would go, and why"),
}


def main() -> None:
    argv = sys.argv[1:]
    # vllm-router and sglang-router take their flags with no subcommand.
    if argv and argv[0].startswith("--") and argv[0] not in ("--help", "--version"):
        argv.insert(0, "serve")
    dispatch("kvroute", "A cache-aware router for fleets of vLLM replicas.", COMMANDS, argv)
