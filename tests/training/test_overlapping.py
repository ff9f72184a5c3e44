"""The ways to keep stages busy: overlapped steps, sliced rows and a shared head."""

import random

import pytest
import torch

from hecopipe.checkpoint.manifest import Name
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.data.rows import TokenSequence
from hecopipe.model import loss
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.spec import TrainSpec
from support.models import assert_same_weights, load
from support.reference import train_reference
from support.wired import WiredPipeline

LORA = TrainSpec(codec="fp32", lr=1e-2, microbatches=3)
FULL = TrainSpec(codec="fp32", lr=1e-3, microbatches=3, full=True)


def changed(spec, **changes):
    return spec.model_copy(update=changes)


def batches(count, lengths=(12, 7, 2)):
    def row(step, length):
        start = random.Random(f"{step} {length}").randrange(16)
        tokens = [(start + i) % 16 for i in range(length + 1)]
        return TokenSequence(tokens[:-1], tokens[1:])

    return [[row(step, length) for length in lengths] for step in range(count)]


@pytest.mark.parametrize(
    ("spec", "plan"),
    [
        (LORA, {}),
        (changed(LORA, recompute=True), {}),
        (LORA, {"shares_head": True, "slices": 3}),
        (FULL, {}),
        (FULL, {"ring": True}),
    ],
    ids=["lora", "recomputing", "all-at-once", "tied", "ring"],
)
def test_overlapped_steps_give_the_weights_of_one_process_that_lags(
    tiny_gpt2, tmp_path, spec, plan, device
):
    spec = changed(spec, staleness="1")
    losses, expected = train_reference(tiny_gpt2, spec, batches(6))
    fresh, _ = train_reference(tiny_gpt2, changed(spec, staleness="0"), batches(6))
    pipeline = WiredPipeline(tiny_gpt2, spec, [1, 2, 1], device=device, **plan)
    assert pipeline.train(batches(6)) == pytest.approx(losses, abs=1e-5)
    assert losses != pytest.approx(fresh, abs=1e-3)
    assert pipeline.most_open == 2
    assert_same_weights(load(pipeline.export(tmp_path)), expected)


def test_trained_token_rows_learn_with_overlapped_steps(tiny_gpt2):
    def rows(split):
        spec = changed(LORA, staleness="1", trained_tokens=(3, 5))
        pipeline = WiredPipeline(tiny_gpt2, spec, split)
        pipeline.train(batches(5))
        name, ends = "transformer.wte.token_rows", pipeline.stages.values()
        return [stage.optimizer.parameters[name] for stage in ends]

    (alone,), (first, last) = rows([4]), rows([2, 2])
    assert alone.abs().mean() > 1e-3
    assert torch.equal(first, last)
    torch.testing.assert_close(first, alone, atol=1e-5, rtol=0)


def test_neither_timing_nor_evaluation_changes_a_lossy_overlapped_run(tiny_gpt2):
    spec, data = TrainSpec(lr=1e-2, staleness="1"), batches(6, [32, 31, 30, 29, 28])
    eager, paused = (WiredPipeline(tiny_gpt2, spec, [2, 2], delivery_seed=s) for s in (1, 2))
    losses = []
    for step, rows in enumerate(data, 1):
        losses.append(paused.run_step(rows, step, learning_rate(step, 6, spec.peak_lr, None)))
        evaluated = paused.run_step(data[0])
    assert eager.train(data) == losses
    assert eager.run_step(data[0]) == evaluated


def test_evaluation_is_of_the_weights_that_are_exported(tiny_gpt2, tmp_path):
    pipeline, (rows,) = WiredPipeline(tiny_gpt2, changed(LORA, staleness="1"), [2, 2]), batches(1)
    pipeline.train(batches(4))
    exported = WiredPipeline(pipeline.export(tmp_path), LORA, [4])
    assert pipeline.run_step(rows) == pytest.approx(exported.run_step(rows), abs=1e-5)


@pytest.mark.parametrize("spec", [FULL, LORA], ids=["full", "lora"])
def test_another_plan_goes_on_exactly_from_a_checkpoint_of_overlapped_steps(
    tiny_gpt2, tmp_path, spec, device
):
    spec = changed(spec, staleness="1")
    _, expected = train_reference(tiny_gpt2, spec, batches(7))
    steps = [
        (rows, n, learning_rate(n, 7, spec.peak_lr, None), Name("0123abcd", n).unique() * (n == 3))
        for n, rows in enumerate(batches(7), 1)
    ]
    pipeline = WiredPipeline(tiny_gpt2, spec, [2, 2], device=device)
    pipeline.run_steps(steps[:5])
    plan = make_plan({"n1": 1, "n2": 1, "n0": 2}, ring=False, staleness=1)
    pipeline.move_to(plan, CheckpointStore(tmp_path))
    pipeline.run_steps(steps[3:])
    assert_same_weights(load(pipeline.export(tmp_path / "out")), expected)


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_checkpoint_opens_under_the_other_staleness(tiny_gpt2, tmp_path, staleness):
    pipeline = WiredPipeline(tiny_gpt2, changed(LORA, staleness=str(staleness)), [2, 2])
    first, second, rows = batches(3)
    pipeline.run_steps([(first, 1, 0.01), (second, 2, 0.01, Name("0123abcd", 2).unique())])
    saved = pipeline.run_step(rows)
    other = make_plan({"n0": 4}, ring=False, staleness=1 - staleness)
    pipeline.move_to(other, CheckpointStore(tmp_path))
    assert pipeline.run_step(rows, 3, 0.01) == pytest.approx(saved, abs=1e-6)


@pytest.mark.parametrize(
    ("spec", "plan"),
    [(FULL, {"slices": 4}), (LORA, {"slices": 2}), (LORA, {"shares_head": True})],
    ids=["full-slices", "lora-slices", "shared-head"],
)
def test_slices_and_a_shared_head_change_no_weight(tiny_gpt2, tmp_path, spec, plan, device):
    losses, expected = train_reference(tiny_gpt2, spec, batches(4))
    pipeline = WiredPipeline(tiny_gpt2, spec, [0, 3, 1], device=device, **plan)
    assert pipeline.train(batches(4)) == pytest.approx(losses, abs=1e-5)
    heads = sum(report.loss_sum > 0 for report in pipeline.reports)
    assert heads == 1 + pipeline.plan.shares_head
    assert_same_weights(load(pipeline.export(tmp_path)), expected)


def test_a_frozen_head_in_tiles_gives_the_loss_and_its_gradient(tiny_gpt2, monkeypatch, device):
    for name in ("_CPU_TILE_VALUES", "LOGITS_PER_CHUNK"):
        monkeypatch.setattr(loss, name, 1)
    data = [[TokenSequence([5, 70, 200, 9], [63, 64, 256, 0])]] * 3
    pipeline = WiredPipeline(tiny_gpt2, LORA, [4], device=device)
    assert pipeline.structure.has_plain_head
    assert pipeline.train(data) == pytest.approx(
        train_reference(tiny_gpt2, LORA, data)[0], abs=1e-5
    )
