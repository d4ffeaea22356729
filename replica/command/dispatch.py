"""Runs one subcommand. Only its own module is imported, so that `--help` is instant."""

import os
import sys
from importlib import import_module
from typing import NamedTuple, NoReturn

from replica.command.errors import UsageError, suggest


class Command(NamedTuple):
    module: str
    """Has `main(argv: list[str], prog: str) -> int | None`."""
    summary: str


def dispatch(prog: str, about: str, commands: dict[str, Command], argv: list[str]) -> NoReturn:
    name = argv[0] if argv else "--help"
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        if name in ("-h", "--help", "help"):
            rows = "".join(f"\n  {word:<10}{command.summary}" for word, command in commands.items())
            print(f"usage: {prog} COMMAND [--help] ...\n\n{about}\n\ncommands:{rows}")
            sys.exit(0)
        if name == "--version":
            print(prog, import_module("importlib.metadata").version("kvroute"))
            sys.exit(0)
        if name not in commands:
            raise UsageError(f"{name!r} is not a command{suggest(name, commands)}")
        status = import_module(commands[name].module).main(argv[1:], f"{prog} {name}")
        sys.stdout.flush()
        sys.exit(status)
    except UsageError as error:
        print(f"{prog}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # `| head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
