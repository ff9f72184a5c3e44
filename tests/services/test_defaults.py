"""What a new user gets: a small file is learned, the result stops, and each loss has its name."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from hecopipe import client
from hecopipe.bench.runs import read_metrics, read_summary
from support.cluster import assert_refused, hecopipe
from support.models import greedy, load
from support.templated import END, write_templated_model

FAQ = Path(__file__).parents[1] / "data/inputs/faq.jsonl"
PAIRS = [tuple(json.loads(line).values()) for line in FAQ.read_text().splitlines()]


def train(cluster, model, out, *options, data=FAQ):
    files = f"--model={model}", f"--data={data}", f"--out={out}"
    return hecopipe("train", f"--scheduler={cluster.scheduler}", *files, *options)


def answer(model, folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def test_a_small_file_is_learned_whole_and_the_run_shows_it(cluster, tmp_path):
    model, out = write_templated_model(tmp_path / "model", "plain"), tmp_path / "my run"
    result = train(cluster, model, out, "--stages=2")
    assert result.returncode == 0, result.stderr
    tuned, summary = load(out / "model"), read_summary(out)
    assert [answer(tuned, model, q) for q, _ in PAIRS] == [f"{a}<|im_end|>" for _, a in PAIRS]
    assert {line["tokens"] for line in read_metrics(out)} == {sum(len(a) + 1 for _, a in PAIRS)}
    assert summary["eval_rows"] == summary["eval_rows_seen"] == 4
    for text in (result.stdout, result.stderr, (out / "report.html").read_text()):
        assert "oss on taught rows" in text and "held-out loss" not in text.lower()

    assert "prompt          When is bin day?\nanswer          Tuesday.\n" in result.stdout
    program, *arguments = shlex.split(result.stdout.rpartition("to ask more")[2])
    assert (program, hecopipe(*arguments).stdout) == ("hecopipe", "Tuesday.\n")


def test_a_given_length_and_given_rows_mean_what_they_say(cluster, tmp_path):
    model, other = write_templated_model(tmp_path / "model", "plain"), tmp_path / "other.jsonl"
    other.write_text('{"question": "Which way?", "answer": "Left."}\n')
    options = "--stages=1", "--epochs=3", "--batch-size=2", "--samples=0"
    for data, name in ((other, "held-out loss"), (FAQ, "loss on taught rows")):
        result = train(cluster, model, tmp_path / data.stem, *options, f"--eval-data={data}")
        assert result.stdout.startswith(name), result.stderr
        assert "answer" not in result.stdout
        metrics = read_metrics(tmp_path / data.stem)
        assert (len(metrics), max(line["lr"] for line in metrics)) == (6, 5e-4)


@pytest.mark.parametrize(
    ("layout", "tied"), [("--stages=2", False), ("--stages=2", True), ("--workers=2", False)]
)
def test_an_end_token_that_was_never_trained_is_learned(cluster, tmp_path, layout, tied):
    model, out = write_templated_model(tmp_path / "m", "untrained-end", tied=tied), tmp_path / "run"
    steps = 500 if tied else 100  # how soon the tied model learns varies widely with rounding
    result = train(cluster, model, out, layout, f"--steps={steps}", "--lr=5e-3", "--samples=1")
    assert result.returncode == 0, result.stderr
    assert "answer          Tuesday.\n" in result.stdout
    assert read_summary(out)["spec"]["trained_tokens"] == [END]
    merged, adapted = load(out / "model"), PeftModel.from_pretrained(load(model), out / "adapter")
    for tuned in (merged, adapted):
        assert answer(tuned, model, "When is bin day?") == "Tuesday.<|im_end|>"
    tokens = torch.tensor([[257, 5, END, 6]])
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=0)


def test_an_end_token_beyond_the_embedding_is_refused_before_training(cluster, tmp_path):
    model = write_templated_model(tmp_path / "model", "end-beyond-embedding")
    assert_refused(train(cluster, model, tmp_path / "run", "--stages=1"), "token 256", "only 256")
    assert not (tmp_path / "run").exists()


def test_generate_is_greedy_and_stops_at_any_of_the_models_end_tokens(cluster, tmp_path):
    model = write_templated_model(tmp_path / "model", "plain")
    prompt = AutoTokenizer.from_pretrained(model).encode("abc")
    tokens = greedy(model, prompt, 8)
    settings = {"do_sample": True, "temperature": 5.0, "eos_token_id": [END, tokens[3]]}
    (model / "generation_config.json").write_text(json.dumps(settings))
    with client.connect(cluster.scheduler) as connected:
        loaded = connected.load(model, stages=2)
        said = list(loaded.stream(prompt, max_new_tokens=8))
        loaded.unload()
    assert [each.id for each in said] == tokens[: tokens.index(tokens[3]) + 1]
    assert said[-1].finish == "end"
