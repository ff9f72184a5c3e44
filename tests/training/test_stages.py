import math
import random
from contextlib import nullcontext

import pytest
import torch

from hecopipe.checkpoint.manifest import Name
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.data.rows import TokenSequence
from hecopipe.model import loss
from hecopipe.model.device import Precision, choose_device
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.pipeline.messages import NO_TARGET
from hecopipe.scheduler.planner.cuts import make_plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.snapshot import Snapshot, read_parts
from support.models import assert_same_weights, load
from support.reference import batch_loss, train_reference
from support.wired import WiredPipeline

FULL = TrainSpec(full=True, codec="fp32", lr=1e-3)


def row(length, targets=None, seed=0):
    """Text with something to learn: it counts upwards."""
    start = random.Random(f"{length} {seed}").randrange(16)
    tokens = [(start + i) % 16 for i in range(length + 1)]
    untrained = length - (targets or length)
    return TokenSequence(tokens[:-1], [NO_TARGET] * untrained + tokens[1 + untrained :])


def batches(count):
    return [[row(12, seed=4 * step + i) for i in range(4)] for step in range(count)]


def gradients_of(pipeline, rows):
    """The gradients as the optimizer is given them."""
    seen = {}
    for stage in pipeline.stages.values():
        for name, parameter in stage.executor.model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p, name=name: seen.__setitem__(name, p.grad.clone())
            )
    pipeline.run_step(rows, step=1)
    return seen


@pytest.mark.parametrize("microbatches", [1, 2])
def test_rows_with_2_and_50_targets_give_one_gradient_however_they_are_split(
    tiny_gpt2, microbatches
):
    rows = [row(50, targets=2), row(50)]
    whole = load(tiny_gpt2)
    batch_loss(whole, rows).backward()
    expected = {name: p.grad for name, p in whole.named_parameters()}
    spec = FULL.model_copy(update={"microbatches": microbatches})
    pipeline = WiredPipeline(tiny_gpt2, spec, [1, 1, 1, 1], ring=True)
    torch.testing.assert_close(gradients_of(pipeline, rows), expected, atol=1e-6, rtol=1e-4)
    norm = math.sqrt(sum(each.square().sum() for each in expected.values()))
    assert [report.grad_norm for report in pipeline.reports] == pytest.approx([norm] * 4, rel=1e-5)


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("microbatches", [1, 2, 3])
def test_ragged_rows_and_a_short_batch_give_the_single_process_loss(
    tiny_gpt2, padding_side, microbatches
):
    spec = FULL.model_copy(update={"microbatches": microbatches})
    pipeline, whole = WiredPipeline(tiny_gpt2, spec, [1, 1, 1, 1]), load(tiny_gpt2)
    for step, rows in enumerate([[row(7), row(31), row(12)], [row(5)]], 1):
        expected = batch_loss(whole, rows, padding_side).item()
        assert pipeline.run_step(rows, step) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("split", "ring"),
    [([1, 1, 1, 1], False), ([0, 2, 1, 1], True), ([2, 2], True), ([2, 2], False)],
)
@pytest.mark.slow
def test_tied_embeddings_end_with_the_single_process_weights(
    tiny_gpt2, tmp_path, split, ring, device
):
    losses, expected = train_reference(tiny_gpt2, FULL, batches(20))
    pipeline = WiredPipeline(tiny_gpt2, FULL, split, ring=ring, device=device)
    assert pipeline.train(batches(20)) == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(pipeline.export(tmp_path)), expected)


@pytest.mark.parametrize("codec", ["adaptive", "bf16", "int8"])
@pytest.mark.slow
def test_lossy_codecs_learn_and_keep_the_tied_copies_equal(tiny_gpt2, codec, device):
    spec = TrainSpec(full=True, codec=codec, lr=1e-3)
    pipeline = WiredPipeline(tiny_gpt2, spec, [1, 1, 1, 1], device=device)
    losses, _ = train_reference(tiny_gpt2, FULL, batches(20))
    assert losses[-1] < losses[0] - 0.5
    assert pipeline.train(batches(20))[-1] == pytest.approx(losses[-1], abs=0.05)
    first, last = pipeline.stages["n0"].executor.model, pipeline.stages["n3"].executor.model
    assert torch.equal(first.transformer.wte.weight, last.lm_head.weight)


def test_the_network_does_not_change_a_lossy_run(tiny_gpt2):
    spec = TrainSpec(full=True, lr=1e-3, microbatches=4)
    runs = [WiredPipeline(tiny_gpt2, spec, [1, 1, 1, 1], delivery_seed=s) for s in (1, 2)]
    assert runs[0].train(batches(4)) == runs[1].train(batches(4))


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.slow
def test_each_flow_stays_in_step_while_its_precision_changes(tiny_gpt2, ring):
    spec = TrainSpec(full=True, lr=1e-3, microbatches=2, steps=16)
    pipeline = WiredPipeline(tiny_gpt2, spec, [2, 2], ring=ring, delivery_seed=1)
    large = [[row(16, seed=32 * step + i) for i in range(32)] for step in range(16)]
    losses, _ = train_reference(tiny_gpt2, FULL, large)
    sent_bits = []
    for step, rows in enumerate(large, 1):
        pipeline.settings.bits.update(dict.fromkeys(pipeline.plan.flows, (5, 16, 8, 5)[step % 4]))
        loss = pipeline.run_step(rows, step, learning_rate(step, 16, spec.peak_lr, None))
        sent_bits.append(min(each.bits for report in pipeline.reports for each in report.coded))
        pipeline.run_step([row(9)])
    assert loss == pytest.approx(losses[-1], abs=0.02)
    assert sent_bits[0] > 16
    assert sent_bits[-1] < 4.5, "no rotation was in use"


def test_dropout_is_seeded_whatever_the_cut(tiny_gpt2):
    def losses(split, dropout):
        spec = TrainSpec(codec="fp32", lr=1e-2, lora_dropout=dropout)
        pipeline = WiredPipeline(tiny_gpt2, spec, split)
        trained = pipeline.train(batches(4))
        assert pipeline.run_step([row(9)]) == pipeline.run_step([row(9)])
        return trained

    assert losses([4], 0.5) == pytest.approx(losses([1, 2, 1], 0.5), abs=1e-6)
    assert losses([4], 0.5) != pytest.approx(losses([4], 0.0), abs=1e-4)


def test_the_loss_in_chunks_is_the_loss(tiny_gpt2, monkeypatch):
    expected = WiredPipeline(tiny_gpt2, FULL, [2, 2]).train(batches(3))
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 5 * 257)
    assert WiredPipeline(tiny_gpt2, FULL, [2, 2]).train(batches(3)) == pytest.approx(expected)


def test_no_stage_steps_on_a_gradient_that_is_not_finite(tiny_gpt2):
    pipeline = WiredPipeline(tiny_gpt2, TrainSpec(full=True), [2, 2])
    pipeline.stages["n1"].executor.model.transformer.ln_f.bias.data[0] = math.inf
    pipeline.run_step(batches(1)[0], step=1, lr=0.1)
    assert all(math.isnan(report.grad_norm) for report in pipeline.reports)
    assert all(p.isfinite().all() for p in pipeline.stages["n0"].executor.model.parameters())


def test_the_lossless_codec_never_computes_in_bf16():
    assert not Precision.for_training(torch.device("cpu"), FULL).bf16
    assert not Precision.for_training(torch.device("cpu"), TrainSpec(compute="fp32")).bf16


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error():
    assert choose_device("auto").device.type == "cpu"
    with pytest.raises(InputError, match="--device cuda"):
        choose_device("cuda")


@pytest.mark.parametrize("spec", [FULL, TrainSpec(codec="fp32", lr=1e-2)], ids=["full", "lora"])
@pytest.mark.parametrize("then", [{"n0": 4}, {"n0": 1, "n1": 3}, {"n1": 3, "n2": 1, "n0": 0}])
@pytest.mark.slow
def test_any_plan_goes_on_from_a_checkpoint(tiny_gpt2, tmp_path, spec, then, device):
    _, expected = train_reference(tiny_gpt2, spec, batches(8))
    pipeline = WiredPipeline(tiny_gpt2, spec, [2, 2, 0], device=device)
    for step, rows in enumerate(batches(8), 1):
        if step == 5:
            pipeline.move_to(
                make_plan(then, ring=len(then) == 2 and spec.full), CheckpointStore(tmp_path)
            )
        checkpoint = Name("0123abcd", 4).unique() if step == 4 else ""
        pipeline.run_step(rows, step, learning_rate(step, 8, spec.peak_lr, None), checkpoint)
    assert_same_weights(load(pipeline.export(tmp_path / "out")), expected)


@pytest.mark.parametrize("free_bytes", [0, 1 << 40], ids=["borrowed", "copied"])
def test_a_checkpoint_is_of_its_step_however_late_it_is_written(
    tiny_gpt2, tmp_path, monkeypatch, free_bytes
):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: free_bytes)
    pipeline, checkpoint_store = WiredPipeline(tiny_gpt2, FULL, [4]), CheckpointStore(tmp_path)
    pipeline.run_step(batches(1)[0], 1, 0.1, Name("0123abcd", 1).unique())
    model = pipeline.stages["n0"].executor.model
    then = {name: each.detach().clone() for name, each in model.named_parameters()}
    with pytest.raises(AssertionError, match="stuck") if not free_bytes else nullcontext():
        pipeline.run_step(batches(2)[1], 2, 0.1)
    saved = dict(
        read_parts(
            checkpoint_store, [part.file for part in pipeline.snapshots[0].write(checkpoint_store)]
        )
    )
    assert all(torch.equal(saved[name], weight) for name, weight in then.items())
    pipeline.stages["n0"].advance()
    assert not torch.equal(model.transformer.ln_f.bias, then["transformer.ln_f.bias"])


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    snapshot = Snapshot(Name("0123abcd", 1).unique(), {"w": torch.tensor([math.nan])}, str)
    with pytest.raises(HecopipeError, match="w is not finite"):
        snapshot.write(CheckpointStore(tmp_path))
    assert not list(tmp_path.rglob("*.safetensors"))
