from functools import cache

import pytest

from hecopipe.data.batches import training_batch
from hecopipe.schema.spec import TrainSpec
from support.models import assert_same_weights, load, write_model
from support.reference import rows_of, train_reference
from support.virtual.cluster import VirtualCluster
from support.virtual.jobs import LOSSLESS


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("small"), "gpt2", hidden_size=8, num_hidden_layers=3)


@pytest.fixture
def virtual(small_model, text_file, tmp_path, monkeypatch):
    """A cluster with no service started yet."""
    cluster = VirtualCluster(tmp_path, small_model, text_file, monkeypatch)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def _one_process(small_model, text_file):
    @cache
    def train(steps, staleness, full):
        rows, _ = rows_of(small_model, text_file).hold_out("")
        spec = TrainSpec(**LOSSLESS, staleness=staleness, full=full)
        batches = [training_batch(rows, spec.batch_size, 0, n) for n in range(1, steps + 1)]
        return train_reference(small_model, spec, batches)

    return train


@pytest.fixture
def finish_exactly(virtual, _one_process):
    """Waits for the job, checks it against one process of transformers, and returns its summary."""

    def finish():
        summary = virtual.finish()
        losses, model = _one_process(
            summary["steps"], summary["spec"]["staleness"], summary["spec"]["full"]
        )
        metrics = virtual.metrics()
        assert_same_weights(load(virtual.job.results_folder / "model"), model, tolerance=1e-6)
        assert [each.step for each in metrics] == list(range(1, summary["steps"] + 1))
        assert [each.loss for each in metrics] == pytest.approx(losses, abs=1e-5)
        assert sorted(seconds := [each.seconds for each in metrics]) == seconds
        assert summary["tokens"] == sum(each.tokens for each in metrics)
        return summary

    return finish
