"""A scheduler and nodes that run their real code, and whose minutes take milliseconds."""

import asyncio
import errno
import json
import os
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import grpc

from hecopipe.core import machine
from hecopipe.link import stream
from hecopipe.node import hardware, host, process
from hecopipe.node.node import Node
from hecopipe.rpc import server
from hecopipe.rpc.address import Address
from hecopipe.scheduler.placement import planning
from hecopipe.scheduler.server import service
from hecopipe.scheduler.state import store
from hecopipe.schema.plan import Capacity
from hecopipe.schema.request import JobRequest
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import DEFAULT_GRACE_S, JobState
from hecopipe.storage.files import FileRef, FileStore
from hecopipe.storage.model_files import ModelRef, list_model_files
from hecopipe.training import base_stage
from hecopipe.training.coding_cost import CodingCost
from support.traps import locate
from support.virtual.loop import (
    OPERATION_S,
    Killed,
    Process,
    VirtualCompute,
    VirtualLoop,
    current_process,
    run_unless_paused,
)
from support.virtual.network import Network

JOB_ID = "0123abcd"
_BEGAN_AT = time.time()
_COSTS = Capacity(embedding_s=1e-5, block_s=1e-3, head_s=1e-4, kept_bytes=100)


class VirtualCluster:
    """Its one job trains `model` on `data`. Time passes only in `run`, `wait` and `wait_until`."""

    def __init__(self, folder, model, data, monkeypatch):
        self.folder, self._model, self.data, self._patch = folder, model, data, monkeypatch.setattr
        self.job_id, self.eval_data, self.start_from = JOB_ID, None, None
        self.loop, self.network = VirtualLoop(), Network()
        asyncio.set_event_loop(self.loop)
        self.processes, self.services, self._settings, self._every = {}, {}, {}, []
        self.memory_bytes = {}  # by node, for those that are short of it
        self.slowness = {}  # by node, for those whose passes take that many times as long
        self.lends_inputs = True  # to the scheduler, so that none has to be uploaded
        self.own_node = ""  # the node on the scheduler's device
        self.full_disks, self.clock_errors_s = set(), {}  # by service
        self._address = Address("127.0.0.1", 0)
        for owner, name, value in (
            (time, "monotonic", self.loop.time),
            (time, "perf_counter", self.loop.time),
            (time, "time", self._wall_clock),
            (os, "fsync", lambda _: self._check_disk(OSError(errno.ENOSPC, "No space left"))),
            (sqlite3, "connect", partial(sqlite3.connect, factory=self._database_class())),
            (asyncio.Handle, "_run", run_unless_paused),
            (asyncio, "open_connection", self.network.open_connection),
            (server, "bind_udp", self.network.bind_udp),
            (grpc.aio, "server", self.network.server),
            (grpc.aio, "insecure_channel", self.network.channel),
            (host, "ComputeThread", VirtualCompute),
            (base_stage.BaseStage, "advance", self._timed(base_stage.BaseStage.advance)),
            (service, "ComputeThread", VirtualCompute),
            (hardware, "measure_costs", self._costs),
            (hardware, "measure_coding", lambda *_: CodingCost(1e-5, 1e-3)),
            (hardware.Hardware, "adopt_codec_thread", lambda _: None),
            (planning, "_UNMEASURED_MBIT", 10_000),  # so that a tiny checkpoint is copied at once
            (machine, "identity", lambda: current_process.get().name),
            (machine, "free_memory_bytes", self._free_memory_bytes),
            # These act on the whole process, or on its real sockets.
            (process, "tune_allocator", lambda **_: None),
            (process, "lower_thread_priority", lambda: None),
            (hardware.Hardware, "free_memory", lambda _: None),
            (stream, "tune_connections", lambda _: None),
            (store, "_lock", lambda _: None),
        ):
            self._patch(owner, name, value)

    def start_all(self, nodes, grace_s=DEFAULT_GRACE_S):
        self.start("scheduler", grace_s=grace_s)
        for name in nodes:
            self.start(name)
        self.wait(2)
        return self

    def start(self, name, *, keeps_disk=True, folder=None, **settings):
        """Start a service, or kill it and start it again with its earlier settings."""
        if name in self.processes:
            self.kill(name)
        if not keeps_disk:
            self.empty_disk(name)
        (state := self.folder / (folder or name)).mkdir(exist_ok=True)
        settings = self._settings[name] = self._settings.get(name, {}) | settings
        settings |= {"state": state}
        self.processes[name] = Process(name, self.slowness.get(name, 1))
        self._every.append(self.processes[name])

        async def serve():
            if name == "scheduler":
                folders = (self._model, self.data.parent) * self.lends_inputs
                given = service.SchedulerSettings(
                    self._address, model_dirs=folders, own_node=self.own_node, **settings
                )
                self.services[name] = service.Scheduler(given)
                self._address = self.services[name]._server.address
            else:
                listen = replace(self._address, port=0)
                given = host.NodeSettings(
                    self._address, listen, name=name, device="cpu", **settings
                )
                self.services[name] = Node(given)
            await self.services[name].run(lambda _: None)

        self.processes[name].main = self.processes[name].start(serve())
        self.wait(0.01)

    def empty_disk(self, name):
        shutil.rmtree(self.folder / name)
        (self.folder / name).mkdir()

    def remount(self, name):
        """Give a dead service's files new inodes, since this process still has some open."""
        folder, copy = self.folder / name, self.folder / "copy"
        shutil.copytree(folder, copy, symlinks=True, ignore=shutil.ignore_patterns("*-shm"))
        shutil.rmtree(folder)
        copy.rename(folder)

    def kill(self, name):
        victim = self.processes[name]
        victim.is_paused = victim.is_dead = True
        self.network.reset_connections_of(victim)
        endpoint = self.services[name]
        (endpoint._endpoint if name == "scheduler" else endpoint._host.endpoint).close()

    def terminate(self, name):
        """As SIGTERM does: let the service save, and then end it."""
        self.run(self.processes[name].start(self.services[name].wind_down()))
        self.kill(name)

    @contextmanager
    def frozen(self, name):
        self.processes[name].is_paused = True
        yield
        self.processes[name].resume()

    @contextmanager
    def cut(self, *pairs):
        self.network.cuts += (cuts := Counter(map(frozenset, pairs)))
        yield
        self.network.heal(cuts)

    def trap(self, name, point, error=None, *, when=lambda *_: True, times=1):
        """Make a service die at a point, or raise `error` there. The list is empty once it has."""
        owner, attribute = locate(point)
        function, remaining = getattr(owner, attribute), [point] * times

        def trapped(*arguments, **settings):
            running = current_process.get()
            if remaining and running and running.name in name.split() and when(*arguments):
                remaining.pop()
                if error:
                    raise error
                self.kill(running.name)
                raise Killed
            return function(*arguments, **settings)

        self._patch(owner, attribute, trapped)
        return remaining

    def upload(self):
        store = FileStore(self.folder / "scheduler/files")
        for path in (*self._model.iterdir(), self.data):
            target = store.path(FileRef.of(path))
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)

    def submit(self, **options):
        if not self.lends_inputs:
            self.upload()
        self.run(self._on_scheduler(self._jobs.submit(self._request(options), self.job_id)))

    def resume(self, **options):
        self.run(self._on_scheduler(self._jobs.resume(self.job_id, self._request(options))))

    def stop(self):
        self.run(self._on_scheduler(self._jobs.stop(self.job_id)))

    def delete(self):
        self.run(self._on_scheduler(self._jobs.delete(self.job_id)))

    @property
    def port(self):
        return self._address.port

    @property
    def known_job(self):
        """The job, or None while the scheduler has not heard of it."""
        return next((each for each in self._jobs.all() if each.status.id == self.job_id), None)

    @property
    def job(self):
        return self._jobs.get(self.job_id)

    @property
    def notes(self):
        return "\n".join(note.text for note in self.job._stored.notes)

    @property
    def nodes_in_use(self):
        status = self.job.status
        names = status.plan.nodes if status.plan else [each.node for each in status.holdings]
        return "".join(sorted(names)) if status.detail == "training" else ""

    def metrics(self):
        return self.run(self._on_scheduler(self._jobs._store.steps(self.job_id, 0, 10_000)))

    def run(self, awaitable):
        return self.loop.run_until_complete(awaitable)

    def wait(self, seconds):
        self.run(asyncio.sleep(seconds))

    def wait_until(self, condition, timeout_s=900):
        async def poll():
            give_up_at = self.loop.time() + timeout_s
            while not condition():
                assert self.loop.time() < give_up_at, f"{self.job.status}\n{self.notes}"
                await asyncio.sleep(0.05)

        self.run(poll())

    def next_steps(self, count):
        goal = self.job.totals.steps_run + count
        self.wait_until(lambda: self.job.totals.steps_run >= goal)

    def wait_for_end(self):
        self.wait_until(lambda: self.job.status.state.is_final)
        return self.job.status

    def finish(self):
        """Wait for the job to succeed, and return its summary."""
        assert self.wait_for_end().state is JobState.DONE, f"{self.job.status}\n{self.notes}"
        return json.loads((self.job.results_folder / "summary.json").read_text())

    def close(self):
        for each in self._every:
            each.resume()
        while pending := [task for task in self.loop.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            self.wait(3)
        for task in self.loop.tasks:
            task.cancelled() or task.exception()  # so that none is logged as never retrieved
        for name in self.processes:
            self.kill(name)
        self.run(self.loop.shutdown_asyncgens())
        self.loop.close()
        asyncio.set_event_loop(None)

    @property
    def _jobs(self):
        return self.services["scheduler"]._jobs

    def _on_scheduler(self, coroutine):
        return self.processes["scheduler"].start(coroutine)

    def _request(self, options):
        model = ModelRef("tiny", files=list_model_files(self._model, "tiny"))
        spec = TrainSpec(carrier="grpc", **options)
        return JobRequest(
            model,
            FileRef.of(self.data),
            self.eval_data and FileRef.of(self.eval_data),
            spec,
            start=self.start_from,
        )

    def _wall_clock(self):
        running = current_process.get()
        return _BEGAN_AT + self.loop.time() + self.clock_errors_s.get(running and running.name, 0)

    def _check_disk(self, error):
        if (running := current_process.get()) and running.name in self.full_disks:
            raise error

    def _database_class(self):
        check = partial(self._check_disk, sqlite3.OperationalError("database or disk is full"))

        class Database(sqlite3.Connection):
            def execute(self, statement, *fields):
                if statement.startswith(("INSERT", "REPLACE", "UPDATE")):
                    check()
                return super().execute(statement.replace("= FULL", "= OFF"), *fields)

        return Database

    def _costs(self, *_):
        return replace(_COSTS, block_s=_COSTS.block_s * current_process.get().slowness)

    def _timed(self, advance):
        """Where nodes differ, count the pause after a stage's operation as time of computing."""

        def timed(stage):
            if (worked := advance(stage)) and self.slowness:
                stage._busy_s += OPERATION_S * current_process.get().slowness
            return worked

        return timed

    def _free_memory_bytes(self):
        return self.memory_bytes.get(current_process.get().name, 1 << 33)
