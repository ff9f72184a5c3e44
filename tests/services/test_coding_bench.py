"""The coding benchmark's search, its shortcuts, and its resuming."""

import math
from dataclasses import replace

import pytest
import torch

from hecopipe.bench.coding.suite import run_coding
from hecopipe.bench.coding.tasks import Task, load_task
from hecopipe.bench.coding.trials import TRIALS
from hecopipe.bench.coding.tuning import climb
from hecopipe.core.errors import InputError

TRIAL = TRIALS["coding"]


def test_the_search_ends_at_the_best_setting():
    def cost(setting, to_beat):
        return abs(math.log(setting.lr / 0.00125)) + abs(setting.momentum - 0.3)

    best, _ = climb(TRIAL, cost)
    assert (best.lr, best.momentum) == pytest.approx((0.00125, 0.3))


def test_gradients_in_one_call_are_a_workers(tmp_path):
    task = load_task(TRIAL, None, tmp_path)
    rows, weights = task.rows(0, skewed=True), task.learner.weights.clone()
    assert [{row[0] for row in rows(partition, 1)} for partition in (0, 11)] == [{0}, {9}]
    wanted = [(weights, rows(0, 1)), (weights * 0.9, rows(5, 2))]
    for got, expected in zip(task.gradients(wanted), Task.gradients(task, wanted), strict=True):
        torch.testing.assert_close(got.values, expected.values)


def test_a_small_benchmark_makes_its_table_and_resumes(tmp_path):
    trial = replace(
        TRIAL,
        target_loss=2.0,
        tuning_seeds=(0,),
        seeds=(1,),
        common_lr=None,
        kinds=("none",),
        straggler_counts=(3,),
        schemes=("dgd", "gc-cr"),
    )
    said = []
    table = run_coding(trial, None, tmp_path, said.append)
    dgd, gc = (line.split(" | ") for line in table.splitlines()[-2:])
    assert (dgd[4], float(gc[2]) / float(dgd[2])) == (gc[4], pytest.approx(4, abs=0.1))
    assert (run_coding(trial, None, tmp_path, said.append), len(said)) == (table, 1)
    with pytest.raises(InputError, match="choose another --out"):
        run_coding(TRIAL, None, tmp_path, said.append)
