import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.client.run_folder import RunRecord
from hecopipe.data.batches import training_batch
from hecopipe.schema.spec import TrainSpec
from support.cluster import start_hecopipe
from support.models import assert_same_weights, load, write_model
from support.reference import batch_loss, rows_of, train_reference


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("mode", ["--full", "--lora-rank=8"])
# With few rows the tied embeddings make a ring; with many, their gradients are swapped.
@pytest.mark.parametrize("batch_size", [6, 24])
def test_lossless_training_is_single_process_training(
    cluster, tiny_gpt2, text_file, tmp_path, stages, mode, batch_size
):
    options = (
        f"--stages={stages}",
        f"--batch-size={batch_size}",
        "--steps=6",
        "--lr=1e-3",
        "--seed=3",
    )
    result = cluster.train(tiny_gpt2, text_file, tmp_path, mode, "--codec=fp32", *options)
    assert result.returncode == 0, result.stderr

    spec = TrainSpec(full=mode == "--full", lr=1e-3, seed=3)
    rows, held_out = rows_of(tiny_gpt2, text_file).hold_out("")
    batches = [training_batch(rows, batch_size, 3, step) for step in range(1, 7)]
    losses, expected = train_reference(tiny_gpt2, spec, batches)
    assert [line["loss"] for line in read_metrics(tmp_path)] == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(tmp_path / "model"), expected)

    summary = read_summary(tmp_path)
    before, after = (batch_loss(m, list(held_out)).item() for m in (load(tiny_gpt2), expected))
    assert summary["eval_loss_before"] == pytest.approx(before, abs=1e-5)
    assert summary["eval_loss"] == pytest.approx(after, abs=1e-5)
    is_ring = spec.full and batch_size == 6
    assert ("head" in summary["stages"][0]["layers"]) == (is_ring or stages == 1)


def test_what_a_default_run_leaves(cluster, text_file, tmp_path):
    model, out = write_model(tmp_path / "base", "llama", hidden_size=128), tmp_path / "run"
    options = "--epochs=2", "--batch-size=32", "--microbatches=2", "--lr=1e-2"
    result = cluster.train(model, text_file, out, *options, f"--eval-data={text_file}")
    assert result.returncode == 0, result.stderr
    left = {"model", "adapter", "metrics.jsonl", "summary.json", "report.html", "run.json"}
    assert {path.name for path in out.iterdir()} == left
    assert result.stdout.startswith("loss on taught rows")
    assert "step 6/6" in result.stderr
    assert "\x1b" not in result.stderr

    rows, metrics, summary = rows_of(model, text_file), read_metrics(out), read_summary(out)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert (
        sum(line["tokens"] for line in metrics) == summary["tokens"] == 2 * (len(rows.tokens) - 1)
    )
    seconds = metrics[-1]["seconds"] - metrics[0]["seconds"]
    assert summary["tokens_per_s"] == pytest.approx(
        (summary["tokens"] - metrics[0]["tokens"]) / seconds
    )
    assert (summary["steps"], summary["recoveries"], summary["steps_redone"]) == (6, 0, 0)
    assert len(summary["stages"]) == 4
    bits = summary["bits_per_value"]
    assert max(bits.values()) < 16.5  # a link that is idle may get bf16
    coded_bytes = (bits["activations"] + bits["gradients"]) / 8 * 3 * 128 * summary["tokens"]
    assert coded_bytes < summary["wire_bytes"] < 1.5 * coded_bytes
    assert summary["queue_depth_mean"] > 0

    merged = load(out / "model")
    assert summary["eval_loss"] < summary["eval_loss_before"] - 0.1
    assert summary["eval_loss"] == pytest.approx(batch_loss(merged, list(rows)).item(), abs=2e-3)
    tokens = torch.tensor([AutoTokenizer.from_pretrained(out / "model").encode("1 and 2 make")])
    adapted = PeftModel.from_pretrained(load(model), out / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


def test_a_manual_split_is_honoured(cluster, tiny_gpt2, text_file, tmp_path):
    result = cluster.train(tiny_gpt2, text_file, tmp_path, "--steps=1", "--split=3,1,0")
    assert result.returncode == 0, result.stderr
    layers = [stage["layers"] for stage in read_summary(tmp_path)["stages"]]
    assert layers == ["embedding + blocks 0-2", "block 3", "head"]


def test_jobs_take_turns(cluster, tiny_gpt2, text_file, tmp_path):
    outs, options = (
        [tmp_path / "a", tmp_path / "b"],
        ["--steps=5", "--split=2,2", "--codec=int8", "--microbatches=2"],
    )
    runs = [
        start_hecopipe(*cluster.train_arguments(tiny_gpt2, text_file, o, *options)) for o in outs
    ]
    errors = [run.communicate()[1] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], errors
    assert read_summary(outs[0])["eval_loss"] == read_summary(outs[1])["eval_loss"]
    assert not {RunRecord.read(out).job for out in outs} & {j.id for j in cluster.status().jobs}


def test_a_run_can_go_on_from_its_own_model(cluster, tiny_gpt2, text_file, tmp_path):
    assert cluster.train(tiny_gpt2, text_file, tmp_path, "--steps=3").returncode == 0
    first = read_summary(tmp_path)
    result = cluster.train(
        tmp_path / "model", text_file, tmp_path, "--steps=2", "--full", "--overwrite"
    )
    assert result.returncode == 0, result.stderr
    assert read_summary(tmp_path)["eval_loss_before"] == pytest.approx(first["eval_loss"], abs=2e-3)
    assert len(read_metrics(tmp_path)) == 2
    assert not (tmp_path / "adapter").exists()
