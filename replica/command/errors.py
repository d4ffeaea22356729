"""Errors that a user can fix: one line, and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Its message names the cause, and is all that the user sees."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest valid one."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"; did you mean {nearest[0]}?" if nearest else ""
