"""Reads the YAML files that operators write."""

import re
from pathlib import Path
from typing import Any

import yaml

from replica.command.errors import UsageError

_UNSEEN = {"\t": "tabs", "\N{NO-BREAK SPACE}": "no-break spaces"}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:  # YAML would drop the first in silence
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> Any:
        if re.fullmatch(r"\$\{\w+\}", str(node.value)):  # it would be a key that anyone can guess
            raise yaml.MarkedYAMLError(
                problem=f"{node.value} is not filled in here; write its value", problem_mark=node.start_mark
            )
        return super().construct_scalar(node)


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: str(node.value))


def read_yaml(path: Path, *, as_text: bool = False) -> dict[Any, Any]:
    """`as_text` leaves scalars for a model to convert: YAML reads the key `0123` as 83, and `no` as false."""
    try:
        document = yaml.load(path.read_bytes(), _TextLoader if as_text else _Loader)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        unseen = [name for char, name in _UNSEEN.items() if mark and char in (mark.buffer or "")]
        hint = f"; the file has {' and '.join(unseen)}, where YAML wants plain spaces" if unseen else ""
        raise UsageError(f"{path}{line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    if document is not None and not isinstance(document, dict):
        raise UsageError(f"{path} should hold `key: value` lines")
    return document or {}
