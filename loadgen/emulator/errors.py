"""Errors in vLLM's shape."""

from http import HTTPStatus
from typing import Any

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError"}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status) or _PHRASES.get(self.status, "Error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.status}}


def engine_failure(status: int = 500) -> ApiError:
    return ApiError(status, "The engine failed while it was serving this request.")
