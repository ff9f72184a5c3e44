"""A scheduler that starts with an empty folder, and the one that it has replaced."""

import asyncio
import shutil

import pytest

from hecopipe.core.errors import HecopipeError, RetryableError
from hecopipe.scheduler.mirroring.client import MirrorClient
from hecopipe.schema.status import AWAITS_UPLOAD, JobState
from support.virtual.jobs import LOSSLESS, OFTEN, PIPELINE, WORKERS

each_layout = pytest.mark.parametrize("layout", [PIPELINE, WORKERS], ids=["pipeline", "workers"])
LOST_DEVICES = {  # the layout, and the node that goes with the scheduler
    "pipeline": (PIPELINE, ""),
    "pipeline and a stage": (PIPELINE, "a"),
    "workers and a worker": (WORKERS, "a"),
    "coded pipelines": (WORKERS | {"stages": 2}, ""),
    "local steps and a worker": ({"workers": 2, "local_steps": "auto"}, "a"),
}


@pytest.fixture
def virtual(virtual):
    virtual.lends_inputs = False
    return virtual


def put_scheduler_aside(virtual):
    virtual.kill("scheduler")
    virtual.remount("scheduler")
    (virtual.folder / "scheduler").rename(virtual.folder / "aside")


def bring_scheduler_back(virtual):
    virtual.kill("scheduler")
    shutil.rmtree(virtual.folder / "scheduler")
    (virtual.folder / "aside").rename(virtual.folder / "scheduler")
    virtual.start("scheduler")


def start_empty(virtual):
    virtual.start("scheduler", keeps_disk=not (virtual.folder / "scheduler").exists())
    virtual.wait_until(lambda: virtual.known_job)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "own_node"), LOST_DEVICES.values(), ids=LOST_DEVICES)
def test_a_lost_device_costs_at_most_the_replica_seconds(virtual, finish_exactly, layout, own_node):
    virtual.own_node, virtual.slowness = own_node, dict.fromkeys("abcd", 10)
    cadence = {"checkpoint_seconds": 6, "replica_seconds": 20}
    virtual.start_all("abcd").submit(**LOSSLESS, **layout, **cadence, steps=60)
    virtual.wait_until(lambda: virtual.job.status.step >= 45)
    reached, step_s = virtual.job.status.step, virtual.job.cadence.step_s
    assert reached * step_s > 20  # or starting again would pass
    if own_node:
        virtual.start(own_node, keeps_disk=False)
    start_empty(virtual)
    virtual.wait_until(lambda: virtual.job.last_step)
    assert (reached - virtual.job.last_step.step + 1) * step_s <= 20
    # Local steps depend on timing. The simulation checks that each of them counts once.
    (virtual.finish if "local_steps" in layout else finish_exactly)()
    assert "this scheduler has taken the job over" in virtual.notes


@each_layout
def test_the_old_scheduler_comes_back_to_what_its_successor_did(virtual, finish_exactly, layout):
    virtual.start_all("abcd").submit(**LOSSLESS, **layout, **OFTEN, steps=72)
    virtual.next_steps(12)
    put_scheduler_aside(virtual)
    start_empty(virtual)
    virtual.wait_until(lambda: virtual.job.status.exposure.mirror_step > 32)
    bring_scheduler_back(virtual)
    virtual.wait_until(lambda: virtual.job.last_step)
    assert virtual.job.last_step.step > 30
    finish_exactly()


def test_a_job_that_was_stopped_or_deleted_stays_so(virtual, finish_exactly):
    options = LOSSLESS | WORKERS | {"steps": 24}
    virtual.start_all("ab").submit(**options)
    virtual.next_steps(5)
    virtual.stop()
    virtual.wait(3)
    stopped_at = virtual.job.status.step
    start_empty(virtual)
    virtual.wait(5)
    assert (virtual.job.status.state, virtual.job.status.step) == (JobState.STOPPED, stopped_at)
    virtual.resume(**options)
    put_aside_at = virtual.folder / "aside"
    shutil.copytree(virtual.folder / "scheduler", put_aside_at, symlinks=True)
    assert finish_exactly()["steps_redone"] == 0
    virtual.delete()
    virtual.wait(3)
    assert not list(virtual.folder.glob("[ab]/checkpoints/*"))
    for restart in (bring_scheduler_back, lambda _: virtual.start("scheduler", keeps_disk=False)):
        restart(virtual)
        virtual.wait(5)
        assert virtual.known_job is None


@each_layout
def test_results_that_went_with_the_disk_are_made_again(virtual, finish_exactly, layout):
    virtual.start_all("abcd").submit(**LOSSLESS, **layout, **OFTEN, steps=24)
    virtual.finish()
    virtual.wait(2)
    start_empty(virtual)
    assert finish_exactly()["steps_redone"] < 12


def test_an_input_that_no_node_has_is_asked_for(virtual, finish_exactly):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, steps=12)
    virtual.next_steps(8)
    virtual.kill("scheduler")
    for path in virtual.folder.glob("[abc]/files/*"):
        path.write_bytes(bytes(path.stat().st_size))
    for name in "abc":
        virtual.start(name)
    start_empty(virtual)
    virtual.wait_until(lambda: AWAITS_UPLOAD in virtual.job.status.detail)
    for path in virtual.folder.glob("[abc]/files/*"):
        path.unlink()
    virtual.upload()
    finish_exactly()


def test_copies_move_on_when_the_node_that_has_them_is_lost(virtual, finish_exactly):
    cadence = {"checkpoint_seconds": 1, "replica_seconds": 600}
    virtual.start_all("abc").submit(**LOSSLESS, **WORKERS, **cadence, steps=60)
    virtual.wait_until(lambda: virtual.job.status.exposure.mirror_step)
    safe_step = virtual.job.status.exposure.mirror_step
    virtual.start(virtual.job.totals.keepers[0], keeps_disk=False)
    virtual.wait(2)
    start_empty(virtual)
    virtual.wait_until(lambda: virtual.job.last_step)
    assert virtual.job.last_step.step > safe_step
    finish_exactly()


def test_a_scheduler_that_lives_on_beside_its_successor_drives_nothing_and_ends(
    virtual, finish_exactly
):
    """As a pod does that Kubernetes has replaced, behind the same address."""
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, **OFTEN, steps=60)
    virtual.next_steps(8)
    old, old_job = virtual.processes.pop("scheduler"), virtual.job
    servers = dict(virtual.network.servers)
    old.is_paused = True
    virtual.network.reset_connections_of(old)
    virtual.start("scheduler", folder="successor")
    virtual.wait_until(lambda: virtual.known_job and virtual.job.last_step)
    old_steps, plan_id = old_job.totals.steps_run, virtual.services["a"]._host.current.plan_id
    old.resume()
    virtual.next_steps(8)
    assert virtual.services["a"]._host.current.plan_id == plan_id
    virtual.start("b")  # which must remember whom it has left
    servers, virtual.network.servers[virtual.port] = (
        dict(virtual.network.servers),
        servers[virtual.port],
    )
    virtual.wait_until(old.main.done)
    assert isinstance(error := old.main.exception(), HecopipeError)
    assert "another scheduler has taken over" in str(error)
    assert old_job.totals.steps_run <= old_steps + 2  # those that were in flight
    virtual.network.servers[virtual.port] = servers[virtual.port]
    finish_exactly()


def test_a_scheduler_with_jobs_of_its_own_leaves_another_clusters_alone(virtual):
    virtual.start_all("a").submit(**LOSSLESS, stages=1, steps=1000)
    virtual.next_steps(3)
    virtual.kill("a")
    virtual.start("scheduler", keeps_disk=False)
    first, virtual.job_id = virtual.job_id, "4567abcd"
    virtual.submit(**LOSSLESS, stages=1, steps=4)
    virtual.start("scheduler")
    virtual.start("a")
    virtual.finish()
    virtual.job_id = first
    assert virtual.known_job is None


@pytest.mark.parametrize(("apart", "goes_on"), [("a", False), ("ab", True), ("abc", True)])
def test_only_the_side_with_most_of_a_jobs_devices_goes_on(virtual, apart, goes_on):
    virtual.own_node = "a"
    virtual.start_all("abcd").submit(**LOSSLESS, workers=4, stragglers=3, steps=100_000)
    virtual.next_steps(5)
    virtual.wait(1)
    with virtual.cut(*((x, y) for x in ("scheduler", *apart) for y in "abcd" if y not in apart)):
        virtual.wait(10.5)
        steps = virtual.job.totals.steps_run
        virtual.wait(7)
        assert (virtual.job.totals.steps_run > steps) == goes_on
        assert ("another scheduler may have taken over b, c, d" in virtual.notes) != goes_on
    virtual.next_steps(3)


def test_the_first_scheduler_takes_back_over_from_one_that_began_while_it_was_idle(
    virtual, finish_exactly
):
    virtual.start_all("abc").submit(**LOSSLESS, **PIPELINE, steps=2)
    virtual.finish()
    virtual.wait(1)
    virtual.delete()
    virtual.wait(1)
    put_scheduler_aside(virtual)
    virtual.start("scheduler")
    virtual.wait(3)
    virtual.job_id = "4567abcd"
    virtual.submit(**LOSSLESS, **PIPELINE, steps=24)
    virtual.next_steps(12)
    bring_scheduler_back(virtual)
    virtual.wait(3)
    finish_exactly()


def test_a_full_node_is_asked_for_a_copy_ever_less_often_and_that_is_said_once(
    virtual, monkeypatch
):
    virtual.slowness = {"a": 40}
    virtual.start_all("a").submit(**LOSSLESS, workers=1, **OFTEN, steps=1000)
    virtual.next_steps(3)
    virtual.full_disks.add("a")
    store, reads = virtual.job.catalog.checkpoint_store, []
    monkeypatch.setattr(store, "intact", lambda files, f=store.intact: reads.append(1) or f(files))
    virtual.wait(300)
    assert 0 < len(reads) < 15
    assert virtual.notes.count("a copy for the loss of the scheduler's disk failed") == 1


def test_a_copy_that_breaks_off_goes_on_although_there_are_newer_checkpoints(virtual, monkeypatch):
    names, send = [], MirrorClient.send

    async def break_twice(node, file, *arguments, of_checkpoint):
        names.extend([file.name] * of_checkpoint)
        if of_checkpoint and len(names) < 3:
            await asyncio.sleep(1)
            raise RetryableError("the link broke")
        return await send(node, file, *arguments, of_checkpoint=of_checkpoint)

    monkeypatch.setattr(MirrorClient, "send", break_twice)
    virtual.start_all("ab").submit(**LOSSLESS, **WORKERS, **OFTEN, steps=1000)
    virtual.wait_until(lambda: len(names) > 3)
    assert names[0] == names[1] == names[2] != names[3]
