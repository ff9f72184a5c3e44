"""Coded jobs on real workers, none of which is harmed."""

import io

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from hecopipe.bench.coding.tasks import digits
from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.data.batches import count_targets, training_batch
from hecopipe.schema.spec import TrainSpec
from support.cluster import assert_refused, hecopipe
from support.images import write_cifar, write_folder, write_resnet
from support.models import assert_same_weights, load
from support.reference import batch_loss, rows_of, train_reference


def train_images(cluster, model, data, out, *options):
    files = f"--model={model}", f"--data={data}", f"--out={out}"
    return hecopipe("train", f"--scheduler={cluster.scheduler}", *files, *options)


@pytest.mark.parametrize(
    ("options", "gradients"),
    [
        ("--scheme=dgd --workers=4 --full --codec=fp32", 1),
        ("--scheme=dgd --workers=3 --microbatches=2 --codec=fp32", 1),
        ("--scheme=gc-fr --workers=4 --stragglers=1", 2),
        ("--scheme=dgd --workers=2 --stages=2 --codec=fp32", 1),
        ("--scheme=gc-cr --workers=4 --stragglers=2 --full", 3),
    ],
)
def test_exact_schemes_are_single_process_training(
    cluster, tiny_gpt2, text_file, tmp_path, options, gradients
):
    # 14 does not divide among the workers, and an epoch ends in a short batch.
    common = "--batch-size=14", "--steps=8", "--lr=1e-3", "--seed=3"
    result = cluster.train(tiny_gpt2, text_file, tmp_path, *options.split(), *common)
    assert result.returncode == 0, result.stderr

    rows, held_out = rows_of(tiny_gpt2, text_file).hold_out("")
    batches = [training_batch(rows, 14, 3, step) for step in range(1, 9)]
    assert min(map(len, batches)) < 14
    spec = TrainSpec(full="--full" in options, lr=1e-3, seed=3)
    losses, expected = train_reference(tiny_gpt2, spec, batches)
    assert [line["loss"] for line in read_metrics(tmp_path)] == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(tmp_path / "model"), expected)
    summary = read_summary(tmp_path)
    assert summary["eval_loss"] == pytest.approx(batch_loss(expected, list(held_out)).item(), 1e-5)
    assert summary["bits_per_value"]["gradients"] >= 32
    counts = [worker["gradients"] for worker in summary["workers"]]
    # A worker that is not waited for gives its gradient up, but each step has them all once.
    assert max(counts) <= 8 * gradients and sum(counts) >= 8 * len(counts)


def test_pipelines_that_take_local_steps_end_near_one_process(
    cluster, tiny_gpt2, text_file, tmp_path
):
    options = "--workers=2", "--stages=2", "--local-steps=auto", "--steps=40", "--lr=2e-3", "--full"
    result = cluster.train(tiny_gpt2, text_file, tmp_path, *options)
    assert result.returncode == 0, result.stderr
    rows, held_out = rows_of(tiny_gpt2, text_file).hold_out("")
    batches = [training_batch(rows, 8, 0, step) for step in range(1, 41)]
    expected = train_reference(tiny_gpt2, TrainSpec(full=True, lr=2e-3), batches)[1]
    summary, got = read_summary(tmp_path), batch_loss(load(tmp_path / "model"), list(held_out))
    assert summary["eval_loss"] == pytest.approx(got.item(), abs=0.01)
    gain = summary["eval_loss_before"] - batch_loss(expected, list(held_out)).item()
    assert summary["eval_loss_before"] - summary["eval_loss"] > 0.8 * gain > 0
    assert summary["tokens"] == sum(map(count_targets, batches))
    assert "in node-" in (tmp_path / "report.html").read_text()


def test_what_a_default_run_leaves(cluster, tiny_gpt2, text_file, tmp_path):
    options = "--workers=4", "--steps=30", "--lr=1e-2", "--eval-every=20", "--gradient-bits=3"
    result = cluster.train(tiny_gpt2, text_file, tmp_path, *options, "--lora-dropout=0.1")
    assert result.returncode == 0, result.stderr
    left = {"model", "adapter", "metrics.jsonl", "summary.json", "report.html", "run.json"}
    assert {path.name for path in tmp_path.iterdir()} == left
    summary, metrics, model = read_summary(tmp_path), read_metrics(tmp_path), tmp_path / "model"
    assert (summary["spec"]["scheme"], summary["spec"]["stragglers"]) == ("pgc-fresh", 1)
    assert [line["step"] for line in metrics] == list(range(1, 31))
    assert [each["step"] for each in summary["evaluations"]] == [0, 20, 30]
    assert summary["eval_loss"] < summary["eval_loss_before"] - 0.1
    assert summary["staleness_max"] == max(line["staleness"] for line in metrics) <= 4
    assert all(len(line["stragglers"]) <= 1 for line in metrics)
    assert all(worker["gradients"] <= 30 for worker in summary["workers"])
    assert summary["bits_per_value"]["gradients"] < 3.5
    assert 0 < summary["bits_per_value"]["weights"] < 10
    assert "node-3" in (tmp_path / "report.html").read_text()

    held_out = list(rows_of(tiny_gpt2, text_file).hold_out("")[1])
    assert summary["eval_loss"] == pytest.approx(batch_loss(load(model), held_out).item(), abs=1e-3)
    adapted = PeftModel.from_pretrained(load(tiny_gpt2), tmp_path / "adapter")
    assert_same_weights(adapted.merge_and_unload(), load(model))


@pytest.mark.parametrize(
    "options",
    [
        "--scheme=is-sgd --codec=int8",
        "--scheme=is-gc --copies=3 --codec=bf16",
        "--scheme=pgc-fr --eval-every=5",
        "--scheme=pgc-cr --stragglers=2 --carrier=grpc",
    ],
)
def test_the_other_schemes_learn(cluster, tiny_gpt2, text_file, tmp_path, options):
    common = "--workers=4", "--full", "--steps=20", "--lr=1e-2"
    result = cluster.train(tiny_gpt2, text_file, tmp_path, *common, *options.split())
    assert result.returncode == 0, result.stderr
    summary = read_summary(tmp_path)
    assert summary["eval_loss"] < summary["eval_loss_before"] - 1.5
    assert (summary["staleness_max"] > 0) == ("pgc" in options)


@pytest.mark.parametrize("source", ["folder", "cifar"])
def test_a_resnet_learns_digits(cluster, tmp_path, source):
    train, held_out = digits()
    if source == "cifar":
        data, options, held_out = write_cifar(tmp_path / "data"), ["--scheme=gc-cr"], held_out[:100]
    else:
        data, held_out = write_folder(tmp_path / "data", train[::2]), held_out[:100]
        options = [f"--eval-data={write_folder(tmp_path / 'unseen', held_out)}"]
    options += "--workers=3", "--batch-size=48", "--steps=40", "--lr=1e-2", "--image-size=32"
    out = tmp_path / "out"
    result = train_images(cluster, write_resnet(tmp_path / "resnet"), data, out, *options)
    assert result.returncode == 0, result.stderr
    assert "images/s" in result.stdout

    model = AutoModelForImageClassification.from_pretrained(out / "model")
    images = [Image.open(io.BytesIO(png)) for _, png in held_out]
    images = [(i.resize((32, 32)) if source == "cifar" else i).convert("RGB") for i in images]
    with torch.no_grad():
        logits = model(
            **AutoImageProcessor.from_pretrained(out / "model")(images, return_tensors="pt")
        ).logits
    labels, summary = torch.tensor([label for label, _ in held_out]), read_summary(out)
    # With the batch-norm statistics that it came with, it would be near chance.
    assert (logits.argmax(dim=1) == labels).float().mean() > 0.7
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert summary["eval_loss"] == pytest.approx(loss, abs=0.02)
    assert model.config.id2label[7] == ("digit 7" if source == "cifar" else "7")


def test_what_does_not_go_together_is_refused(cluster, tiny_gpt2, text_file, tmp_path):
    resnet, out = write_resnet(tmp_path / "resnet"), tmp_path / "out"
    images = write_folder(tmp_path / "data", digits()[1][:3])
    for model, data, options, words in [
        (resnet, images, [], ["image classifier", "--workers"]),
        (resnet, images, ["--workers=3"], ["2 rows", "--workers 2"]),
        (resnet, images, ["--workers=1", "--lora-rank=4"], ["--lora-rank"]),
        (resnet, text_file, ["--workers=1"], ["cannot learn from sums.txt"]),
        (tiny_gpt2, images, ["--workers=1"], ["language model", "data.tar"]),
        (tiny_gpt2, text_file, ["--workers=40"], ["fewer than the workers", "--seq-len"]),
    ]:
        assert_refused(train_images(cluster, model, data, out, *options), *words)


def test_divergence_is_named(cluster, tiny_gpt2, text_file, tmp_path):
    result = cluster.train(tiny_gpt2, text_file, tmp_path, "--workers=2", "--full", "--lr=1e30")
    assert_refused(result, "diverged at step", status=1)
