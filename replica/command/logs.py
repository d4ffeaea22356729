"""Structured logs: `log.info("what happened", extra={...})` becomes one line of JSON, or of text."""

import logging
import sys
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from pydantic import Field, field_validator

from replica.command.options import Options

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_OURS = ("replica", "router", "loadgen")


class LogOptions(Options, title="logs"):
    log_level: Literal["debug", "info", "warn", "warning", "error", "critical"] = Field(
        "info", description="least level"
    )
    log_format: Literal["auto", "json", "text"] = Field("auto", description="auto is text on a terminal")

    @field_validator("log_level", mode="before")
    @classmethod
    def _in_any_case(cls, level: object) -> str:
        return str(level).lower()


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        when, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        if self._as_json:
            return _json({"time": when, "level": level, "message": record.getMessage(), **fields})
        pairs = "".join(f" {key}={_json(value)}" for key, value in fields.items())
        return f"{when.astimezone():%H:%M:%S} {level:<7} {record.getMessage()}{pairs}"


def _json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def start_logging(options: LogOptions) -> None:
    handler = logging.StreamHandler()
    as_json = options.log_format == "json" or (options.log_format == "auto" and not sys.stderr.isatty())
    handler.setFormatter(_Formatter(as_json))
    # Libraries stay at warning: below it they log URLs and payloads.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in _OURS:
        logging.getLogger(package).setLevel(options.log_level.upper())
