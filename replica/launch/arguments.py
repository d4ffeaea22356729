"""Reads the user's arguments for vLLM as vLLM will, so that our defaults can give way to them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from replica.command.errors import UsageError
from replica.command.files import read_yaml

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    # vLLM takes any unambiguous beginning of a flag; these are the ones in common use.
    "--tensor-parallel": "--tensor-parallel-size",
    "--pipeline-parallel": "--pipeline-parallel-size",
}


class VllmArguments:
    """Understands `--flag=value`, `--flag_name`, `--flag.key value` and `--config FILE`."""

    def __init__(self, words: Sequence[str]) -> None:
        self._groups = _group(words)
        self._given = {flag: values for flag, values, _ in self._groups}
        if path := self.text("--config"):
            self._given = _from_file(Path(path)) | self._given

    def words(self, *, without: str = "") -> list[str]:
        """As the user wrote them, less one flag."""
        return [
            word for flag, _, words in self._groups if flag.partition(".")[0] != without for word in words
        ]

    def __contains__(self, flag: str) -> bool:
        """Whether the user has set it, in any way: `--no-flag` counts."""
        spellings = (flag, flag.replace("--", "--no-", 1))
        return any(given.partition(".")[0] in spellings for given in self._given)

    def on_command_line(self, flag: str) -> bool:
        return any(given == flag for given, _, _ in self._groups)

    def values(self, flag: str) -> list[str]:
        return self._given.get(flag, [])

    def text(self, flag: str) -> str | None:
        return next(iter(self.values(flag)), None)

    def api_keys(self) -> list[str]:
        """Those that the user has told vLLM to demand."""
        return self.values("--api-key") or [key for key in [os.environ.get("VLLM_API_KEY")] if key]

    def count(self, flag: str) -> int:
        """A degree of parallelism."""
        text = self.text(flag) if flag in self else "1"
        if not (text and text.isdecimal() and int(text) > 0):
            raise UsageError(f"{flag} takes a whole number above 0")
        return int(text)

    def json(self, flag: str) -> dict[str, Any]:
        if dotted := [given for given in self._given if given.startswith(f"{flag}.")]:
            return _nest({given.removeprefix(f"{flag}."): self.text(given) or "" for given in dotted})
        with suppress(ValueError):
            if isinstance(value := json.loads(self.text(flag) or "{}"), dict):
                return value
        raise UsageError(f"{flag} takes a JSON object")


def _group(words: Sequence[str]) -> list[tuple[str, list[str], list[str]]]:
    """Each flag's usual spelling, its values, and the words that said so."""
    groups: list[tuple[str, list[str], list[str]]] = []
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha():
            flag, equals, value = word.partition("=")
            groups.append((_spelling(flag), [value] if equals else [], [word]))
        elif groups:
            groups[-1][1].append(word)
            groups[-1][2].append(word)
        else:
            raise UsageError(f"expected a flag for vLLM after --, not {word!r}; the model goes before --")
    return groups


def _spelling(flag: str) -> str:
    name, dot, key = flag.partition(".")
    name = name.replace("_", "-")
    return _SHORT.get(name, name) + dot + key


def _from_file(path: Path) -> dict[str, list[str]]:
    given: dict[str, list[str]] = {}
    for key, value in read_yaml(path).items():
        flag = _spelling(f"--no-{key}" if value is False else f"--{key}")
        items = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
        given[flag] = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
    return given


def _nest(texts: dict[str, str]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, text in texts.items():
        *parents, key = path.split(".")
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = text
        with suppress(ValueError):
            node[key] = json.loads(text)
    return root
