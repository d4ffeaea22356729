"""The faults that an emulated replica can be told to have."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, PrivateAttr

from replica.command.options import Options


class Break(NamedTuple):
    """How one reply is to go wrong, and after how many tokens."""

    how: Literal["die", "abort", "error"]
    after: int
    status: int


class FaultOptions(Options, title="faults"):
    refuse: int | None = Field(
        default=None, ge=400, le=599, title="STATUS", description="answer requests with this"
    )
    retry_after: int | None = Field(
        default=None, ge=0, title="SECS", description="send Retry-After with --refuse"
    )
    close_reused: bool = Field(
        default=False, description="close a reused connection as a request arrives on it"
    )
    die_after: int | None = Field(
        default=None, ge=0, title="TOKENS", description="cut a reply's connection there"
    )
    abort_after: int | None = Field(
        default=None,
        ge=0,
        title="TOKENS",
        description="abort a reply there, in the way that looks like success",
    )
    error_after: int | None = Field(
        default=None, ge=0, title="TOKENS", description="end a reply there with an error"
    )
    error_status: int = Field(
        default=500, ge=400, le=599, title="STATUS", description="the code of that error"
    )
    fault_count: int | None = Field(
        default=None, ge=0, title="N", description="the faults above strike only this many more requests"
    )
    hang: bool = Field(default=False, description="the engine stands still while /health says 200")
    freeze: bool = Field(default=False, description="nothing answers, as after SIGSTOP")
    slowdown: float = Field(
        default=1, gt=0, title="X", description="every step takes this many times as long"
    )
    poison: str | None = Field(
        default=None,
        min_length=1,
        title="TEXT",
        description="a request body with this in it kills the engine",
    )
    drop_batches: int = Field(
        default=0, ge=0, title="N", description="lose the next event batches; replay has them"
    )
    corrupt_batches: int = Field(
        default=0, ge=0, title="N", description="garble the next event batches for good"
    )


class Faults(FaultOptions):
    """One replica's switches. Assigning to one takes effect at once."""

    model_config = ConfigDict(validate_assignment=True)
    _on_change: Callable[[], None] | None = PrivateAttr(None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._on_change:
            self._on_change()

    def watch(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def clear(self) -> None:
        for name, default in FaultOptions():
            setattr(self, name, default)

    def strikes(self) -> bool:
        """Whether a fault that is switched on applies to one more request."""
        if self.fault_count:
            self.fault_count -= 1
            return True
        return self.fault_count is None

    def next_break(self) -> Break | None:
        for how, after in (("die", self.die_after), ("abort", self.abort_after), ("error", self.error_after)):
            if after is not None and self.strikes():
                return Break(how, after, self.error_status)  # type: ignore[arg-type]
        return None
