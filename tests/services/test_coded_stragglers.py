"""Workers that freeze, die and join."""

import json
from statistics import fmean

import pytest

from hecopipe.bench.runs import read_summary
from hecopipe.data.batches import training_batch
from hecopipe.schema.spec import TrainSpec
from support.cluster import Cluster, hecopipe, next_steps, wait_until
from support.models import assert_same_weights, load
from support.reference import rows_of, train_reference


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("six")) as cluster:
        cluster.start_scheduler()
        for index in range(6):
            cluster.start_node(f"w{index}", "--role=worker")
        cluster.wait_for_nodes(6)
        yield cluster


def running(cluster, model, data, out, *options):
    return cluster.running(model, data, out, "--carrier=grpc", *options)


@pytest.mark.parametrize("scheme", ["pgc-fr", "pgc-cr", "pgc-fresh"])
def test_two_of_six_are_frozen_and_rejoin(six, tiny_gpt2, text_file, tmp_path, scheme):
    options = "--workers=6", "--stragglers=2", f"--scheme={scheme}", "--steps=100000", "--full"
    with running(six, tiny_gpt2, text_file, tmp_path, *options, "--lr=3e-3", "--eval-every=20"):
        next_steps(tmp_path, 3)
        with six.frozen("w0", "w1"):
            lines = next_steps(tmp_path, 60)[10:]
            assert len(six.job().holdings) == 6  # nothing waited for them to count as lost
        assert all({"w0", "w1"} <= set(line["stragglers"]) for line in lines)
        assert max(line["staleness"] for line in lines) <= 6
        first, last = (fmean(line["loss"] for line in part) for part in (lines[:10], lines[-10:]))
        assert last < first - 0.5
        with six.frozen("w2", "w3"):  # no step can now do without them
            lines = next_steps(tmp_path, 20)[10:]
        answered = {"w0", "w1"} - set.intersection(*(set(each["stragglers"]) for each in lines))
        assert answered == {"w0", "w1"} or (answered and scheme == "pgc-fr")


def test_with_more_than_s_stragglers_it_waits_and_says_for_whom(
    six, tiny_gpt2, text_file, tmp_path
):
    options = "--workers=3", "--stragglers=1", "--steps=100000"
    with running(six, tiny_gpt2, text_file, tmp_path, *options):
        next_steps(tmp_path, 5)
        with six.frozen("w0", "w2"):
            wait_until(lambda: "is waiting for w0, w2" in six.job().detail, "the job to say so")
            status = json.loads(hecopipe("status", f"--scheduler={six.scheduler}", "--json").stdout)
        assert status["nodes"][2]["layers"] == "all, with partitions 0, 2"
        next_steps(tmp_path, 5)
        assert six.job().detail == "training"


def test_a_pipeline_does_not_take_workers(six, tiny_gpt2, text_file, tmp_path):
    with running(six, tiny_gpt2, text_file, tmp_path, "--stages=1"):
        wait_until(lambda: any("0 of 1" in job.detail for job in six.status().jobs), "the job")
        six.wait_for_nodes(6)  # one that an earlier test froze may not have been heard from yet
        assert "0 of 1" in six.job().detail


def test_seats_are_handed_on_and_to_a_newcomer_without_changing_a_step(
    six, tiny_gpt2, text_file, tmp_path
):
    """The last test of this cluster: it kills two nodes."""
    options = (
        "--workers=5",
        "--scheme=dgd",
        "--steps=150",
        "--batch-size=8",
        "--codec=fp32",
        "--lr=1e-4",
    )

    def holders():
        return {holding.node: len(holding.partitions) for holding in six.job().holdings}

    with running(six, tiny_gpt2, text_file, tmp_path, *options) as run:
        next_steps(tmp_path, 3)
        for name in ("w1", "w2"):
            six.services[name].kill()
        with six.frozen("w0"):  # holds the job up, so that it cannot end too soon
            wait_until(lambda: "w5" in holders() and not {"w1", "w2"} & {*holders()}, "the spare")
            wait_until(lambda: sum(holders().values()) == 5, "a worker with two seats")
        next_steps(tmp_path, 5)
        with six.frozen("w0"):
            six.start_node("late", "--role=worker")
            wait_until(lambda: sorted(holders().values()) == [1] * 5, "the newcomer")
        errors = run.communicate(timeout=120)[1]
    assert run.returncode == 0, errors
    assert "node w1 has stopped; its partitions go to the others" in errors
    summary = read_summary(tmp_path)
    assert summary["recoveries"] == 2
    assert next(each for each in summary["workers"] if each["node"] == "late")["gradients"]

    rows, _ = rows_of(tiny_gpt2, text_file).hold_out("")
    batches = [training_batch(rows, 8, 0, step) for step in range(1, 151)]
    _, expected = train_reference(tiny_gpt2, TrainSpec(lr=1e-4), batches)
    assert_same_weights(load(tmp_path / "model"), expected)
