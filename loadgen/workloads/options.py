"""The flags that choose a workload, shared by every command that plays one."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Self

from pydantic import Field, field_validator, model_validator

from loadgen.workloads.base import Request, Traffic, Workload
from loadgen.workloads.builtin import BUILTINS
from loadgen.workloads.loops import Poisson, Replay, Sessions, Users, Workers
from loadgen.workloads.pieces import Encode, scaled
from loadgen.workloads.spool import Spool
from loadgen.workloads.tokenizer import load_tokenizer
from loadgen.workloads.traces.base import Recording, Settings, Trace
from loadgen.workloads.traces.formats import read_trace
from loadgen.workloads.traces.playlist import Playlist
from replica.command.errors import UsageError, suggest
from replica.command.options import Options

DEFAULT_WORKLOAD = "chat"
_TRACE_USERS = 16
_TRACE_TURN_GAP = 30.0
_RECORDINGS_PER_SEED = 97
_MOST_TRIES = 1000


class WorkloadOptions(Options, title="workload"):
    workload: str | None = Field(None, title="NAME", description=f"built in: {', '.join(BUILTINS)}")
    trace: Path | None = Field(
        None,
        title="FILE",
        description="Mooncake, Claude Code, RAGPulse, mini-swe-agent, ShareGPT or OpenAI request bodies",
    )
    rate: float | None = Field(None, gt=0, description="open loop: requests per second")
    users: int | None = Field(None, gt=0, le=100_000, description="closed loop: users, who await each reply")
    requests: int | None = Field(None, gt=0, title="N", description="send this many at most")
    duration: float | None = Field(None, gt=0, title="SECS", description="start no request after this long")
    skip: int = Field(0, ge=0, title="N", description="leave out a trace's first requests, or sessions")
    seed: int = Field(0, ge=0, description="another seed gives other traffic of the same kind")
    max_context: int | None = Field(
        None, gt=1, title="TOKENS", description="leave out requests whose prompt and output reach this"
    )
    length_scale: float = Field(1, gt=0, le=100, title="X", description="multiply every length")
    pause_scale: float = Field(1, ge=0, title="X", description="multiply every user's pauses")
    max_pause: float = Field(60, ge=0, title="SECS", description="then cut pauses to this")
    common_prefix: int = Field(
        12_288, ge=0, title="TOKENS", description="the start that all Claude Code recordings share"
    )
    trace_block_size: int = Field(
        512, gt=0, title="TOKENS", description="tokens per hash id, where Mooncake rows do not say"
    )
    trace_model: str | None = Field(
        None, title="NAME", description="of a recording of several, the one to play"
    )
    tokenizer: str | None = Field(
        None, title="NAME_OR_FOLDER", description="counts real text; without one, 4 bytes are a token"
    )

    @field_validator("workload")
    @classmethod
    def _is_built_in(cls, name: str | None) -> str | None:
        if name is not None and name not in BUILTINS:
            raise ValueError(f"{name!r} is not one of {', '.join(BUILTINS)}{suggest(name, BUILTINS)}")
        return name

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.workload and self.trace:
            raise ValueError("give --workload or --trace, not both")
        if self.rate and self.users:
            raise ValueError("give --rate (open loop) or --users (closed loop), not both")
        return self

    def encode(self) -> Encode | None:
        return load_tokenizer(self.tokenizer) if self.tokenizer else None


def open_traffic(options: WorkloadOptions, *, keep: bool = False, read_ahead: bool = False) -> Traffic:
    """A trace is parsed once, into a temporary file or, with `keep`, into memory, which replays faster.

    A file of sessions is read as users come to it, unless `read_ahead`: a live run has no time for that.
    """
    if options.trace is None:
        return _builtin(options.workload or DEFAULT_WORKLOAD, options)
    settings = Settings(
        block_size=options.trace_block_size,
        common_prefix=options.common_prefix,
        longest=(options.max_context or math.inf) / options.length_scale,
        encode=options.encode(),
        model=options.trace_model,
    )
    trace = read_trace(options.trace, settings)
    if options.trace_model and not trace.model:
        raise UsageError(f"--trace-model is for the router's recordings, and {options.trace} is not one")
    if trace.timed:
        return _timed(options.trace, trace, options, keep)
    return _recorded(options.trace, trace, options, keep, read_ahead)


def _fitted(requests: Iterable[Request], options: WorkloadOptions) -> Iterator[Request]:
    for request in requests:
        request = scaled(request, options.length_scale)
        if not options.max_context or request.prompt_tokens + request.output_tokens < options.max_context:
            yield request


def _session(requests: Iterable[Request], options: WorkloadOptions) -> list[Request]:
    fitted = _fitted(requests, options)
    return [replace(r, time=min(r.time * options.pause_scale, options.max_pause)) for r in fitted]


def _nothing_left(name: object, options: WorkloadOptions) -> UsageError:
    given = {
        "--skip": options.skip,
        "--max-context": options.max_context,
        "--trace-model": options.trace_model,
    }
    flags = " and ".join(flag for flag in given if given[flag])
    return UsageError(f"{name} has no requests left after {flags}" if flags else f"{name} holds no requests")


def _builtin(name: str, options: WorkloadOptions) -> Traffic:
    kind = BUILTINS[name]

    def sessions(number: int) -> list[Request]:
        random = Random(f"{name} {options.seed} {number}")
        for _ in range(_MOST_TRIES):
            if session := _session(kind.session(random), options):
                return session
        raise UsageError(f"{name} has no request under {options.max_context} tokens; try --length-scale")

    sessions(0)
    closed = bool(options.users) or (kind.closed and not options.rate)
    limit = options.requests or (None if options.duration else kind.requests)
    build = _player(sessions, options, closed, limit, kind.turn_gap, kind.ramp)
    load = (options.users or kind.users) if closed else (options.rate or kind.rate)
    return Traffic(name, closed, load, build, limit, options.duration or math.inf)


def _recorded(path: Path, trace: Trace, options: WorkloadOptions, keep: bool, read_ahead: bool) -> Traffic:
    """Sessions with no common clock. Each plays once, or round and round until `--duration`."""
    recordings = (Recording(_session(r.requests, options), r.common) for r in trace.recordings)
    playlist = Playlist(recordings, options.skip, Spool(keep), repeat=options.duration is not None)
    if playlist.is_empty():
        raise _nothing_left(path, options)
    offset, size = options.seed * _RECORDINGS_PER_SEED, options.requests
    if read_ahead:
        at_once = math.ceil(options.rate * _TRACE_TURN_GAP) if options.rate else options.users or _TRACE_USERS
        total = playlist.read_ahead(offset + 2 * at_once, options.requests or math.inf)
        size = size if options.duration else min(total, size or total)

    def sessions(number: int) -> list[Request] | None:
        return playlist.session(number, offset)

    closed = not options.rate
    build = _player(sessions, options, closed, options.requests, _TRACE_TURN_GAP, trace.ramp)
    load = options.rate or options.users or _TRACE_USERS
    return Traffic(path.name, closed, load, build, size, options.duration or math.inf)


def _player(
    sessions: Sessions, options: WorkloadOptions, closed: bool, limit: int | None, gap: float, ramp: float
) -> Callable[[float], Workload]:
    until = options.duration or math.inf
    ramp = min(ramp * options.pause_scale, options.max_pause, until / 4)
    if closed:
        return lambda users: Users(sessions, max(1, round(users)), limit, until, ramp, options.seed)
    return lambda rate: Poisson(sessions, rate, gap * options.pause_scale, limit, until, options.seed)


def _timed(path: Path, trace: Trace, options: WorkloadOptions, keep: bool) -> Traffic:
    spool = Spool(keep)
    for request in _fitted((r for recording in trace.recordings for r in recording.requests), options):
        spool.add(request.time, Recording([request]))
    count, start, end = spool.span(options.skip, options.requests)
    if not count:
        raise _nothing_left(path, options)

    def recorded() -> Iterator[Request]:
        return (recording.requests[0] for recording in spool.in_order(options.skip, options.requests))

    until = options.duration or math.inf
    if options.rate and end == start and count > 1:
        raise UsageError(f"{path}: every request has the same timestamp, so --rate cannot apply; try --users")
    own = count / ((end - start) or 1)

    def build(load: float) -> Workload:
        if options.users:
            return Workers(recorded, max(1, round(load)), until)
        return Replay(recorded, start, own / load, until)

    closed, load = bool(options.users), options.users or options.rate or own
    return Traffic(path.name, closed, load, build, count, until, closed or end > start, trace.model)
