"""Options that no client may pass to an engine."""

from typing import Annotated

import msgspec

from router.prompts.bodies.members import join, scan

Path = tuple[str, ...]

# It announces cached blocks again with no removal to match, which would corrupt the index.
REPORT_MODE = "kv_cache_report_mode"
PATHS: tuple[Path, ...] = (
    ("vllm_xargs", REPORT_MODE),
    ("sampling_params", "extra_args", REPORT_MODE),
    ("kv_transfer_params", "prompt_token_ids"),  # the engine would run these in place of the messages
)

# No value fits, so a decoder with these types fails on any occurrence, however it is spelled or shadowed.
_Absent = Annotated[str, msgspec.Meta(min_length=1, max_length=0)]


class ExtraArgs(msgspec.Struct, gc=False):
    kv_cache_report_mode: _Absent = ""


class TransferParams(msgspec.Struct, gc=False):
    prompt_token_ids: _Absent = ""


def strip(members: list[tuple[str, bytes]], paths: tuple[Path, ...] = PATHS) -> list[tuple[str, bytes]]:
    kept = []
    for key, value in members:
        if (key,) in paths:
            continue
        inner_paths = tuple(path[1:] for path in paths if path[0] == key)
        if inner_paths and value.startswith(b"{"):
            inner = scan(value)
            if (stripped := strip(inner, inner_paths)) != inner:
                value = join(stripped)
        kept.append((key, value))
    return kept
