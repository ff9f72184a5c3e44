"""`--model RUN`, and `--resume` with more steps."""

import json

import pytest
from transformers import AutoTokenizer

from hecopipe import client
from hecopipe.bench.runs import read_metrics
from support.chat import write_chat_model
from support.cluster import hecopipe
from support.models import assert_same_weights, load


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


@pytest.mark.parametrize("full", [False, True])
def test_a_lengthened_run_that_gets_worse_keeps_its_weights(train, tmp_path, full):
    base, unseen = write_chat_model(tmp_path / "base"), tmp_path / "unseen.csv"
    # Long, so that the end token, which training does teach, hardly counts.
    unseen.write_text(f"question,answer\nWhy?,{'zyxwvutsrqponmlkjihgfedcb' * 2}\n")
    first = train("run", range(8), model=base, eval_data=unseen, steps=2, lr=0.002, full=full)
    before = load(tmp_path / "run/model")
    longer = train("run", resume=True, steps=9, lr=0.2)
    assert (longer["best_step"], longer["eval_loss"]) == (2, first["eval_loss"])
    assert longer["model"] == str(base)
    assert_same_weights(load(tmp_path / "run/model"), before)


def test_a_run_whose_lengthening_is_deleted_is_as_it_was(train, cluster, tmp_path):
    out = tmp_path / "run"
    first = train("run", range(8), model=write_chat_model(tmp_path / "base"), steps=2)
    job_id = hecopipe(
        "train", "--resume", f"--out={out}", "--steps=99999", "--detach"
    ).stdout.strip()
    with client.connect(cluster.scheduler) as api:
        api.job(job_id).stop()
        api.job(job_id).delete()
    with pytest.raises(client.InputError, match="as it was before"):
        train("run", resume=True)
    assert train("run", resume=True) == first


def test_a_template_that_an_earlier_run_taught_is_kept(
    train, cluster, tiny_gpt2, text_file, tmp_path
):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    options = {"steps": 1, "stages": 1, "samples": 0, "scheduler": cluster.scheduler}
    train("chats", model=tiny_gpt2, data=chats, **options)
    train("text", model=tmp_path / "chats", data=text_file, **options)
    assert "Assistant:" in AutoTokenizer.from_pretrained(tmp_path / "text/model").chat_template
