"""Multipart uploads, read only as far as routing needs."""

from contextlib import suppress
from email.message import Message
from email.parser import BytesHeaderParser
from typing import NamedTuple

from router.prompts.bodies import unsafe
from router.prompts.bodies.members import join, scan
from router.prompts.call import UnsafeBodyError
from router.prompts.pace import Pace

_MOST_PARTS, _MOST_PARTS_ON_LOOP = 1024, 32
_MOST_HEADER_BYTES = 2048
_MOST_JSON_ON_LOOP = 1 << 14
_ODD_PARAMETER = (TypeError, ValueError)  # what `email` raises for `a*=x; a*0=y`, or for some charsets


class Form(NamedTuple):
    values: dict[str, bytes]
    edited: bytes | None
    """The body without its unsafe options, if it had any."""


def read_form(data: bytes, content_type: bytes, pace: Pace) -> Form | None:
    if b"boundary*" in content_type.lower():  # parsers, and Python's own releases, read this form differently
        raise UnsafeBodyError(400, "The form's boundary cannot be read.")
    header = Message()
    header["content-type"] = content_type.decode("latin-1")
    try:
        boundary = header.get_boundary()
    except _ODD_PARAMETER:
        raise UnsafeBodyError(400, "The form's boundary cannot be read.") from None
    if not boundary:
        return None
    delimiter = b"\r\n--" + boundary.encode("latin-1", "replace")
    parts = data.split(delimiter, _MOST_PARTS)
    if len(parts) > _MOST_PARTS:
        raise UnsafeBodyError(400, f"The form has more than {_MOST_PARTS} parts.")
    pace.limit(len(parts), _MOST_PARTS_ON_LOOP)
    values, edited = {}, False
    for index, part in enumerate(parts):
        head, gap, value = part.partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head[:_MOST_HEADER_BYTES].partition(b"\r\n")[2])
        with suppress(*_ODD_PARAMETER):
            values[str(headers.get_param("name", header="content-disposition"))] = value
        # vLLM reads `vllm_xargs` as JSON. Every field is checked, since a name can be spelled in many ways.
        if value.lstrip().startswith(b"{"):
            pace.limit(len(value), _MOST_JSON_ON_LOOP)
            with suppress(ValueError):
                members = scan(value.decode("latin-1").encode())
                if (kept := unsafe.strip(members, ((unsafe.REPORT_MODE,),))) != members:
                    parts[index], edited = head + gap + join(kept).decode().encode("latin-1"), True
    return Form(values, delimiter.join(parts) if edited else None)
