"""Running systems x scenarios x seeds. What is in the store already is not run again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

from hecopipe.bench import baselines
from hecopipe.bench.cluster import UNCONSTRAINED, Cluster, read_run
from hecopipe.bench.results import Run, Store
from hecopipe.bench.systems import BASELINES, FIXED, INT8, OF_PRODUCT, OURS
from hecopipe.bench.workloads import WORKLOADS, Materials, Workload
from hecopipe.client.plots import Timeline
from hecopipe.emulator.scenario import Scenario

HEADLINE = "mobility-loss"
# Names in the store, for the runs that no scenario touches.
FREE, LOSSLESS, ASYNCHRONOUS, CURVE = "unconstrained", "lossless", "asynchronous", "curve"
FIXED_RATES = ((2.0, 1.2), (2.4, 1.6), (2.8, 1.8), (3.2, 2.0), (3.6, 2.2), (4.4, 3.0))
_FREE_STEPS = 20
_CURVE_POINTS = 10
_LOOP_S = 20.0  # for a channel whose rate is constant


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

    def seeds(self, scenario: str) -> range:
        return range(self.headline_seeds if scenario == HEADLINE else 1)

    def least_s(self, scenario: str) -> float:
        return self.loops * max(self.scenarios[scenario].rate.period_s, _LOOP_S)


class Runner:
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

    def run_all(self) -> None:
        matrix = self._matrix
        for name in matrix.scenarios:
            for seed in matrix.seeds(name):
                for system in (each for each in matrix.systems if each in OF_PRODUCT):
                    self._run_product(system, name, seed)
                self._run_baselines(name, seed)
                if matrix.with_quality:
                    self._lossless(seed)
        if matrix.with_quality and HEADLINE in matrix.scenarios:
            self._run_curves()

    @cached_property
    def _cluster(self) -> Cluster:
        return Cluster(self._stack, self._materials.folder, self._materials.model)

    def _once(self, key: tuple[object, ...], measure: Callable[[], Run]) -> Run:
        if run := self._store.get(*key):
            return run
        self._say(" ".join(map(str, key)))
        return self._store.put(measure(), *key)

    def _train(
        self, scenario: Scenario, seed: int, steps: int, *options: str, curve: bool = False
    ) -> Run:
        materials, workload = self._materials, self._workload
        options += (*workload.options, f"--steps={steps}", f"--data={materials.text('train')}")
        options += (f"--eval-data={materials.text('held-out' if curve else 'glimpse')}",)
        if curve:
            options += (f"--eval-every={steps // _CURVE_POINTS}",)
        out = self._cluster.train(scenario, seed, *options)
        summary, metrics = read_run(out)
        return Run(
            Timeline.of_metrics(metrics),
            queue_messages=[line["queue_messages"] for line in metrics],
            held_out_loss=materials.held_out_loss(out / "model")
            if steps == workload.steps
            else None,
            curve=[(each["step"], each["loss"]) for each in summary["evaluations"] if curve],
            split=[stage["blocks"] for stage in summary["stages"]],
        )

    def _free(self) -> Run:
        """What the processor allows, with about the packets that a scenario's run has to handle."""
        rates = _rate_options(FIXED_RATES[1])
        return self._once((FREE,), lambda: self._train(UNCONSTRAINED, 0, _FREE_STEPS, *rates))

    def _lossless(self, seed: int) -> Run:
        options = UNCONSTRAINED, seed, self._workload.steps, "--codec=fp32", "--carrier=grpc"
        return self._once((LOSSLESS, seed), lambda: self._train(*options, curve=not seed))

    def _best_fixed_rate(self) -> tuple[float, float]:
        """The lowest that holds the quality, which a user could find only in hindsight."""
        allowed = (self._lossless(0).held_out_loss or 0) + self._workload.allowed_nats
        for rate in FIXED_RATES:
            measure = partial(
                self._train, UNCONSTRAINED, 0, self._workload.steps, *_rate_options(rate)
            )
            run = self._once((FIXED, *rate), measure)
            if run.held_out_loss is not None and run.held_out_loss <= allowed:
                break
        return rate

    def _run_product(self, system: str, name: str, seed: int) -> None:
        if self._store.get(name, seed, system):
            return
        scenario, workload = self._matrix.scenarios[name], self._workload
        options: tuple[str, ...] = OF_PRODUCT[system]
        if system == FIXED:
            options = _rate_options(self._best_fixed_rate())
        # Enough steps to last, even at the highest speed that processor and channel allow.
        least_bits = workload.bits_per_token(*((8, 8) if system == INT8 else FIXED_RATES[0]))
        fastest = min(
            self._free().tokens_per_s(UNCONSTRAINED.rate),
            scenario.rate.mean_mbit * 1e6 / least_bits,
        )
        steps = 2 + max(
            3, math.ceil(self._matrix.least_s(name) * fastest / workload.tokens_per_step)
        )
        if self._matrix.with_quality and system in (OURS, FIXED):
            steps = max(steps, workload.steps)
        self._once((name, seed, system), lambda: self._train(scenario, seed, steps, *options))

    def _run_baselines(self, name: str, seed: int) -> None:
        matrix, store = self._matrix, self._store
        systems = [s for s in matrix.systems if s in BASELINES and not store.get(name, seed, s)]
        if not systems:
            return
        split = list(self._free().split)  # by measured capacity
        self._say(f"{name} {seed} {', '.join(systems)}")
        runs = baselines.run_side_by_side(
            [BASELINES[system] for system in systems], matrix.scenarios[name], matrix.least_s(name),
            matrix.workload_name, self._materials, split, seed,
        )  # fmt: skip
        for system, run in zip(systems, runs, strict=True):
            store.put(run, name, seed, system)

    def _run_curves(self) -> None:
        """Runs of their own: evaluation would shift a timed run's place in the trace."""
        systems, steps = self._matrix.systems, self._workload.steps
        if OURS in systems:
            scenario = self._matrix.scenarios[HEADLINE]
            self._once((CURVE,), lambda: self._train(scenario, 0, steps, curve=True))
        if any(system.startswith("ftpipehd") for system in systems):
            self._once((ASYNCHRONOUS,), self._asynchronous_curve)

    def _asynchronous_curve(self) -> Run:
        steps, split = self._workload.steps, list(self._free().split)
        with ExitStack() as stack:
            ranks = baselines.Ranks(
                stack, "ftpipehd", None, workload=self._matrix.workload_name,
                materials=self._materials.folder, split=split, eval_every=steps // _CURVE_POINTS,
            )  # fmt: skip
            ranks.wait_until_ready()
            ranks.start()
            curve = [(e["evaluated"], e["loss"]) for e in ranks.wait_for("evaluated", steps)]
        start = self._lossless(0).curve[0]
        return Run(Timeline((), ()), held_out_loss=curve[-1][1], curve=[start, *curve])


def _rate_options(rate: tuple[float, float]) -> tuple[str, ...]:
    return f"--activation-bits={rate[0]}", f"--gradient-bits={rate[1]}"
