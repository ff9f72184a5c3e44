"""What earlier releases stored must keep opening, whole."""

import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.client.run_folder import RunRecord
from hecopipe.core.errors import InputError
from hecopipe.data.batches import training_batch
from hecopipe.scheduler.state.store import JobStore
from hecopipe.schema.spec import TrainSpec
from support.cluster import Cluster, hecopipe
from support.models import assert_same_weights, load
from support.reference import rows_of, train_reference

SAMPLES = sorted(Path(__file__).parent.glob("v*"))
STOPPED, UNFINISHED = "0000000a", "0000000b"


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_there_is_a_sample():
    assert SAMPLES


def test_stored_jobs_go_on_to_the_weights_of_one_process(sample):
    given, data = sample / "given", sample / "given/sums.txt"
    with Cluster(sample) as cluster:
        cluster.start_scheduler(f"--model-dir={given}")
        for name in "xy":
            cluster.start_node(name)
        there = f"--scheduler={cluster.scheduler}"
        files = f"--model={given}", f"--data={data}", f"--out={sample / 'run'}"
        results = {
            sample / "attached": hecopipe("attach", UNFINISHED, there, f"--out={sample}/attached"),
            sample / "run": hecopipe("train", "--resume", there, *files),
        }
    rows, _ = rows_of(given, data).hold_out("")
    batches = [training_batch(rows, 8, 0, step) for step in range(1, 21)]
    losses, expected = train_reference(given, TrainSpec(lr=1e-3, lora_rank=2), batches)
    for out, result in results.items():
        assert result.returncode == 0, result.stderr
        assert "going on from the checkpoint" in result.stderr
        assert read_summary(out)["steps_redone"] == 0
        assert [line["loss"] for line in read_metrics(out)] == pytest.approx(losses, abs=1e-5)
        assert_same_weights(load(out / "model"), expected)


def test_a_job_of_version_1_keeps_its_one_pass_and_its_held_out_rows(tmp_path):
    sample = shutil.copytree(SAMPLES[0], tmp_path / "sample")
    with closing(sqlite3.connect(sample / "scheduler/scheduler.db")) as database, database:
        database.execute("UPDATE jobs SET request = json_remove(request, '$.spec.steps')")
    with Cluster(sample) as cluster:
        cluster.start_scheduler(f"--model-dir={sample / 'given'}")
        for name in "xy":
            cluster.start_node(name)
        there = f"--scheduler={cluster.scheduler}"
        result = hecopipe("attach", UNFINISHED, there, f"--out={tmp_path / 'out'}")
    assert "going on from the checkpoint" in result.stderr
    taught, held_out = rows_of(sample / "given", sample / "given/sums.txt").hold_out("")
    summary = read_summary(tmp_path / "out")
    assert (summary["steps"], summary["eval_rows"]) == (math.ceil(len(taught) / 8), len(held_out))


async def test_a_newer_format_is_refused_and_left_alone(sample):
    with closing(sqlite3.connect(sample / "scheduler/scheduler.db")) as database:
        database.execute("PRAGMA user_version = 99")
    for path in (sample / "run/run.json", *sample.glob("scheduler/checkpoints/*/*.json")):
        path.write_text(json.dumps({"format_version": 99}))
    for read in (
        lambda: JobStore(sample / "scheduler"),
        lambda: RunRecord.read(sample / "run"),
        lambda: list(CheckpointStore(sample / "scheduler").manifests(STOPPED)),
    ):
        with pytest.raises(InputError, match="format 99, from a newer HeCoPipe"):
            read()


async def test_damage_is_named(sample):
    checkpoint_store = CheckpointStore(sample / "scheduler")
    whole = len(list(checkpoint_store.manifests(STOPPED)))
    manifest = next(sample.glob(f"scheduler/checkpoints/{STOPPED}*/*.json"))
    for path in (manifest, sample / "run/run.json", sample / "scheduler/scheduler.db"):
        path.write_bytes(path.read_bytes()[:50])
    assert len(list(checkpoint_store.manifests(STOPPED))) == whole - 1
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        RunRecord.read(sample / "run")
    with pytest.raises(InputError, match=r"cannot read .*scheduler\.db"):
        JobStore(sample / "scheduler")
