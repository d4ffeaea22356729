"""The types of flags that name policies."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from policies.rules import POLICIES
from replica.command.errors import suggest
from replica.command.options import split_commas


def _known(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"{name!r} is not a policy{suggest(name, POLICIES)}")
    return name


PolicyName = Annotated[str, AfterValidator(_known)]
PolicyNames = Annotated[
    list[PolicyName], BeforeValidator(split_commas), AfterValidator(lambda names: list(dict.fromkeys(names)))
]
