"""Exporting the best step, and starting from an adapter, in every layout."""

import pytest
from peft import PeftModel

from hecopipe.schema.request import EarlierPart, Evaluated, Start
from hecopipe.storage.files import FileRef
from support.models import load
from support.reference import batch_loss, rows_of
from support.virtual.jobs import LOSSLESS, NO_BACKUPS, PIPELINE, WORKERS

LAYOUTS = [PIPELINE, WORKERS, {"workers": 2, "local_steps": "auto"}]
# The held-out text has none of the taught letters, so the better those are learned the worse it is.
OVERFIT = LOSSLESS | {"lr": 0.02, "steps": 40, "full": True}


@pytest.fixture
def unlike(virtual, text_file, tmp_path):
    virtual.data = text_file.parent / "few.txt"
    virtual.data.write_text("abcabd" * 20)
    virtual.eval_data = text_file.parent / "unlike.txt"
    virtual.eval_data.write_text("xyz uvw " * 8)
    return virtual


def exported_loss(virtual, small_model):
    rows = list(rows_of(small_model, virtual.eval_data))
    return batch_loss(load(virtual.job.results_folder / "model"), rows).item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_that_overfits_exports_its_best_step(unlike, small_model, layout):
    unlike.start_all("abc").submit(**OVERFIT, **layout, **NO_BACKUPS)
    unlike.wait_until(lambda: unlike.job.status.step > 25)
    unlike.kill("scheduler")
    unlike.start("scheduler")
    summary = unlike.finish()
    _, *losses = (each["loss"] for each in summary["evaluations"])
    assert (summary["steps"], len(losses), summary["best_step"]) == (
        40,
        4,
        10 + 10 * losses.index(min(losses)),
    )
    assert summary["eval_loss"] == min(losses) < losses[-1] - 0.1
    assert exported_loss(unlike, small_model) == pytest.approx(min(losses), abs=1e-4)
    assert "weights of that step are exported" in unlike.notes


def test_keep_last_exports_the_last_step(unlike, small_model):
    unlike.start_all("abc").submit(**OVERFIT, **PIPELINE, eval_every=10, keep_last=True)
    summary = unlike.finish()
    assert (summary["best_step"], summary["eval_loss"]) == (40, summary["evaluations"][-1]["loss"])
    assert exported_loss(unlike, small_model) == pytest.approx(summary["eval_loss"], abs=1e-4)


def test_the_last_step_is_exported_if_the_best_went_with_a_disk(unlike, small_model):
    unlike.start_all("abc").submit(**OVERFIT, **PIPELINE, **NO_BACKUPS)
    unlike.wait_until(lambda: unlike.job.status.step > 25)
    for part in unlike.folder.glob("b/checkpoints/*-step-00000010-*/*.safetensors"):
        part.unlink()
    summary = unlike.finish()
    assert summary["best_step"] == 40
    assert "its weights are lost" in unlike.notes
    assert exported_loss(unlike, small_model) == pytest.approx(summary["eval_loss"], abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_lengthened_job_goes_on_from_the_adapter_with_the_next_rows(
    virtual, small_model, text_file, layout
):
    options = LOSSLESS | layout | {"lr": 0.02, "trained_tokens": (7, 3)}
    virtual.start_all("abc").submit(**options, steps=6, lora_rank=3)
    first = virtual.finish()
    adapter = virtual.job.results_folder / "adapter/adapter_model.safetensors"
    adapter = adapter.rename(text_file.parent / "adapter_model.safetensors")
    earlier = EarlierPart(6, 6, 0.02, True, (Evaluated(0, 0, 9.0),))
    virtual.start_from = Start(FileRef.of(adapter), 3, (7, 3), earlier=earlier)
    virtual.job_id = "0000000b"
    virtual.submit(**options, steps=10, eval_every=6)
    second = virtual.finish()
    assert [each.step for each in virtual.metrics()] == [7, 8, 9, 10]
    assert [each["loss"] for each in second["evaluations"][:2]] == pytest.approx(
        [9.0, first["eval_loss"]], abs=1e-5
    )
    assert second["eval_loss"] < first["eval_loss"] < first["eval_loss_before"]
    assert (second["steps"], second["steps_redone"], second["tokens"]) == (10, 0, 640)
    tuned = PeftModel.from_pretrained(load(small_model), virtual.job.results_folder / "adapter")
    assert tuned.peft_config["default"].r == 3
