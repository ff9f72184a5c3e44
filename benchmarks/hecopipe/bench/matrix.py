"""Run each system under each scenario and seed, skipping the runs that are already stored."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from hecopipe.bench.baselines import Trial, run_trials
from hecopipe.bench.cluster import UNCONSTRAINED, Cluster, steps_lasting
from hecopipe.bench.ranks import Ranks
from hecopipe.bench.results import Run, Store
from hecopipe.bench.runs import rate_options, read_metrics, read_summary
from hecopipe.bench.systems import ABLATIONS, BASELINES, FIXED, OF_PRODUCT, OURS
from hecopipe.bench.workloads import WORKLOADS, Materials, Workload
from hecopipe.client.plots import Timeline
from hecopipe.emulator.scenario import Scenario

HEADLINE = "mobility-loss"
# These are the store's names for the runs that are not part of the matrix itself.
FREE, LOSSLESS, ASYNCHRONOUS, CURVE = "unconstrained", "lossless", "asynchronous", "curve"
FIXED_RATES = ((2.0, 1.2), (2.4, 1.6), (2.8, 1.8), (3.2, 2.0), (3.6, 2.2), (4.4, 3.0))
_ENDLESS_STEPS = 100_000
_CURVE_POINTS = 10
_LOOP_S = 20.0  # the length of a loop on a channel whose rate is constant


@dataclass(frozen=True)
class Matrix:
    workload_name: str
    scenarios: Mapping[str, Scenario]
    systems: tuple[str, ...]
    headline_seeds: int
    loops: int
    with_quality: bool

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    def seeds(self, scenario: str, system: str) -> range:
        return range(self.headline_seeds if scenario == HEADLINE and system not in ABLATIONS else 1)

    def runs(self, among: Container[str]) -> list[tuple[str, int, str]]:
        """Return the scenario, seed and system of each run whose system is in `among`."""
        return [
            (scenario, seed, system)
            for scenario in self.scenarios
            for system in self.systems
            for seed in self.seeds(scenario, system)
            if system in among
        ]

    def is_judged(self, scenario: str) -> bool:
        return self.with_quality and scenario not in self.workload.only_timed_under

    def free_key(self, scenario: str) -> tuple[str, str]:
        """Return the store's key for the unconstrained run that a scenario is compared with.

        A machine's speed drifts, so each long run gets an unconstrained run of its own.
        """
        return FREE, scenario if self.is_judged(scenario) else next(iter(self.scenarios))

    def least_s(self, scenario: str) -> float:
        return self.loops * max(self.scenarios[scenario].rate.period_s, _LOOP_S)


class BaseRunner:
    """Holds the cluster that a benchmark trains on, and the store of its runs."""

    def __init__(
        self,
        matrix: Matrix,
        materials: Materials,
        store: Store,
        stack: ExitStack,
        say: Callable[[str], None],
    ) -> None:
        self._matrix, self._materials, self._store = matrix, materials, store
        self._stack, self._say, self._workload = stack, say, matrix.workload

    @cached_property
    def _cluster(self) -> Cluster:
        folder, model = self._materials.folder, self._materials.model
        return Cluster(self._stack, folder, model, self._workload.pace_ms)

    def _once(self, key: tuple[object, ...], measure: Callable[[], Run]) -> Run:
        return self._store.once(key, measure, self._say)


class Runner(BaseRunner):
    def run_all(self) -> None:
        matrix, store = self._matrix, self._store
        for name, seed, system in matrix.runs(OF_PRODUCT):
            if not store.get(name, seed, system):
                self._run_product(name, seed, system)
            if system == OURS and matrix.is_judged(name):
                self._lossless(seed)
        if missing := [key for key in matrix.runs(BASELINES) if not store.get(*key)]:
            self._run_baselines(missing)
        if HEADLINE in matrix.scenarios and matrix.with_quality and self._workload.has_curves:
            self._run_curves()

    def _options(self, steps: int, held_out: str = "glimpse") -> tuple[str, ...]:
        return *self._workload.options, *self._materials.options(steps, held_out)

    def _time(self, name: str, seed: int, *options: str) -> Run:
        """Train just long enough to measure the speed, with the workload's warm-up."""
        options += (*self._options(_ENDLESS_STEPS), f"--warmup-steps={self._workload.steps // 10}")
        scenario, for_s = self._matrix.scenarios[name], self._matrix.least_s(name)
        out = self._cluster.train(scenario, seed, *options, for_s=for_s)
        return _timed(steps_lasting(read_metrics(out), for_s))

    def _train(self, scenario: Scenario, seed: int, *options: str, curve: bool = False) -> Run:
        steps = self._workload.steps
        options += self._options(steps, "held-out" if curve else "glimpse")
        if curve:
            options += (f"--eval-every={steps // _CURVE_POINTS}",)
        out = self._cluster.train(scenario, seed, *options)
        return replace(
            _timed(read_metrics(out)),
            held_out_loss=self._materials.held_out_loss(out / "model"),
            curve=[(e["step"], e["loss"]) for e in read_summary(out)["evaluations"] if curve],
        )

    def _free(self, name: str) -> Run:
        """Return a run on an unconstrained link, with about as many packets as a scenario's run."""

        def measure() -> Run:
            options = *self._options(self._workload.free_steps), *rate_options(*FIXED_RATES[1])
            # The run is too short for `auto` to overlap its steps, as it does in the others.
            overlap = () if self._workload.spec.full else ("--staleness=1",)
            out = self._cluster.train(UNCONSTRAINED, 0, *options, *overlap)
            split = [stage["blocks"] for stage in read_summary(out)["stages"]]
            return replace(_timed(read_metrics(out)), split=split)

        return self._once(self._matrix.free_key(name), measure)

    def _lossless(self, seed: int) -> Run:
        options = UNCONSTRAINED, seed, "--codec=fp32", "--carrier=grpc"
        curve = self._workload.has_curves and not seed
        return self._once((LOSSLESS, seed), lambda: self._train(*options, curve=curve))

    def _best_fixed_rate(self) -> tuple[float, float]:
        """Return the lowest precision that keeps the quality, which only hindsight can find."""
        allowed = (self._lossless(0).held_out_loss or 0) + self._workload.allowed_nats
        for rate in FIXED_RATES:
            measure = partial(self._train, UNCONSTRAINED, 0, *rate_options(*rate))
            loss = self._once((FIXED, *rate), measure).held_out_loss
            if loss is not None and loss <= allowed:
                break
        return rate

    def _run_product(self, name: str, seed: int, system: str) -> None:
        options = rate_options(*self._best_fixed_rate()) if system == FIXED else OF_PRODUCT[system]
        self._free(name)

        def measure() -> Run:
            if system != OURS or not self._matrix.is_judged(name):
                return self._time(name, seed, *options)
            run = self._train(self._matrix.scenarios[name], seed)
            if run.timeline.seconds[-1] - run.timeline.seconds[0] >= self._matrix.least_s(name):
                return run
            return replace(self._time(name, seed), held_out_loss=run.held_out_loss)

        self._once((name, seed, system), measure)

    def _baseline_orders(self) -> dict[str, Any]:
        # Baselines use HeCoPipe's cut, which follows the measured capacity of the nodes.
        split = self._free(next(iter(self._matrix.scenarios))).split
        folder = self._materials.folder
        return {"workload": self._matrix.workload_name, "materials": folder, "split": split}

    def _run_baselines(self, keys: list[tuple[str, int, str]]) -> None:
        def trial(name: str, seed: int, system: str) -> Trial:
            def keep(run: Run) -> None:
                self._store.put(run, name, seed, system)
                self._say(f"{name} {seed} {system} is done")

            scenario, least_s = self._matrix.scenarios[name], self._matrix.least_s(name)
            return Trial(*BASELINES[system], scenario, least_s, seed, keep)

        orders, speed = (
            self._baseline_orders(),
            self._free(keys[0][0]).tokens_per_s(UNCONSTRAINED.rate),
        )
        self._say(f"{len(keys)} runs of baselines")
        run_trials([trial(*key) for key in keys], self._workload, speed, **orders)

    def _run_curves(self) -> None:
        """Measure loss curves in separate runs, since evaluating would delay a timed run."""
        systems = self._matrix.systems
        if OURS in systems:
            scenario = self._matrix.scenarios[HEADLINE]
            self._once((CURVE,), lambda: self._train(scenario, 0, curve=True))
        if any(system.startswith("ftpipehd") for system in systems):
            self._once((ASYNCHRONOUS,), self._asynchronous_curve)

    def _asynchronous_curve(self) -> Run:
        steps, orders = self._workload.steps, self._baseline_orders()
        with ExitStack() as stack:
            ranks = Ranks(stack, "ftpipehd", None, eval_every=steps // _CURVE_POINTS, **orders)
            ranks.start()
            curve = [(e["evaluated"], e["loss"]) for e in ranks.wait_for("evaluated", steps)]
        start = self._lossless(0).curve[0]
        return Run(Timeline((), ()), held_out_loss=curve[-1][1], curve=[start, *curve])


def _timed(metrics: list[dict[str, Any]]) -> Run:
    return Run(Timeline.of_metrics(metrics), [line["queue_messages"] for line in metrics])
