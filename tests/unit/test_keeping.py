"""When checkpoints are taken and copied, and which are kept."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.checkpoint.manifest import Part
from hecopipe.checkpoint.vault import Vault
from hecopipe.errors import PeerError
from hecopipe.files import FileRef
from hecopipe.model_files import ModelRef
from hecopipe.node.vigil import Vigil
from hecopipe.request import JobRequest
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.keeping.cadence import PACE, Cadence
from hecopipe.scheduler.keeping.catalog import Catalog
from hecopipe.scheduler.store import JobStore, StoredJob
from hecopipe.scheduler.totals import Totals
from hecopipe.scratch import own_scratch
from hecopipe.spec import TrainSpec
from hecopipe.status import Exposure, JobStatus

JOB = "0123abcd"
REQUEST = JobRequest(ModelRef("model"), FileRef("text", "0" * 64, 1))


def simulate(step_s, air_s):
    """The most work at risk from a restart and from a loss, and the link's share for copies."""
    cadence = Cadence(TrainSpec(), Exposure())
    cadence.air_s, pending, copy, copies = air_s, 0, None, 0
    restart_s = loss_s = 0.0
    for step in range(1, int(40 * max(air_s, 100) / step_s)):
        cadence.on_step(step_s)
        now = cadence.exposure(step)
        restart_s, loss_s = max(restart_s, now.restart_s), max(loss_s, now.loss_s)
        if copy and step * step_s >= copy[1]:
            cadence.replica_step, copy, copies = copy[0], None, copies + 1
        if pending > cadence.checkpoint_step:
            cadence.checkpoint_step = pending
            if not copy and cadence.is_copy_due():
                copy = pending, step * step_s + air_s / PACE
        if cadence.is_save_due(step, pending):
            pending = step
    return restart_s, loss_s, copies * air_s / (step * step_s), cadence.shortfall_s()


@given(st.floats(2, 25), st.floats(0.01, 300))
def test_the_goals_are_kept_or_the_figure_that_is_given_is(step_s, air_s):
    restart_s, loss_s, share, shortfall_s = simulate(step_s, air_s)
    assert restart_s <= 60
    assert loss_s <= (shortfall_s or 600)
    assert 0 < share <= 0.1
    assert (shortfall_s is None) == (air_s < 39.71)


def test_zero_turns_each_off():
    cadence = Cadence(TrainSpec(checkpoint_seconds=0, replica_seconds=0), Exposure(1000, 0))
    cadence.on_step(100)
    assert not (cadence.is_save_due(2000) or cadence.is_copy_due() or cadence.shortfall_s())


async def commit(catalog, step, *, is_copied=False):
    name = catalog.begin(step)
    file = FileRef(f"{name}/head.safetensors", "0" * 64, 0)
    if is_copied:
        catalog.vault.folder(name).mkdir(parents=True)
        catalog.vault.path(file).touch()
    await catalog.commit(name, step, REQUEST, [Part(file, ("weight",))])
    await catalog.prune(step)


async def test_a_job_that_ends_while_pruning_names_the_checkpoint_that_it_will_resume(tmp_path):
    stored, vault = StoredJob(REQUEST, JobStatus(JOB, "model"), Totals(), []), Vault(tmp_path)
    job, loop = Job(stored, JobStore(tmp_path), vault, tmp_path), asyncio.get_running_loop()
    vault.discard = lambda _: loop.call_soon_threadsafe(committing.cancel)
    committing = asyncio.create_task(job.commit_checkpoint(job.catalog.begin(4), 4, []))
    with pytest.raises(asyncio.CancelledError):
        await committing
    assert job.status.exposure.checkpoint_step == job.catalog.furthest_step == 4


async def test_few_are_kept_and_among_them_those_that_an_absent_node_could_complete(tmp_path):
    catalog = Catalog(JOB, Vault(tmp_path))

    def steps():
        on_disk = Catalog(JOB, catalog.vault).furthest_first()
        assert on_disk == catalog.furthest_first()
        assert len(catalog.vault.names()) == len(on_disk)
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
        Vault(tmp_path).path(FileRef(name.format(f"{JOB}-step-00000001-abcdef"), "0" * 64, 0))


def test_one_stall_does_not_excuse_the_next(monkeypatch):
    vigil, now = Vigil(), [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for seconds in (1, 300):
        with vigil.operation():
            now[0] += seconds
            assert vigil.busy_s == seconds
        vigil.has_trained = True
    assert (vigil.busy_s, vigil.longest_s) == (0, 2)


def test_what_a_killed_service_left_is_cleared_and_a_live_ones_is_not(tmp_path):
    live = own_scratch(tmp_path)
    (tmp_path / "scratch-dead").mkdir()
    (tmp_path / "files").mkdir()
    (tmp_path / "files/.abc.123.partial").touch()
    second = own_scratch(tmp_path)
    assert {*tmp_path.glob("scratch-*"), *tmp_path.glob("files/*")} == {live, second}
