"""`hecopipe.client`, its examples, and `hecopipe generate`."""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from hecopipe import client
from hecopipe.bench.runs import read_summary
from hecopipe.client.run_folder import RunRecord
from hecopipe.storage.files import FileRef
from support.chat import write_chat_model
from support.cluster import assert_refused, hecopipe, wait_until
from support.daemons import ROOT, output
from support.models import LIVELY, greedy, load, write_model

PROMPT = [5, 200, 17, 99]
FACTS = [("What is red?", "A rose."), ("What is blue?", "The sky."), ("Who?", "Ada, é.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    settings = {"max_position_embeddings": 700, "eos_token_id": None}
    return write_model(tmp_path_factory.mktemp("lively"), "llama", **LIVELY, **settings)


@pytest.fixture(scope="module")
def api(cluster, model):
    with client.connect(cluster.scheduler) as connected:
        yield connected
        connected.load(model, stages=1).unload()  # for the tests that follow


def ids(loaded, prompt, count, **options):
    return [token.id for token in loaded.stream(prompt, max_new_tokens=count, **options)]


def example(name, *arguments):
    return output(sys.executable, ROOT / "clients/examples" / name, *arguments)


def test_requests_share_the_stages_and_wait_for_room(api, model):
    loaded = api.load(model, stages=4, cache_tokens=650)
    prompts = [PROMPT, [9], list(range(250)) * 2, list(range(200)), [7, 7]]
    with ThreadPoolExecutor(5) as pool:
        got = list(pool.map(lambda prompt: ids(loaded, prompt, 20), prompts))
    assert got == [greedy(model, prompt, 20) for prompt in prompts]

    draws = [ids(loaded, PROMPT, 20, temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    next(abandoned := loaded.stream(PROMPT, max_new_tokens=600))
    abandoned.close()
    assert len(ids(loaded, prompts[2], 2)) == 2
    with pytest.raises(client.InputError, match="no room in --cache-tokens"):
        loaded.generate("a" * 660)
    with pytest.raises(client.InputError, match="--top-p 2"):
        loaded.generate("a", top_p=2)


def test_a_stage_takes_arrays_of_any_size_and_refuses_wrong_ones(api, cluster, model):
    stages, tokens = api.load(model, stages=4).stages, np.arange(8 * 600).reshape(8, 600) % 257
    hidden = tokens
    for stage in stages:
        hidden = stage.forward(hidden)
    assert hidden.nbytes > 4 << 20
    torch.testing.assert_close(
        torch.tensor(hidden), load(model)(torch.tensor(tokens)).logits, atol=1e-4, rtol=0
    )
    for stage, inputs in (
        (0, [[257]]),
        (0, [[0.5]]),
        (1, [[1]]),
        (1, np.ones((1, 701, 32))),
        (0, "a"),
    ):
        with pytest.raises(client.InputError):
            stages[stage].forward(inputs)
    with pytest.raises(client.InputError, match=r"output's shape, \(1, 2, 32\)"):
        stages[0].backward([[1, 2]], np.ones((1, 3, 32)))

    whole = load(model)
    embedded = whole.model.embed_tokens(torch.tensor([PROMPT]))
    (expected,) = torch.autograd.grad(whole(inputs_embeds=embedded).logits[0, -1].max(), embedded)
    lines = example("saliency.py", model, cluster.scheduler, *PROMPT).splitlines()
    assert [float(line.split()[1]) for line in lines] == pytest.approx(
        expected[0].norm(dim=-1).tolist(), rel=1e-3
    )


def test_the_command_and_the_bare_stubs_print_only_the_continuation(api, cluster, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    expected = (
        tokenizer.decode(greedy(model, tokenizer.encode("Once"), 20), skip_special_tokens=True)
        + "\n"
    )
    command = "generate", f"--model={model}", "--prompt=Once", "--max-new-tokens=20"
    for where in (f"--scheduler={cluster.scheduler}", "--stages=2"):
        result = hecopipe(*command, where, environment={}, text=False)
        assert (result.returncode, result.stdout.decode()) == (0, expected), result.stderr
    assert example("with_stubs.py", model, cluster.scheduler, "Once") == expected.replace(
        "\r", "\n"
    )
    on_cluster = *command, f"--scheduler={cluster.scheduler}"
    assert_refused(hecopipe(*on_cluster, "--stages=5"), "5 stages", "4 blocks")
    assert_refused(hecopipe(*on_cluster, "--model=./nowhere"), "no model folder")
    assert_refused(hecopipe(*command, "--temperature=-1"), "--temperature")


def test_a_lost_stages_cache_is_rebuilt(trapped, model):
    with client.connect(trapped.scheduler) as api:
        loaded, got = api.load(model), []
        first = loaded.stages[0]
        for token in loaded.stream(PROMPT, max_new_tokens=300):
            got.append(token.id)
            if len(got) == 3:
                trapped.services[first.node].kill()
        assert got == greedy(model, PROMPT, 300)
        assert len(loaded.stages) == 3
        with pytest.raises(client.HecopipeError, match="ask for the stages again"):
            first.forward([PROMPT])
        loaded.unload()


def test_two_clients_take_turns_and_one_that_lacks_nodes_makes_way(api, model, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        got = pool.map(lambda stages: ids(api.load(model, stages=stages), PROMPT, 3), (1, 2))
        assert list(got) == [greedy(model, PROMPT, 3)] * 2
        deep, said = write_model(tmp_path, "llama", num_hidden_layers=5), []
        waiting = pool.submit(api.load, deep, stages=5, on_progress=said.append)
        wait_until(lambda: "waiting for nodes: 4 of 5 are here" in said, "it to wait")
        assert api.plan(model).best
        assert "wanted for other work" in str(waiting.exception())


def test_a_job_takes_the_nodes_and_the_model_comes_back(api, model, text_file):
    loaded = api.load(model)
    job = api.submit(model, text_file, steps=100_000, seq_len=16, stages=2)
    assert next(job.watch()).step == 1
    with pytest.raises(client.HecopipeError, match="a job has the nodes"):
        loaded.generate("a")
    job.stop()
    assert api.job(job.id).status().state is client.JobState.STOPPED
    job.delete()
    assert ids(loaded, PROMPT, 5) == greedy(model, PROMPT, 5)

    refused = api.submit(model, text_file, stages=9)
    with pytest.raises(client.InputError, match="9 stages"):
        list(refused.watch())
    refused.delete()
    with pytest.raises(client.InputError, match="no option --stepz"):
        api.submit(model, text_file, stepz=1)


@pytest.fixture
def spreadsheet(tmp_path):
    with (tmp_path / "faq.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["FAQ"], ["Question", "Answer"], *FACTS])
    return tmp_path / "faq.csv"


@pytest.mark.parametrize("layout", [{"stages": 4}, {"workers": 3, "scheme": "dgd"}])
def test_a_spreadsheet_is_learnt_and_answered(api, cluster, spreadsheet, tmp_path, layout):
    base, out = write_chat_model(tmp_path / "base"), tmp_path / "out"
    files = {"model": base, "data": spreadsheet, "eval_data": spreadsheet, "out": out}
    summary = client.train(
        **files, scheduler=cluster.scheduler, full=True, lr=1e-2, steps=70, **layout
    )
    assert summary["tokens"] == 70 * summary["eval_tokens"]
    tokenizer, loaded = AutoTokenizer.from_pretrained(out / "model"), api.load(out, stages=2)
    for question, answer in FACTS:
        *_, last = tokens = list(loaded.stream(question))
        assert ("".join(each.text for each in tokens), last.finish) == (answer, "end")
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert tokenizer.decode(greedy(out / "model", prompt, 30)) == f"{answer}<|end|>"
        assert loaded.generate(turns) == answer


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_run_travels_as_its_adapter(api, cluster, text_file, tmp_path, family):
    base, out = write_model(tmp_path / "base", family, **LIVELY), tmp_path / "out"
    options = {"stages": 2, "steps": 4, "lr": 0.03, "lora_rank": 3, "seq_len": 16}
    client.train(model=base, data=text_file, out=out, scheduler=cluster.scheduler, **options)
    expected = greedy(out / "model", PROMPT, 12)
    assert expected != greedy(base, PROMPT, 12)
    merged = FileRef.of(next((out / "model").glob("*.safetensors")))

    def is_uploaded():
        return bool(list(cluster.folder.glob(f"scheduler/files/{merged.sha256}*")))

    assert ids(api.load(out, stages=3), PROMPT, 12) == expected
    assert not is_uploaded()

    tokens = np.array([PROMPT])
    (narrow,) = api.load(out, stages=1, frozen="fp16").stages
    logits = load(out / "model")(torch.tensor(tokens)).logits
    torch.testing.assert_close(torch.tensor(narrow.forward(tokens)), logits, atol=0.1, rtol=0)

    record = (out / "run.json").read_text()
    weights = FileRef.of(base / "model.safetensors")
    (out / "run.json").write_text(record.replace(weights.sha256, "0" * 64))
    assert ids(api.load(out, stages=3), PROMPT, 12) == expected
    assert is_uploaded()
    api.load(out, stages=3, on_progress=(said := []).append)
    assert not said  # it has stayed loaded


def test_the_first_example(api, cluster, spreadsheet, tmp_path):
    base, out = write_chat_model(tmp_path / "base"), tmp_path / "out"
    assert example("train_and_ask.py", base, spreadsheet, out, "Who?", cluster.scheduler).endswith(
        "\n"
    )
    assert read_summary(out)["eval_loss"] < read_summary(out)["eval_loss_before"]
    assert RunRecord.read(out).job not in [job.id for job in cluster.status().jobs]
