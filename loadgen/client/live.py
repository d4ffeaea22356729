"""One live run from start to end: probe the server, play the workload, and say what to make of it."""

import asyncio
import secrets
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rich.markup import escape
from rich.progress import Progress

from loadgen.client.connection import OUT_OF_SOCKETS, TOO_LONG, open_session
from loadgen.client.driver import Driver
from loadgen.client.identity import Identities
from loadgen.client.options import ClientOptions
from loadgen.client.probe import Server, is_emulated, probe
from loadgen.client.prompts import PromptWriter
from loadgen.report.runs import Run
from loadgen.report.summary import Kind, Targets, summarize
from loadgen.report.table import errors
from loadgen.workloads.base import Traffic
from loadgen.workloads.pieces import Encode
from replica.command.errors import UsageError

_REFRESH_SECS = 0.25


@dataclass
class LiveTest:
    """What the runs of one command have in common."""

    traffic: Traffic
    options: ClientOptions
    targets: Targets
    warmup: float
    progress: Progress
    encode: Encode | None = None
    runs: list[Run] = field(default_factory=list)
    """Every run so far, also one that was cut short."""

    async def run(
        self,
        name: str,
        url: str,
        load: float,
        kind: Kind | None = None,
        salt: str | None = None,
        replicas: Sequence[str] = (),
    ) -> Run:
        async with open_session(self.options.usual_key) as session:
            server = await probe(session, url, self.options, self.encode, self.traffic.model)
            salt = salt or secrets.token_hex(8)
            writer, identities = PromptWriter(salt, self.encode), Identities(salt, self.options.tenant_keys)
            driver = Driver(session, server, writer, identities, self.options.timeout)
            bar = asyncio.create_task(self._show(f"{name} at {load:.3g} {self.traffic.unit}", driver))
            whole = False
            try:
                await driver.play(self.traffic.at(load))
                whole = True
            except* UsageError as group:  # a bad row in a part of the trace that was not read ahead
                raise group.exceptions[0] from None
            finally:
                bar.cancel()
                kind = kind or ("emulated" if server.emulated else "real")
                summary = summarize(driver.results, self.targets, self.warmup)
                run = Run(name, kind, load, summary, driver.results, driver.client_load(), whole)
                run.notes.extend(_notes(run, server, driver.sent - len(driver.results)))
                run.replicas.extend(replicas)
                self.runs.append(run)
        return run

    async def kind_of(self, url: str) -> Kind:
        async with open_session(self.options.usual_key) as session:
            return "emulated" if await is_emulated(session, url) else "real"

    async def _show(self, label: str, driver: Driver) -> None:
        bar, traffic = self.progress.add_task(escape(label), total=None, detail=""), self.traffic
        try:
            while True:
                ended = len(driver.results)
                share = max(ended / (traffic.size or float("inf")), driver.now() / traffic.duration)
                detail = f"{ended:,} ended, {driver.sent - ended:,} in flight"
                self.progress.update(
                    bar, total=1 if share else None, completed=min(share, 0.99), detail=detail
                )
                await asyncio.sleep(_REFRESH_SECS)
        finally:
            self.progress.remove_task(bar)


def _notes(run: Run, server: Server, in_flight: int) -> Iterator[str]:
    summary, client = run.summary, run.client
    if not run.whole:
        yield f"Stopped early: these are the requests that had ended. {in_flight:,} more were in flight."
    if client and client.is_bottleneck(summary):
        yield (
            f"The client was the bottleneck: it ran {client.lag_p99_s * 1000:,.0f} ms late (p99) and used "
            f"{client.cpu_share:.0%} of a core, and the latencies include that. "
            "Give it an idle core, or less load."
        )
    if OUT_OF_SOCKETS in summary.error_kinds:
        yield "The client was the bottleneck: it ran out of sockets. Raise `ulimit -n`."
    if too_long := summary.error_kinds.get(TOO_LONG):
        yield (
            f"{too_long:,} requests exceed the server's context, and count as errors. "
            f"Leave them out with --max-context {server.context or 'TOKENS'}, or use --length-scale."
        )
    if summary.errors:
        yield f"Errors: {errors(summary)}."
    if summary.completed and summary.hit_rate is None:
        yield "The server reports no cached tokens; vLLM does so with --enable-prompt-tokens-details."
    if not server.dialect.extended:
        yield (
            "The server takes no ignore_eos or cache_salt: replies may be shorter than the workload says, "
            "and recorded text may find the cache warm."
        )


class Interruption:
    """Turns Ctrl-C or SIGTERM into the end of the `with` block, so that the results so far are kept."""

    def __init__(self) -> None:
        self.happened = False

    @contextmanager
    def watch(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        task: asyncio.Task[Any] | None = asyncio.current_task()
        assert task is not None

        def stop() -> None:
            # A second one must not cut short the stopping of child processes.
            if not self.happened:
                self.happened = True
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop)
        try:
            yield
        except asyncio.CancelledError:
            if not self.happened:
                raise
            task.uncancel()
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.remove_signal_handler(number)
