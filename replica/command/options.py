"""Fills a pydantic model from flags, then `KVROUTE_*` variables, then a YAML file, in that rank."""

import argparse
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, TypeAliasType, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from replica.command.errors import UsageError, suggest
from replica.command.files import read_yaml

_PREFIX = "KVROUTE_"
_SHARED_VARIABLES = ("worker_url", "worker_urls")
"""A router and a publisher may have one environment."""


class Options(BaseModel):
    """Each field is a flag. Its `description` is the help, and its `title` the placeholder."""

    model_config = ConfigDict(
        extra="forbid", defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    positional: ClassVar[tuple[str, ...]] = ()
    """Fields given without a flag."""
    passed_on: ClassVar[str | None] = None
    """The list field that takes everything after `--`."""
    other_names: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Further flags for a field."""
    configurable: ClassVar[bool] = False
    """Whether variables and `--config FILE` apply as well."""


def flag(name: str) -> str:
    """A field cannot be called `json`, so `as_json` stands for it."""
    return "--" + name.removeprefix("as_").replace("_", "-")


def variable(name: str) -> str:
    return _PREFIX + name.upper()


def split_commas(value: object) -> object:
    """A `BeforeValidator` for a list whose items may also be joined by commas."""
    if not isinstance(value, list):
        return value
    return [part.strip() for each in value for part in str(each).split(",") if part.strip()]


def parse[OptionsT: Options](model: type[OptionsT], argv: Sequence[str], prog: str) -> OptionsT:
    given = _from_flags(model, list(argv), prog)
    sources = [
        (name, value, name.upper() if name in model.positional else flag(name))
        for name, value in given.items()
    ]
    if model.configurable:
        path = given.get("config") or os.environ.get(variable("config"))
        sources = [
            *(_from_file(model, Path(_expanded(path))) if path else ()),
            *_from_environment(model),
            *sources,
        ]
    values = {
        name: _expanded(value) if _is_path(model.model_fields[name]) else value
        for name, value, _ in sources
        if name != "config"
    }
    if model.configurable:
        _refuse_misspelt_variables(model, values)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise UsageError(describe(error.errors()[0], model, {name: at for name, _, at in sources})) from None


def describe(error: ErrorDetails, model: type[BaseModel], origins: dict[str, str]) -> str:
    """One line about a validation error. `origins` says where each top-level value came from."""
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name, *inner = error["loc"]
    where = origins.get(str(name), flag(str(name))) + "".join(
        f".{part}" for part in inner if isinstance(part, str)
    )
    if error["type"] == "missing":
        return f"{where} is required"
    if error["type"] == "extra_forbidden":
        return f"{where} is not a setting{suggest(str(error['loc'][-1]), _keys_beside(model, error['loc']))}"
    if error["type"] == "literal_error":
        choices = re.split(r", | or ", error["ctx"]["expected"].replace("'", ""))
        given = str(error["input"])
        return f"{where}: {given!r} is not one of {', '.join(choices)}{suggest(given, choices)}"
    return f"{where}: {message[0].lower()}{message[1:]}"


def _keys_beside(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        if part in model.model_fields:
            inner = _types(model.model_fields[str(part)].annotation, deep=True)
            model = next((t for t in inner if isinstance(t, type) and issubclass(t, BaseModel)), model)
    return list(model.model_fields)


def _types(annotation: Any, *, deep: bool = False) -> Iterator[Any]:
    """The alternatives in an annotation and, if `deep`, what they contain."""
    origin = get_origin(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _types(annotation.__value__, deep=deep)
    elif origin in (Union, Annotated) or (deep and origin in (list, dict)):
        for argument in get_args(annotation):
            yield from _types(argument, deep=deep)
    else:
        yield annotation


def _is_list(field: FieldInfo) -> bool:
    return any(get_origin(t) is list for t in _types(field.annotation))


def _is_path(field: FieldInfo) -> bool:
    return Path in _types(field.annotation, deep=True)


def _is_keys(field: FieldInfo) -> bool:
    """An empty value, as `$UNSET` leaves, must not mean that no key is needed."""
    return _is_list(field) and SecretStr in _types(field.annotation, deep=True)


def _expanded(value: Any) -> Any:
    """No shell has seen the `~` in a file, or after `--flag=`."""
    if isinstance(value, list):
        return list(map(_expanded, value))
    return os.path.expanduser(value) if isinstance(value, str) else value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _from_flags(model: type[Options], argv: list[str], prog: str) -> dict[str, Any]:
    passed_on = {}
    if model.passed_on and "--" in argv:
        split = argv.index("--")
        argv, passed_on = argv[:split], {model.passed_on: argv[split + 1 :]}
    parser = _Parser(prog, description=model.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    words = [
        (model.model_fields[name].title or name.upper(), model.model_fields[name])
        for name in model.positional
    ]
    usage = [word if field.is_required() else f"[{word}]" for word, field in words]
    parser.usage = " ".join([prog, *usage, "[options]", *(["[-- ARGS]"] if model.passed_on else [])])
    if model.configurable:
        parser.add_argument("--config", metavar="FILE", help="a YAML file of these settings")
    _add_fields(parser, model)
    given, unknown = parser.parse_known_args(argv)
    if wrong := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        flags = [
            flag(name) for name in model.model_fields if name not in (*model.positional, model.passed_on)
        ]
        flags += ["--config"] if model.configurable else []
        if model.passed_on and not get_close_matches(wrong, flags, cutoff=0.8):
            passed = model.model_fields[model.passed_on].description
            raise UsageError(f"{wrong} is not one of our flags; put it after --, with the {passed}")
        raise UsageError(f"{wrong} is not a flag{suggest(wrong, flags)}")
    if unknown:
        raise UsageError(f"unexpected argument {unknown[0]!r}")
    return vars(given) | passed_on


def _add_fields(parser: argparse.ArgumentParser, model: type[Options]) -> None:
    """Fields are listed under the title of the base class that declares them."""
    sections: dict[str | None, Any] = {None: parser}
    for name, field in model.model_fields.items():
        if name == model.passed_on:
            parser.epilog = f"After --: {field.description}"
            continue
        owner = next(base for base in reversed(model.__mro__) if name in getattr(base, "model_fields", ()))
        title = owner.model_config.get("title")  # type: ignore[attr-defined]
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        metavar = field.title or name.rpartition("_")[2].upper()
        text = _help(field, positional=name in model.positional)
        names = dict.fromkeys((flag(name), *model.other_names.get(name, ())))
        if name in model.positional:
            count = "*" if _is_list(field) else None if field.is_required() else "?"
            sections[title].add_argument(name, nargs=count, metavar=metavar, help=text)
        elif bool in _types(field.annotation):
            action = "store_true" if field.default is False else argparse.BooleanOptionalAction
            sections[title].add_argument(*names, dest=name, action=action, help=text)
        elif _is_list(field):
            count = "+" if _is_keys(field) else "*"
            sections[title].add_argument(
                *names, dest=name, nargs=count, action="extend", metavar=metavar, help=text
            )
        else:
            sections[title].add_argument(*names, dest=name, metavar=metavar, help=text)


def _help(field: FieldInfo, *, positional: bool) -> str:
    if field.description is None:
        return argparse.SUPPRESS
    text = field.description
    if choices := [c for t in _types(field.annotation) if get_origin(t) is Literal for c in get_args(t)]:
        text += f": {', '.join(choices)}"
    if type(field.default) in (str, int, float) and field.default != "":
        text += (
            f" (default {field.default:g})"
            if isinstance(field.default, float)
            else f" (default {field.default})"
        )
    elif field.default is True:
        text += " (default on)"
    elif field.is_required() and not positional:
        text += " (required)"
    return text.replace("%", "%%")


def _as_list(text: str) -> list[str]:
    """A JSON array, or words. URLs may also be joined by commas."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return items
    return re.split(r",?\s+|,(?=https?://)", text.strip())


def _from_environment(model: type[Options]) -> Iterator[tuple[str, Any, str]]:
    for name, field in model.model_fields.items():
        value = os.environ.get(variable(name))
        # Kubernetes gives every pod beside a Service named kvroute `KVROUTE_PORT=tcp://ADDRESS:PORT`.
        if value is None or (name.endswith("port") and value.startswith("tcp://")):
            continue
        if value or _is_keys(field):
            yield name, _as_list(value) if _is_list(field) else value, variable(name)


def _refuse_misspelt_variables(model: type[Options], values: dict[str, Any]) -> None:
    """Other commands have variables too, so only one that is very like a missing setting is wrong."""
    ours = {*model.model_fields, *_SHARED_VARIABLES}
    missing = [name.upper() for name in model.model_fields if name not in values]
    for given in os.environ:
        name = given.removeprefix(_PREFIX)
        if name != given and not (name.isupper() and name.lower() in ours):
            for meant in get_close_matches(name.upper(), missing, n=1, cutoff=0.9):
                raise UsageError(f"{given} is not a setting; did you mean {variable(meant)}?")


def _from_file(model: type[Options], path: Path) -> Iterator[tuple[str, Any, str]]:
    for key, value in read_yaml(path, as_text=True).items():
        name = str(key).replace("-", "_")
        field = model.model_fields.get(name)
        if field is None:
            raise UsageError(f"{path}: {key} is not a setting{suggest(name, model.model_fields)}")
        if value is None and _is_keys(field):
            value = ""
        if isinstance(value, str) and _is_list(field):
            value = _as_list(value)
        if get_origin(field.annotation) is dict:  # it has no model to give its values their types
            value = read_yaml(path)[key]
        if value is not None:
            yield name, value, f"{path}: {key}"
