"""The router's own refusals."""

from typing import Self

from policies.jobs import Reason, Refusal


class RefusedError(Exception):
    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after

    @classmethod
    def poison(cls) -> Self:
        # Not a 5xx, which clients would retry.
        return cls(422, "Several engines died while running this request, so it will not be sent to more.")


_REFUSALS = {
    Reason.NO_TARGET: (503, "No replica is available for this request."),
    Reason.OVERLOADED: (429, "The replicas are overloaded and could not start this request in time."),
    Reason.QUEUE_FULL: (429, "The replicas are overloaded and the router's queue is full."),
}


def refusal_error(refusal: Refusal) -> RefusedError:
    return RefusedError(*_REFUSALS[refusal.reason], retry_after=refusal.retry_after)
