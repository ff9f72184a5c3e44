"""When checkpoints are taken and copied, and which are kept."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.checkpoint.manifest import Part
from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import PeerError
from hecopipe.core.tasks import FailureSignal
from hecopipe.node.watchdog import ComputeWatchdog
from hecopipe.scheduler.checkpointing.manager import CheckpointManager
from hecopipe.scheduler.state.cadence import BACKUP_RATE_SHARE, CheckpointCadence
from hecopipe.scheduler.state.catalog import CheckpointCatalog
from hecopipe.scheduler.state.job import Job
from hecopipe.scheduler.state.recorder import MetricsRecorder, StepResult
from hecopipe.scheduler.state.store import JobStore, StoredJob
from hecopipe.scheduler.state.totals import Totals
from hecopipe.scheduler.training.trainer import Trainer
from hecopipe.schema.request import JobRequest, Start
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import JobStatus, LinkStats, WorkAtRisk
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef
from hecopipe.storage.scratch import create_scratch

JOB = "0123abcd"
REQUEST = JobRequest(ModelRef("model"), FileRef("text", "0" * 64, 1))


def simulate(step_s, transfer_s):
    """The most work at risk from a restart and from a loss, and the link's share for copies."""
    cadence = CheckpointCadence(TrainSpec(), WorkAtRisk())
    cadence.transfer_s, pending, copy, copies = transfer_s, 0, None, 0
    restart_s = loss_s = 0.0
    for step in range(1, int(40 * max(transfer_s, 100) / step_s)):
        cadence.on_step(step_s)
        now = cadence.work_at_risk(step)
        restart_s, loss_s = max(restart_s, now.restart_s), max(loss_s, now.loss_s)
        if copy and step * step_s >= copy[1]:
            cadence.backup_step, copy, copies = copy[0], None, copies + 1
        if pending > cadence.checkpoint_step:
            cadence.checkpoint_step = pending
            if not copy and cadence.is_copy_due():
                copy = pending, step * step_s + transfer_s / BACKUP_RATE_SHARE
        if cadence.is_save_due(step, pending):
            pending = step
    return restart_s, loss_s, copies * transfer_s / (step * step_s), cadence.shortfall_s()


@given(st.floats(2, 25), st.floats(0.01, 300))
def test_the_goals_are_kept_or_the_figure_that_is_given_is(step_s, transfer_s):
    restart_s, loss_s, share, shortfall_s = simulate(step_s, transfer_s)
    assert restart_s <= 60
    assert loss_s <= (shortfall_s or 600)
    assert 0 < share <= 0.1
    assert (shortfall_s is None) == (transfer_s < 39.71)


def test_zero_turns_each_off():
    cadence = CheckpointCadence(
        TrainSpec(checkpoint_seconds=0, replica_seconds=0), WorkAtRisk(1000, 0)
    )
    cadence.on_step(100)
    assert not (cadence.is_save_due(2000) or cadence.is_copy_due() or cadence.shortfall_s())


async def commit(catalog, step, *, is_copied=False):
    name = catalog.begin(step)
    file = FileRef(f"{name}/head.safetensors", "0" * 64, 0)
    if is_copied:
        catalog.checkpoint_store.folder(name).mkdir(parents=True)
        catalog.checkpoint_store.path(file).touch()
    await catalog.commit(name, step, REQUEST, [Part(file, ("weight",))])
    await catalog.prune(step)


async def test_a_job_that_ends_while_pruning_names_the_checkpoint_that_it_will_resume(tmp_path):
    stored = StoredJob(REQUEST, JobStatus(JOB, "model", step=4), Totals(), [])
    job = Job(stored, JobStore(tmp_path), CheckpointStore(tmp_path), tmp_path)
    manager, loop = CheckpointManager(job, ["a"], FailureSignal()), asyncio.get_running_loop()

    def end_the_job():
        manager.close()
        saving.cancel()

    async def snapshot(name):
        manager.on_saved("a", name, [])

    job.catalog.checkpoint_store.discard = lambda _: loop.call_soon_threadsafe(end_the_job)
    saving = asyncio.create_task(manager.save_now(snapshot))
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert job.status.exposure.checkpoint_step == job.catalog.furthest_step == 4


async def test_a_pause_that_keeps_the_plan_counts_no_queue_time_twice(tmp_path):
    totals = Totals(evaluations=[{"step": 0, "loss": 1.0}])
    stored = StoredJob(REQUEST, JobStatus(JOB, "model"), totals, [])
    job = Job(stored, JobStore(tmp_path), CheckpointStore(tmp_path), tmp_path)

    async def one_step(steps):
        number = next(steps).number
        links = {("a", "b"): LinkStats(queue_message_s=number)}
        yield StepResult(number, 1.0, 1, 0.0, 0.0, {}, links, (), "")

    checkpoints = CheckpointManager(job, ["a"], FailureSignal())
    sync = SimpleNamespace(checkpoints=checkpoints, wire_bytes=0, train=one_step)
    workload = SimpleNamespace(steps=9, eval_every=9, spec=TrainSpec(), start=Start())
    trainer = Trainer(job, workload, MetricsRecorder(totals, "activations", lambda _: 0.0), sync)
    for _ in range(3):
        assert not await trainer.run()
    await job.flush()
    assert (job.status.step, totals.queue_message_s) == (3, 3)


async def test_few_are_kept_and_among_them_those_that_an_absent_node_could_complete(tmp_path):
    catalog = CheckpointCatalog(JOB, CheckpointStore(tmp_path))

    def steps():
        on_disk = CheckpointCatalog(JOB, catalog.checkpoint_store).furthest_first()
        assert on_disk == catalog.furthest_first()
        assert len(catalog.checkpoint_store.names()) == len(on_disk)
        return [each.step for each in on_disk]

    for step in range(10, 101, 10):
        await commit(catalog, step, is_copied=step <= 30)
    assert steps() == [100, 90, 30, 20]
    for step in (35, 45, 55):
        await commit(catalog, step)
    assert steps() == [100, 90, 55, 45, 30, 20]
    await commit(catalog, 105)
    await commit(catalog, 115, is_copied=True)
    assert steps() == [115, 105, 30]


@pytest.mark.parametrize("name", ["x/head.safetensors", "{}/checkpoint.json", "{}/a/b.safetensors"])
def test_a_peer_cannot_name_any_other_file(tmp_path, name):
    with pytest.raises(PeerError):
        CheckpointStore(tmp_path).path(
            FileRef(name.format(f"{JOB}-step-00000001-abcdef"), "0" * 64, 0)
        )


def test_one_stall_does_not_excuse_the_next(monkeypatch):
    watchdog, now = ComputeWatchdog(), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for seconds in (1, 300):
        with watchdog.operation():
            now[0] += seconds
            assert watchdog.busy_s == seconds
        watchdog.has_trained = True
    assert (watchdog.busy_s, watchdog.longest_s) == (0, 2)


def test_what_a_killed_service_left_is_cleared_and_a_live_ones_is_not(tmp_path):
    live = create_scratch(tmp_path)
    (tmp_path / "scratch-dead").mkdir()
    (tmp_path / "files").mkdir()
    (tmp_path / "files/.abc.123.partial").touch()
    second = create_scratch(tmp_path)
    assert {*tmp_path.glob("scratch-*"), *tmp_path.glob("files/*")} == {live, second}
