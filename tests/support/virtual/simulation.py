"""Whole jobs under seeded faults, in virtual time. The same seed gives the same run."""

import logging
import random
import re
import secrets
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hecopipe.scheduler.training.local import replica
from hecopipe.schema.status import AWAITS_UPLOAD, JobState
from hecopipe.training.updates import averaging
from hecopipe.training.updates.optimizer import Optimizer
from support.models import write_model
from support.virtual.cluster import VirtualCluster
from support.virtual.faults import FAULTS
from support.virtual.jobs import LOSSLESS

LAYOUTS = {
    "pipeline": {"pipeline": True},
    "overlapped-full": {"stages": 3, "full": True, "staleness": "1"},
    "dgd": {"workers": 3, "scheme": "dgd", "batch_size": 6},
    "gc-cr": {"workers": 4, "scheme": "gc-cr"},
    "pgc-fresh": {"workers": 4, "scheme": "pgc-fresh"},
    "coded-pipelines": {"workers": 2, "stages": 2, "scheme": "dgd"},
    "local-steps": {"workers": 2, "local_steps": "auto"},
    "local-pipelines": {"workers": 2, "stages": 2, "local_steps": "auto"},
}
_JOB = LOSSLESS | {"steps": 40, "eval_every": 20, "checkpoint_seconds": 2, "replica_seconds": 5}
_NODES, _GRACE_S, _SLOWNESS = "abcd", 6.0, 8
_MAX_FAULTS, _HANG_S = 50, 900.0
# The only errors that these faults may end a job with. Each keeps its checkpoints.
_CLEAR_ERRORS = re.compile("disk is full|times since the job last gained|scheduler died 5 times")


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    errors: list = field(default_factory=list)  # after each of which the job was resumed
    trace: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)


class Simulation:
    """Its user uploads again when asked to, and resumes a job that has failed."""

    def __init__(self, cluster, layout, seed):
        self._cluster, self._options = cluster, _JOB | LAYOUTS[layout]
        self._chance, self.outcome = random.Random(f"{layout} {seed}"), Outcome()
        cluster.slowness, cluster.lends_inputs = dict.fromkeys(_NODES, _SLOWNESS), False
        cluster.own_node = "a" if seed % 2 else ""  # as after `hecopipe start`

    def run(self, faults):
        cluster, outcome = self._cluster, self.outcome
        cluster.start_all(_NODES, _GRACE_S).submit(**self._options)
        cluster.wait(1)
        while not self._is_done():
            if outcome.faults.total() < faults:
                self._disturb()
            if outcome.faults.total() >= faults or self._chance.random() < 0.5:
                self._await_step()
        outcome.summary = cluster.finish()
        assert [each.step for each in cluster.metrics()][-1] == _JOB["steps"]
        assert outcome.summary["steps"] == _JOB["steps"]
        results = cluster.job.results_folder
        for path in [*results.glob("adapter/*.safetensors")] or results.glob("model/*.safetensors"):
            outcome.weights |= load_file(path)
        self._log(f"done, with {outcome.summary['recoveries']} recoveries")
        return outcome

    def _disturb(self):
        """Inject up to three faults at once. About half of them outlast the grace period."""
        cluster, chance = self._cluster, self._chance
        with ExitStack() as stack:
            for _ in range(chance.choice((1, 1, 2, 3))):
                stack.enter_context(self._suffering(chance.choice(FAULTS)))
                cluster.wait(chance.uniform(0, 2))
            cluster.wait(chance.choice((0, chance.uniform(0, 2.5 * _GRACE_S))))
        for name in [name for name, each in cluster.processes.items() if each.has_ended]:
            cluster.start(name)
        cluster.wait(chance.uniform(0, 3))

    @contextmanager
    def _suffering(self, fault):
        course = fault(self._cluster, self._chance)
        if label := next(course):
            self.outcome.faults[fault.__name__.replace("_", " ")] += 1
            self._log(f"{fault.__name__}: {label}")
        yield
        next(course, None)

    def _await_step(self):
        cluster, first = self._cluster, None
        give_up_at = cluster.loop.time() + _HANG_S
        while not self._is_done():
            job = cluster.known_job
            assert cluster.loop.time() < give_up_at, (
                f"it hangs: {job and (job.status, cluster.notes)}"
            )
            if job and job.status.state is JobState.FAILED:
                assert _CLEAR_ERRORS.search(job.status.detail), job.status.detail
                self.outcome.errors.append(job.status.detail)
                self._log("failed, and is resumed")
                cluster.resume(**self._options)
            elif job and AWAITS_UPLOAD in job.status.detail:
                cluster.upload()
            elif job and job.last_step and (first := first or job.last_step) is not job.last_step:
                return self._log(f"step {job.status.step}, loss {job.last_step.loss}")
            cluster.wait(0.5)
        return None

    def _is_done(self):
        job = self._cluster.known_job
        return job is not None and job.status.state is JobState.DONE

    def _log(self, text):
        self.outcome.trace.append(f"{self._cluster.loop.time():.3f} {text}")
        logging.getLogger("hecopipe.simulation").info("%s", text)


class Simulator:
    def __init__(self, folder):
        self._folder, self._calm = folder, {}
        self._model = write_model(folder / "model", "gpt2", hidden_size=8, num_hidden_layers=4)
        (folder / "data").mkdir()
        self._data = folder / "data/sums.txt"
        self._data.write_text(
            "".join(f"{a} and {b} make {a + b}.\n" for a in range(9) for b in range(9))
        )

    def undisturbed(self, layout):
        if layout not in self._calm:
            self._calm[layout] = self.run(layout, 0, 0)
        return self._calm[layout]

    def check(self, layout, seed, faults=_MAX_FAULTS):
        """Run one job, and raise unless it ends as an undisturbed one does."""
        calm, outcome = self.undisturbed(layout), self.run(layout, seed, faults)
        if layout.startswith("pgc"):  # its steps depend on who answers first
            learned = calm.summary["eval_loss_before"] - calm.summary["eval_loss"]
            assert abs(outcome.summary["eval_loss"] - calm.summary["eval_loss"]) < 0.1 * learned
        else:
            torch.testing.assert_close(outcome.weights, calm.weights, rtol=0, atol=1e-5)
            assert outcome.summary["tokens"] == calm.summary["tokens"] or "local" in layout
        return outcome

    def run(self, layout, seed, faults):
        with (
            pytest.MonkeyPatch.context() as patch,
            tempfile.TemporaryDirectory(dir=self._folder) as folder,
        ):
            _seed_secrets(patch, seed)
            if "local" in layout:
                _count_shares(patch)
            cluster = VirtualCluster(Path(folder), self._model, self._data, patch)
            try:
                return Simulation(cluster, layout, seed).run(faults)
            finally:
                cluster.close()


def _seed_secrets(patch, seed):
    chance = random.Random(seed)
    patch.setattr(secrets, "randbits", chance.getrandbits)
    patch.setattr(secrets, "token_bytes", chance.randbytes)


def _count_shares(patch):
    """Local steps depend on timing. So each adds to every weight a number of its own, its learning
    rate, and the result shows whether each counted exactly once."""

    def add_rate(self, lr, *_):
        for each in self.parameters.values():
            each.data += lr
        self.discard_gradients()

    patch.setattr(Optimizer, "step", add_rate)
    patch.setattr(replica, "_LATE_WARMUP_STEPS", 1)
    patch.setattr(averaging, "_limit_overshoot", lambda *_: None)
