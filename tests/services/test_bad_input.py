import shutil
import socket

import pytest
import torch

from hecopipe.bench.runs import read_metrics
from support.cluster import assert_refused, free_port, hecopipe


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--data=no such file.txt", ["no such file.txt", "No such file"]),
        ("--data=/dev/null", ["a pipe or a device"]),
        ("--text-column=body", ["--text-column 'body' is not among"]),
        ("--eval-data=gone.txt", ["gone.txt"]),
        ("--model=./nowhere", ["no model folder ./nowhere"]),
        ("--model=not a name", ["no model 'not a name'"]),
        ("--stages=5", ["5 stages", "4 blocks"]),
        ("--split=1,1", ["adds up to 2", "has 4"]),
        ("--seq-len=65", ["--seq-len 65", "64"]),
        ("--steps=-1", ["--steps -1"]),
        ("--device=cpu", ["--device is for a local run"]),
    ],
)
def test_a_bad_job_is_refused(cluster, tiny_gpt2, text_file, tmp_path, option, words):
    assert_refused(cluster.train(tiny_gpt2, text_file, tmp_path / "out", option), *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "word"), [("", "empty"), ("a", "two tokens"), ("short", "too few")]
)
def test_too_little_text_is_refused(cluster, tiny_gpt2, tmp_path, text, word):
    (tmp_path / "little.txt").write_text(text)
    result = cluster.train(tiny_gpt2, tmp_path / "little.txt", tmp_path / "out", "--steps=1")
    assert_refused(result, "little.txt", word)


@pytest.mark.parametrize(
    ("pattern", "content", "word"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", b"{", "config.json is not valid"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"half a download", "weights do not load"),
        ("tokenizer*", None, "tokenizer"),
    ],
)
def test_a_damaged_model_is_refused(
    cluster, tiny_gpt2, text_file, tmp_path, pattern, content, word
):
    model = shutil.copytree(tiny_gpt2, tmp_path / "model")
    for path in model.glob(pattern):
        path.write_bytes(content) if content else path.unlink()
    assert_refused(cluster.train(model, text_file, tmp_path / "out"), word)


def test_an_unknown_model_is_refused_in_a_local_run(text_file, tmp_path):
    options = "--model=nobody/nothing", f"--data={text_file}", f"--out={tmp_path / 'out'}"
    result = hecopipe("train", *options, environment={"HF_HUB_OFFLINE": "1"})
    assert_refused(result, "nobody/nothing")
    assert not (tmp_path / "out").exists()


def test_an_earlier_run_is_kept(cluster, tiny_gpt2, text_file, tmp_path):
    (tmp_path / "summary.json").write_text("precious")
    assert_refused(cluster.train(tiny_gpt2, text_file, tmp_path), "already holds a run")
    assert_refused(cluster.train(tiny_gpt2, text_file, tmp_path, "--overwrite", "--stages=9"))
    assert (tmp_path / "summary.json").read_text() == "precious"


def test_divergence_names_its_step_and_saves_no_model(cluster, tiny_gpt2, text_file, tmp_path):
    result = cluster.train(tiny_gpt2, text_file, tmp_path, "--full", "--lr=1e30", "--steps=9")
    assert_refused(result, f"diverged at step {len(read_metrics(tmp_path)) + 1}", status=1)
    assert not (tmp_path / "model").exists()


def test_no_scheduler_at_that_address(tiny_gpt2, text_file, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    assert_refused(hecopipe("status", environment={"HECOPIPE_SCHEDULER": address}), address)
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path}"
    assert_refused(hecopipe("train", f"--scheduler={address}", *files), "no scheduler", address)


@pytest.mark.parametrize("service", ["scheduler", "node"])
def test_a_port_in_use(cluster, tmp_path, service):
    with socket.create_server(("127.0.0.1", 0)) as other:
        for taken in (f"127.0.0.1:{other.getsockname()[1]}", cluster.scheduler):
            assert_refused(hecopipe(service, f"--listen={taken}", f"--state={tmp_path}"), "in use")


@pytest.mark.parametrize("service", ["scheduler", "node"])
def test_listening_beyond_loopback_needs_insecure(tmp_path, service):
    assert_refused(hecopipe(service, "--listen=0.0.0.0:0", f"--state={tmp_path}"), "--insecure")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_never_trains_on_the_cpu(tiny_gpt2, text_file, tmp_path):
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path}"
    assert_refused(hecopipe("train", *files, "--stages=1", "--device=cuda"), "--device cuda")
    assert read_metrics(tmp_path) == []
