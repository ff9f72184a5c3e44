"""Making a real service die, hang or fail at a chosen point."""

import errno
import os
import signal
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from support.cluster import Cluster, wait_until

# Each is reached just before that function runs.
POINTS = {
    "forward": "training.passes StepPasses._forward",
    "backward": "training.passes StepPasses._backward",
    "gradient": "training.coded.learner Learner.gradient",
    "optimizer": "training.updates.optimizer Optimizer.step",
    "stepped": "training.updates.optimizer Optimizer.discard_gradients",
    "writing": "training.snapshot save_file",
    "written": "training.snapshot Part",
    "sending a copy": "link.exchange Exchange._send_pieces",
    "receiving a copy": "storage.files PartialFile.finish",
    "manifest": "checkpoint.store CheckpointStore.write_manifest",
    "pruning": "checkpoint.store CheckpointStore.discard",
    "recording": "scheduler.state.job Job.record",
    "restoring": "training.updates.optimizer Optimizer.restore",
    "exporting": "training.stage PipelineStage.save_trained",
    "results": "scheduler.server.runner sync_folder",
}
_SLOW_STEP_S = 0.1


def install(folder, name):
    """In the service."""
    from hecopipe.scheduler.placement import planning

    planning._UNMEASURED_MBIT = 10_000  # so that a tiny checkpoint is copied at once
    for point in POINTS:
        owner, function = locate(point)
        setattr(owner, function, _trapped(getattr(owner, function), Path(folder), name, point))


def locate(point):
    """Return the class or module that has a point's function, and the function's name."""
    module, path = POINTS[point].split()
    *owners, function = path.split(".")
    owner = import_module(f"hecopipe.{module}")
    return getattr(owner, owners[0]) if owners else owner, function


def _trapped(function, folder, name, point):
    def trapped(*arguments, **settings):
        if point == "optimizer" and (folder / "slow").exists():
            time.sleep(_SLOW_STEP_S)
        for trap in folder.glob(f"{name}, {point}, *"):
            trap.unlink()
            _spring(trap.name.split(", ")[-1], folder, arguments)
        return function(*arguments, **settings)

    return trapped


def _spring(action, folder, arguments):
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "hang":
        while not (folder / "released").exists():
            time.sleep(0.1)
    elif action == "fill the disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif action == "turn to nan":
        next(iter(arguments[0].parameters.values())).grad.fill_(float("nan"))


class TrappedCluster(Cluster):
    """While `slowed`, a step takes a tenth of a second, so that a short job outlasts the traps."""

    def start_all(self, nodes, *scheduler_options):
        self.traps = self.folder / "traps"
        self.traps.mkdir()
        self.start_scheduler(*scheduler_options, patch=self.patch("scheduler"))
        for name in nodes:
            self.start_node(name, patch=self.patch(name))
        self.wait_for_nodes(len(nodes))
        return self

    def patch(self, name):
        return f"from support.traps import install; install({str(self.traps)!r}, {name!r})"

    def arm(self, name, point, action="die"):
        (trap := self.traps / f"{name}, {point}, {action}").touch()
        return trap

    def spring(self, name, point, action="die"):
        trap = self.arm(name, point, action)
        wait_until(lambda: not trap.exists(), trap.name)
        if action == "die":
            self.services[name].wait()

    @contextmanager
    def slowed(self):
        (self.traps / "slow").touch()
        try:
            yield
        finally:
            (self.traps / "slow").unlink()

    def heal(self):
        for trap in self.traps.iterdir():
            trap.unlink()
        for name, service in self.services.items():
            if service.status is not None:
                self.start(name)
        self.wait_for_nodes(len(self.services) - 1)
