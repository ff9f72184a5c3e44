"""Whole jobs in which the precision, or the plan, has to follow what is measured."""

import random
import signal
import string
from html.parser import HTMLParser

import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.bench.uneven import slowed
from support.cluster import Cluster, finish, hecopipe, next_steps, start_hecopipe, wait_until
from support.models import assert_same_weights, load, write_model

SHORT_WINDOWS = "from hecopipe.scheduler.planner import revision\nrevision.WINDOW_S = 2.0\n"
WORK = "--batch-size=8", "--seq-len=64", "--lr=1e-3"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not [v for k, v in attributes if k.endswith(("src", "href")) and v[0] != "#"]

    def handle_data(self, text):
        self.text += text


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "<b>deep & $wide$"
    return write_model(folder, "gpt2", hidden_size=128, num_hidden_layers=8)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    with Cluster(folder) as cluster:
        cluster.start_scheduler(patch=SHORT_WINDOWS)
        for name in ("a", "b"):
            cluster.start_node(name, is_timed=True)
        cluster.wait_for_nodes(2)
        yield cluster


def blocks(out):
    return {stage["node"]: stage["blocks"] for stage in read_summary(out)["stages"]}


def test_bits_fall_to_the_floor_on_a_slow_link_and_the_report_says_so(deep_model, tmp_path):
    # Text that repeats would be predicted, and leave even this link with room.
    text_file = tmp_path / "random.txt"
    text_file.write_text("".join(random.Random(0).choices(string.ascii_letters + " ", k=12_000)))
    (tmp_path / "slow.toml").write_text("rate_mbit = 0.5")
    out, scenario = tmp_path / "out", f"--scenario={tmp_path / 'slow.toml'}"
    files = f"--model={deep_model}", f"--data={text_file}", f"--out={out}"
    options = "--stages=2", "--steps=12", "--tolerance=0.001"  # a floor above what the link carries
    result = hecopipe("train", *files, *WORK, *options, scenario)
    assert result.returncode == 0, result.stderr
    last = read_metrics(out)[-1]
    assert "quality floor" in last["reason"]
    assert last["activation_bits"] + last["gradient_bits"] < 7
    assert 0 < last["damage"] < 0.04

    page = Page(out / "report.html")
    assert "The links." in page.text
    assert "<b>deep & $wide$" in page.text
    assert page.tags.count("svg") == 2
    assert not {"b", "script"} & set(page.tags)


@pytest.mark.alone
def test_bits_rise_where_the_link_has_room(pair, deep_model, text_file, tmp_path):
    options = (
        "--steps=40",
        "--split=4,4",
        "--microbatches=2",
        "--gradient-bits=3",
        "--eval-every=15",
    )
    result = pair.train(deep_model, text_file, tmp_path, *WORK, *options)
    assert result.returncode == 0, result.stderr
    metrics, summary = read_metrics(tmp_path), read_summary(tmp_path)
    assert max(line["activation_bits"] for line in metrics) > 7.5
    assert all(line["gradient_bits"] < 3.3 for line in metrics)
    assert summary["flows"][1]["precision_bits"] == pytest.approx(3)
    assert [each["step"] for each in summary["evaluations"]] == [0, 15, 30, 40]
    assert summary["evaluations"][-1]["loss"] == summary["eval_loss"]


@pytest.mark.alone
def test_a_device_three_times_slower_gets_fewer_blocks(pair, deep_model, text_file, tmp_path):
    with slowed(pair.services["a"].pid, 3):
        result = pair.train(deep_model, text_file, tmp_path, *WORK, "--steps=1")
    assert result.returncode == 0, result.stderr
    assert blocks(tmp_path)["a"] < blocks(tmp_path)["b"]


@pytest.mark.alone
def test_a_device_that_slows_down_gets_a_new_plan_and_the_weights_do_not_change(
    pair, deep_model, text_file, tmp_path
):
    # All of these steps are within the warm-up, so the length of the run does not matter to them.
    options = *WORK, "--codec=fp32", "--carrier=grpc", "--warmup-steps=1000", "--lr=4e-3"
    moved, steady = tmp_path / "moved", tmp_path / "steady"
    with pair.running(deep_model, text_file, moved, *options, "--steps=1000") as run:
        wait_until(lambda: any(line["seconds"] > 2.5 for line in read_metrics(moved)), "a window")
        with slowed(pair.services["b"].pid, 5):
            assert any("moving to it" in line for line in run.stderr)
        next_steps(moved, 10)
        run.send_signal(signal.SIGINT)
        assert "is kept" in run.communicate(timeout=60)[1]
        steps = len(read_metrics(moved)) + 1
        finish(start_hecopipe("train", "--resume", f"--out={moved}", f"--steps={steps}"))
    assert read_summary(moved)["replans"] >= 1
    assert [line["step"] for line in read_metrics(moved)] == list(range(1, steps + 1))

    result = pair.train(deep_model, text_file, steady, *options, f"--steps={steps}", "--split=4,4")
    assert result.returncode == 0, result.stderr
    assert_same_weights(load(moved / "model"), load(steady / "model"))
