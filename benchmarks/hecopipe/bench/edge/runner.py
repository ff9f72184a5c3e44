"""Time one paced device, four of them, and the peer; and find when four reach one's loss."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from hecopipe.bench.baselines import Trial, run_trials
from hecopipe.bench.matrix import HEADLINE, LOSSLESS, BaseRunner
from hecopipe.bench.results import Run
from hecopipe.bench.runs import read_metrics, read_summary, run_training
from hecopipe.bench.systems import BASELINES, OF_PRODUCT
from hecopipe.bench.workloads import STAGES
from hecopipe.client.plots import Timeline
from hecopipe.emulator.scenario import Scenario

ONE, TRAINED = "one-device", "trained"
# As multiples of the workload's steps: the runs tried, until one reaches the lossless run's loss.
LENGTHS = (1.0, 1.15, 1.3, 1.5)
_ONE_DEVICE_STEPS = 4


class EdgeRunner(BaseRunner):
    def run_all(self) -> None:
        self.time_product()
        self.time_baselines()
        if self._matrix.with_quality and HEADLINE in self._matrix.scenarios:
            self.train_to_loss()

    def time_product(self) -> None:
        scenarios, steps = self._matrix.scenarios, self._workload.free_steps
        first = next(iter(scenarios.values()))  # one device is sent only its tokens
        self._once((ONE,), partial(self._train, first, 0, _ONE_DEVICE_STEPS, "--stages=1"))
        for name, seed, system in self._matrix.runs(OF_PRODUCT):
            measure = partial(self._train, scenarios[name], seed, steps, *OF_PRODUCT[system])
            self._once((name, seed, system), measure)

    def time_baselines(self) -> None:
        matrix, store, workload = self._matrix, self._store, self._workload

        def trial(name: str, seed: int, system: str) -> Trial:
            def keep(run: Run) -> None:
                store.put(run, name, seed, system)

            scenario, least_s = matrix.scenarios[name], matrix.least_s(name)
            return Trial(*BASELINES[system], scenario, least_s, seed, keep)

        if trials := [trial(*key) for key in matrix.runs(BASELINES) if not store.get(*key)]:
            self._say(f"{len(trials)} runs of baselines")
            run_trials(
                trials, workload, workload.unpaced_tokens_per_s, workload=matrix.workload_name,
                materials=self._materials.folder, split=[workload.blocks // STAGES] * STAGES,
                microbatches=workload.spec.batch_size,
            )  # fmt: skip

    def train_to_loss(self) -> None:
        """Train for longer and longer, since the learning rate's decay depends on the length."""
        target = self._once((LOSSLESS,), self._train_lossless).held_out_loss or 0
        for steps in (round(each * self._workload.steps) for each in LENGTHS):
            measure = partial(self._train, self._matrix.scenarios[HEADLINE], 0, steps, judged=True)
            if (self._once((TRAINED, steps), measure).held_out_loss or 0) <= target:
                break

    def _train(
        self, scenario: Scenario, seed: int, steps: int, *options: str, judged: bool = False
    ) -> Run:
        common = *self._workload.options, *self._materials.options(steps)
        out = self._cluster.train(scenario, seed, *common, *options)
        run = Run(Timeline.of_metrics(read_metrics(out)), stages=read_summary(out)["stages"])
        loss = self._materials.held_out_loss(out / "model") if judged else None
        return replace(run, held_out_loss=loss)

    def _train_lossless(self) -> Run:
        """Train on one device, unpaced, since a lossless run learns the same at any speed."""
        materials, out = self._materials, self._materials.folder / LOSSLESS
        common = *self._workload.options, *materials.options(self._workload.steps)
        run_training(f"--model={materials.model}", *common, "--stages=1", "--codec=fp32", out=out)
        return Run(Timeline((), ()), held_out_loss=materials.held_out_loss(out / "model"))
