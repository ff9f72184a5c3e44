"""Connecting to a running cluster, or starting one on this machine."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hecopipe.client.job import Job
from hecopipe.client.locating import find_scheduler
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.rpc.address import Address
from hecopipe.schema.forecast import Forecast, PathCheck
from hecopipe.schema.request import new_job_id
from hecopipe.schema.serve_spec import ServeSpec, parse
from hecopipe.schema.spec import parse_spec
from hecopipe.schema.status import ClusterStatus

if TYPE_CHECKING:
    from hecopipe.client.model import Model

AnyPath = str | os.PathLike[str]


def connect(
    scheduler: str | None = None,
    *,
    certs: AnyPath | None = None,
    insecure: bool = False,
    state: AnyPath | None = None,
    paired: bool = False,
) -> Cluster:
    """Return the cluster whose scheduler is at HOST:PORT. No request is sent until it is used.

    By default that is the cluster that this device has paired with, or else 127.0.0.1:7470.
    With `paired`, it is an error if the device has not paired.
    """
    folder, own = (Path(each).expanduser() if each else None for each in (certs, state))
    return Cluster(find_scheduler(scheduler, folder, insecure, own, needs_membership=paired))


def local(
    nodes: int = 4,
    *,
    device: str = "auto",
    threads: int | None = None,
    scenario: str | None = None,
    model: AnyPath | None = None,
) -> Cluster:
    """Start a scheduler and `nodes` nodes as child processes. Closing the cluster ends them and
    their jobs. If `model` is a folder, they read it in place instead of copying it."""
    from hecopipe.client.local_cluster import LocalCluster
    from hecopipe.client.model_names import model_folder
    from hecopipe.client.options import LocalOptions, as_options, validate
    from hecopipe.client.run_folder import RunFolder

    options = as_options({"device": device, "threads": threads, "scenario": scenario})
    where, spec = validate(LocalOptions, options).local(), parse_spec({"stages": nodes})
    model_dir = model_folder(os.fspath(model)) if model else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = stack.enter_context(RunFolder(scratch))
        services = LocalCluster(where, spec, folder, model_dir, lambda _: None)
        stack.callback(services.close)
        cluster = Cluster(services.start_scheduler(), services.check, where.carrier)
        stack.callback(cluster._client.close)
        services.start_nodes()
        while sum(node.state == "idle" for node in cluster.status().nodes) < nodes:
            services.check()
            time.sleep(0.1)
        cluster._on_close = stack.pop_all().close
        return cluster


class Cluster(AbstractContextManager["Cluster"]):
    """Run jobs and models on a cluster. Threads may share it. Close it, or use it in `with`."""

    def __init__(
        self, address: Address, check: Callable[[], None] = lambda: None, carrier: str = "auto"
    ) -> None:
        self._address, self._carrier = address, carrier
        self._client = SchedulerClient(address, check)
        self._on_close: Callable[[], None] = self._client.close

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._on_close()

    def status(self) -> ClusterStatus:
        """Return the nodes, links and jobs, with the fields of GetStatusResponse."""
        return self._client.status()

    def job(self, job_id: str) -> Job:
        return Job(self._client.job(job_id).id, self._client, self._address)

    def submit(
        self, model: AnyPath, data: AnyPath, *, eval_data: AnyPath | None = None, **options: Any
    ) -> Job:
        """Upload the inputs and queue a job. `options` are the training options of `train`."""
        from hecopipe.client.inputs import Inputs
        from hecopipe.client.options import as_spec
        from hecopipe.client.origin import Origin

        spec, job_id = as_spec({"carrier": self._carrier} | options), new_job_id()
        self.status()
        with tempfile.TemporaryDirectory() as scratch:
            held_out = Path(eval_data) if eval_data else None
            origin = Origin.of_new_run(os.fspath(model), spec)
            inputs = Inputs.find(origin, Path(data), held_out, spec, Path(scratch))
            self._client.upload(inputs.paths, lambda *_: None)
        self._client.submit(job_id, inputs.request(spec))
        return Job(job_id, self._client, self._address)

    def plan(self, model: AnyPath, **options: Any) -> Forecast:
        """Estimate each layout's memory and speed for a job, with the fields of PlanJobResponse."""
        from hecopipe.client.model_names import model_folder
        from hecopipe.client.options import as_spec
        from hecopipe.storage.model_files import read_config

        name, spec = os.fspath(model), as_spec({"carrier": self._carrier} | options)
        config_json = read_config(folder, name) if (folder := model_folder(name)) else ""
        self.status()
        return self._client.plan(name, config_json, spec)

    def check_paths(self) -> tuple[list[PathCheck], dict[str, str]]:
        """Test every path between the services. Return the checks and the scheduler's versions."""
        self.status()
        return self._client.check_paths()

    def load(
        self,
        model: AnyPath,
        *,
        stages: int | None = None,
        codec: str = "fp32",
        frozen: str = "auto",
        carrier: str | None = None,
        cache_tokens: int | None = None,
        on_progress: Callable[[str], None] = lambda _: None,
    ) -> Model:
        """Load a Hugging Face model, a model folder or a finished run onto the cluster's stages."""
        from hecopipe.client.model import Model

        options = {"stages": stages, "codec": codec, "frozen": frozen, "cache_tokens": cache_tokens}
        spec = parse(ServeSpec, options | {"carrier": carrier or self._carrier})
        self.status()
        return Model(os.fspath(model), spec, self._client, on_progress)

    def load_shared(
        self, model: str, spec: ServeSpec, say: Callable[[str], None], *, stays: bool
    ) -> Model:
        """Load a model for a server: a LoRA run as an adapter on its base, wherever possible."""
        from hecopipe.client.model import Model

        if spec.carrier == "auto":
            spec = spec.model_copy(update={"carrier": self._carrier})
        self.status()
        return Model(model, spec, self._client, say, brings_base=True, stays=stays)
