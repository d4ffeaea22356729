"""The flags for explaining misses and for recording traffic."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ByteSize, DirectoryPath, Field

from replica.command.options import Options


def _new_file(path: Path) -> Path:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file in it, such as {path / 'trace.jsonl'}")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    return path


class InsightOptions(Options, title="insight"):
    misses_cpu_percent: float = Field(
        3, ge=0, le=100, description="of the router's CPU time, for finding why the cache missed"
    )
    misses_memory_size: ByteSize = Field(
        ByteSize(96 << 20), description="recent prompts kept to compare with, per model (default 96MiB)"
    )
    misses_show_text: bool = Field(False, description="let the admin port quote the prompts that it reports")
    record_trace: Annotated[Path, AfterValidator(_new_file)] | None = Field(
        None, title="FILE", description="record traffic, with no text, for kvroute-loadgen to replay"
    )
    record_folder: DirectoryPath | None = Field(
        None, description="for recordings started on the admin port (default: the working folder)"
    )
    record_max_size: ByteSize = Field(ByteSize(1 << 30), description="a recording ends here (default 1GiB)")
