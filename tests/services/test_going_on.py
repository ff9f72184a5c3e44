"""`--model RUN`, and `--resume` with more steps."""

import json

import pytest

from hecopipe import client
from hecopipe.bench.runs import read_metrics
from support.chat import write_chat_model


@pytest.fixture
def train(cluster, tmp_path):
    def run(out, rows=None, **options):
        if rows:
            options["data"] = tmp_path / f"{out}.csv"
            options["data"].write_text(
                "question,answer\n" + "".join(f"Q{n}?,A{n}.\n" for n in rows)
            )
            options |= {"scheduler": cluster.scheduler, "stages": 2, "samples": 0, "codec": "fp32"}
        return client.train(out=tmp_path / out, **options)

    return run


def adapter_config(run):
    return json.loads((run / "adapter/adapter_config.json").read_text())


def test_a_run_goes_on_with_the_same_adapter_and_dwells_on_added_rows(train, tmp_path):
    base = write_chat_model(tmp_path / "base")
    first = train("first", range(8), model=base, steps=6, lr=0.02, lora_rank=3)
    same = train("same", range(8), model=tmp_path / "first", steps=1)
    assert same["eval_loss_before"] == pytest.approx(first["eval_loss"], abs=1e-5)

    added = train("added", range(10), model=tmp_path / "first")
    assert added["steps"] == 25
    config = adapter_config(tmp_path / "added")
    assert (config["r"], config["base_model_name_or_path"]) == (3, str(base))

    base.rename(tmp_path / "moved")
    merged = train("merged", range(8), model=tmp_path / "first", steps=1)
    assert merged["eval_loss_before"] == pytest.approx(first["eval_loss"], abs=1e-4)
    assert merged["model"] == str(tmp_path / "first/model")
    with pytest.raises(client.InputError, match="its base is gone"):
        train("first", resume=True, steps=9)


@pytest.mark.parametrize("full", [False, True])
def test_more_steps_lengthen_a_complete_run(train, tmp_path, full):
    base, out = write_chat_model(tmp_path / "base"), tmp_path / "run"
    first = train("run", range(8), model=base, steps=4, lr=0.01, full=full)
    lines = read_metrics(out)
    for options, words in (({"steps": 3}, "4 steps are done"), ({"steps": 9, "seed": 1}, "--seed")):
        with pytest.raises(client.InputError, match=words):
            train("run", resume=True, **options)
    with pytest.raises(client.InputError, match="4 steps already"):
        train("run", resume=True, epochs=2)
    assert train("run", resume=True) == first

    train("run", resume=True, steps=6)
    longer = train("run", resume=True, steps=9)
    metrics = read_metrics(out)
    assert metrics[:4] == lines
    assert [each["step"] for each in metrics] == list(range(1, 10))
    assert sorted(seconds := [each["seconds"] for each in metrics]) == seconds
    assert metrics[4]["loss"] == pytest.approx(first["eval_loss"], abs=1e-4)
    assert (longer["steps"], longer["eval_loss_before"]) == (9, first["eval_loss_before"])
    assert longer["tokens"] == sum(each["tokens"] for each in metrics)
    assert longer["eval_loss"] < first["eval_loss"]
    assert train("run", resume=True) == longer
