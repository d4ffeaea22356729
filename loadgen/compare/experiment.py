"""The order of a comparison: simulated curves where there is a model, then the runs at one load.

Everything measured goes into `points` and `runs` at once, so that a report can be made at any moment.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable

import uvloop

from loadgen.client.live import Interruption, LiveTest
from loadgen.compare.options import CompareOptions, Contender
from loadgen.compare.servers import replicas_for, router_for
from loadgen.compare.simulated import SimulatedTest
from loadgen.engine.profile import Profile
from loadgen.report.knee import knee_of, search
from loadgen.report.runs import Curve, Report, Run, describe_traffic
from loadgen.report.summary import Summary
from loadgen.report.table import progress_bars
from loadgen.sim.scenario import Scenario
from loadgen.workloads.base import Traffic
from policies.tuning import Tuning
from replica.command.errors import UsageError

_CURVE_SHARES = (0.2, 0.45, 0.7, 0.9, 1.2, 1.5)
"""Of the best knee: where every policy is simulated, so that the curves span the same loads."""
_SHOWN_SHARE = 0.9
_PRECISION = 0.06
_LIVE_PRECISION = 0.12
_LIVE_RUNS = 7


class Experiment:
    def __init__(self, options: CompareOptions, traffic: Traffic, profile: Profile | None) -> None:
        """`profile` is that of the replicas, where it is known."""
        self._options = options
        self._traffic = traffic
        self._profile = profile
        self._targets = options.targets(profile)
        self._progress = progress_bars()
        self._simulator = SimulatedTest(traffic, self._targets, options.warmup, self._progress)
        self._live = LiveTest(
            traffic, options, self._targets, options.warmup, self._progress, options.encode()
        )
        self._sweeps_live = not options.simulated and bool(options.loads or options.find_knee)
        self._points: dict[str, dict[float, Summary]] = defaultdict(dict)
        self._simulated_runs: list[Run] = []
        self._load = traffic.load

    def run(self) -> None:
        options = self._options
        with self._progress:
            if self._profile and not self._sweeps_live:
                self._simulate_curves([c for c in options.contenders if c.policy])
                self._load = self._telling_load()
            if options.simulated:
                for contender in options.contenders:
                    self._simulated_runs.append(self._simulate(contender, self._load))
            elif uvloop.run(self._run_live()).happened:
                raise KeyboardInterrupt

    def report(self) -> Report:
        options, runs = self._options, self._simulated_runs or self._live.runs
        kinds = {run.name: run.kind for run in runs if self._sweeps_live}
        curves = [
            Curve(c.name, kinds.get(c.name, "simulated"), knee_of(points))
            for c in options.contenders
            if (points := self._points[c.name])
        ]
        load = self._load
        if self._sweeps_live and runs:
            load = self._best_live_load(runs)
        shown = [run for c in options.contenders for run in runs if run.name == c.name and run.load == load]
        # A run at another load is only a point on a curve, but what went wrong in it must still be told.
        remarks = [f"{r.name} at {r.load:.3g}: {note}" for r in runs if r.load != load for note in r.notes]
        setup = {"Replicas": self._fleet()} | describe_traffic(options, self._targets, options.warmup)
        traffic = self._traffic
        return Report(
            traffic.name, traffic.unit, self._targets, options.warmup, setup, shown, curves, remarks
        )

    def _fleet(self) -> str:
        options, profile = self._options, self._profile
        count = len(options.worker_urls) or options.replicas
        if profile is None:
            return f"{count} given replicas" if options.worker_urls else "each router's own replicas"
        return f"{count} \N{MULTIPLICATION SIGN} {profile.name}" + " with host memory" * bool(
            profile.host_cache
        )

    def _rounded(self, loads: Iterable[float]) -> list[float]:
        closed = self._traffic.closed
        return sorted({max(1, round(load)) if closed else float(f"{load:.3g}") for load in loads})

    def _simulate(self, contender: Contender, load: float) -> Run:
        options = self._options
        assert self._profile and contender.policy  # noqa: PT018
        tuning = Tuning(ttft_target_secs=options.ttft_target, tpot_target_secs=options.tpot_target)
        replicas = len(options.worker_urls) or options.replicas
        scenario = Scenario(self._profile, replicas, contender.policy, tuning, options.seed)
        run = self._simulator.run(contender.name, scenario, load)
        self._points[contender.name][load] = run.summary
        return run

    def _simulate_curves(self, contenders: list[Contender]) -> None:
        loads, near = self._rounded(self._options.loads), 0.0
        if not loads and contenders and self._traffic.scalable:
            # With as many users as requests, or all requests in one second, no load is any higher.
            start, highest = self._traffic.load, self._traffic.size or math.inf
            for contender in contenders:
                points = self._points[contender.name]
                for load in search(
                    points, start, whole=self._traffic.closed, precision=_PRECISION, highest=highest
                ):
                    self._simulate(contender, load)
                start = self._best_knee() or start
            loads = self._rounded((self._best_knee() or start) * share for share in _CURVE_SHARES)
            near = _PRECISION
        for contender in contenders:
            for load in loads:
                if all(abs(done - load) > near * load for done in self._points[contender.name]):
                    self._simulate(contender, load)

    def _best_knee(self) -> float:
        knees = (knee_of(points) for points in self._points.values())
        return max((knee.load for knee in knees if knee.found), default=0.0)

    def _telling_load(self) -> float:
        """The one asked for, or a trace's own. Otherwise just under the best knee, where policies differ."""
        options = self._options
        if options.rate or options.users or options.trace or not self._best_knee():
            return self._traffic.load
        return self._rounded([self._best_knee() * _SHOWN_SHARE])[0]

    def _best_live_load(self, runs: list[Run]) -> float:
        """Of the loads at which most routers ran, the one with the best goodput."""
        return max(runs, key=lambda run: (sum(r.load == run.load for r in runs), run.summary.goodput)).load

    async def _run_live(self) -> Interruption:
        options, interruption = self._options, Interruption()
        apart = options.modelled and not any(contender.url for contender in options.contenders)
        turn = asyncio.Semaphore(options.parallel if apart else 1)
        with interruption.watch():
            try:
                async with asyncio.TaskGroup() as tasks:
                    for contender in options.contenders:
                        tasks.create_task(self._contend(contender, turn))
            except* UsageError as errors:
                raise errors.exceptions[0] from None
        return interruption

    async def _contend(self, contender: Contender, turn: asyncio.Semaphore) -> None:
        options, points = self._options, self._points[contender.name]
        loads: Iterable[float] = self._rounded(options.loads) or [self._load]
        if options.find_knee:
            whole = self._traffic.closed
            loads = search(points, self._load, whole=whole, precision=_LIVE_PRECISION, most_runs=_LIVE_RUNS)
        for load in loads:
            async with turn:
                run = await self._play(contender, load)
            if self._sweeps_live:
                points[load] = run.summary

    async def _play(self, contender: Contender, load: float) -> Run:
        """Each run has a new salt, so it finds nothing of its own in replicas that stay up."""
        if contender.url:
            return await self._live.run(contender.name, contender.url, load)
        async with replicas_for(self._options) as replicas:
            # A router need not pass on what its replicas say about themselves, nor that one is missing.
            kind, *_ = [await self._live.kind_of(url) for url in replicas.urls]
            async with router_for(contender, replicas, self._options) as url:
                return await self._live.run(contender.name, url, load, kind, replicas=replicas.urls)
