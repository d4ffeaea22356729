"""What the router and its helper say to each other, over a pair of pipes."""

import pickle
import struct
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from router.apis.base import Api
from router.prompts.call import Salting
from router.prompts.files import TemplateOptions

OPEN_SECS = 30
"""For opening one body and making its text, which cannot be skipped."""


class Describe(NamedTuple):
    """Answered with a ModelSpec, or with one line that says why there is none. A Draft may come first."""

    source: str
    options: TemplateOptions
    secs: float


class Draft(NamedTuple):
    """The definition's text, for the router to load while the helper checks it."""

    text: str


class Read(NamedTuple):
    """Answered with a refusal, or a Call that has the text.

    If its fallback is PENDING, two answers follow: whether a tokenizer had to be built, and the final Call.
    """

    api: Api
    headers: dict[bytes, bytes]
    salting: Salting | None
    max_body_bytes: int
    cache_bytes: int
    secs: float
    """For making the tokens. With 0 they are not made, and no more answers come."""


PENDING = "deadline"  # as it will stand if the final answer never comes


def send(pipe: IO[bytes], message: Any, *blobs: Sequence[bytes]) -> None:
    """Each blob is given in pieces. Blobs are not pickled, so they are copied without the GIL."""
    head = pickle.dumps((message, [sum(map(len, blob)) for blob in blobs]))
    pipe.writelines([struct.pack("<Q", len(head)), head])
    for blob in blobs:
        pipe.writelines(blob)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[Any, list[bytes]]:
    message, sizes = pickle.loads(_read(pipe, struct.unpack("<Q", _read(pipe, 8))[0]))
    return message, [_read(pipe, size) for size in sizes]


def _read(pipe: IO[bytes], size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data
