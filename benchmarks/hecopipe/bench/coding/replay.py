"""Train with real gradients, following the steps of a simulated timeline."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from hecopipe.bench.coding.tasks import Rows, Task
from hecopipe.bench.coding.timeline import Step
from hecopipe.bench.coding.trials import WORKERS, Setting
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.coded.learner import Gradient
from hecopipe.training.updates.optimizer import Optimizer
from hecopipe.training.updates.parameter_server import RunningStatistics

_MAX_STALENESS = 8


def replay(
    task: Task,
    steps: Iterable[Step],
    rows: Rows,
    setting: Setting,
    lr_share: Callable[[int], float] = lambda step: 1.0,
) -> Iterator[Step]:
    """Apply each step to the task's model and then yield it. Stop early if training diverges."""
    task.reset()
    learner, weights = task.learner, task.learner.weights
    running = RunningStatistics(learner.statistics, task.rows_per_partition * WORKERS)
    optimizer = Optimizer(learner.trainable, TrainSpec(momentum=setting.momentum))
    versions: dict[int, torch.Tensor] = {}
    known: dict[tuple[int, int], Gradient] = {}
    for number, step in enumerate(steps, 1):
        versions[number] = weights.clone()
        new = sorted(step.weights.keys() - known.keys())
        gradients = task.gradients([(versions[at], rows(partition, at)) for partition, at in new])
        known.update(zip(new, gradients, strict=True))
        weights.copy_(versions[number])
        total, measured = torch.zeros_like(weights), torch.zeros(len(learner.statistics) + 1)
        for key, weight in sorted(step.weights.items()):
            total.add_(known[key].values, alpha=weight)
            measured.add_(known[key].statistics, alpha=weight)
        if not math.isfinite(norm := float(total.norm())):
            return
        lr = setting.lr * lr_share(number)
        if setting.momentum is None:
            weights.sub_(total, alpha=lr)
        else:
            for parameter, share in zip(
                learner.trainable.values(), learner.split(total), strict=True
            ):
                parameter.grad = share
            optimizer.step(lr, norm)
        running.follow(measured)
        versions.pop(number - _MAX_STALENESS, None)
        known = {key: each for key, each in known.items() if key[1] in versions}
        yield step
