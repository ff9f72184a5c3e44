"""Loading and evicting served models."""

from __future__ import annotations

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError
from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.link.endpoint import Endpoint
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.cluster.registry import Registry
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.serving.deployment import Deployment
from hecopipe.scheduler.serving.engine import InferenceEngine, digest
from hecopipe.scheduler.workloads import model_source
from hecopipe.schema.serve_spec import MAX_ADAPTERS, ServeSpec
from hecopipe.storage.files import FileStore
from hecopipe.storage.model_files import AdapterRef, ModelRef

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import ServedModel

log = logging.getLogger(__name__)

IDLE_LIFE_S = 600.0
_POLL_S = 0.1


class ModelHost:
    """Keeps one base loaded, until it has been idle for long or other work needs the nodes."""

    def __init__(
        self,
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
        nodes_lock: asyncio.Lock,
        has_jobs: Callable[[], bool],
    ) -> None:
        self._store, self._registry, self._endpoint = store, registry, endpoint
        self.compute, self._nodes_lock, self._has_jobs = compute, nodes_lock, has_jobs
        self._engine: InferenceEngine | None = None
        self._tasks: dict[InferenceEngine, asyncio.Task[None]] = {}

    async def admit(
        self, model: ModelRef, tuning: AdapterRef | None, spec: ServeSpec
    ) -> InferenceEngine:
        """Return the base's engine. A new one loads once the previous one is out of use."""
        # Check before evicting: the client may fall back on the merged model, which may be loaded.
        if tuning and not await asyncio.to_thread(model_source.is_here, model, self._store):
            raise NotFoundError(f"the scheduler has no copy of {model.name}")
        self._refuse_during_jobs()
        model_id = digest((model.files or model, spec))
        known = self._engine
        if known and known.id == model_id and not (known.has_ended or known.is_evicted):
            variants = known.deployment.served.variants if known.deployment else {}
            if len(variants) <= MAX_ADAPTERS or known.id_of(tuning) in variants:
                return known
        self._evict()
        self._engine = engine = InferenceEngine(model_id)
        prepare = partial(self._prepare, model, spec)
        self._tasks[engine] = asyncio.create_task(self._run_engine(engine, prepare))
        return engine

    def get(self, model_id: str) -> InferenceEngine:
        """Return a loaded model's engine, unless other work is waiting for the nodes."""
        base = model_id.partition("-")[0]
        for found in (each for each in self._tasks if each.id == base and each.is_loaded):
            if found.is_pinned or not (found.is_evicted or self._has_jobs()):
                return found
        raise NotFoundError("that model is not loaded: load it again")

    async def unload(self, model_id: str) -> None:
        if (
            (found := self._engine)
            and found.id == model_id.partition("-")[0]
            and found in self._tasks
        ):
            found.is_evicted, found.pinned_until = True, 0.0
            await asyncio.wait([self._tasks[found]])

    @asynccontextmanager
    async def exclusive_nodes(self) -> AsyncIterator[None]:
        self._refuse_during_jobs()
        self._evict()
        async with self._nodes_lock:
            yield

    def _refuse_during_jobs(self) -> None:
        if self._has_jobs():
            raise HecopipeError("a job has the nodes: wait for it, or end it with `hecopipe stop`")

    def _evict(self) -> None:
        if self._engine:
            self._engine.is_evicted = True

    async def _run_engine(
        self, engine: InferenceEngine, prepare: Callable[[Path], ServedModel]
    ) -> None:
        try:
            async with self._nodes_lock:
                with tempfile.TemporaryDirectory() as scratch:
                    hosting = self._host(engine, partial(prepare, Path(scratch)))
                    await run_guarded(self._until_evicted(engine), hosting)
        except Exception as error:
            if not isinstance(error, HecopipeError):
                log.exception("model %s failed", engine.id)
            engine.end(error)
        finally:
            engine.end()
            del self._tasks[engine]

    async def _host(self, engine: InferenceEngine, prepare: Callable[[], ServedModel]) -> None:
        served = await self.compute.call(prepare)
        deployment = Deployment(served, self._registry, self._store, engine.report)
        engine.deployment = deployment
        supervisor = Supervisor(self._registry, self._endpoint, engine.report)
        await supervisor.run(deployment, StageClient, deployment.serve)

    def _prepare(self, model: ModelRef, spec: ServeSpec, scratch: Path) -> ServedModel:
        from hecopipe.scheduler.serving.served import ServedModel

        return ServedModel(model, spec, self._store, scratch)

    async def _until_evicted(self, engine: InferenceEngine) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            is_old = not engine.stays and time.monotonic() - engine.used_at > IDLE_LIFE_S
            must_unload = engine.is_evicted or self._has_jobs()
            if must_unload and engine.deployment and engine.deployment.lacks_nodes:
                cause = "the nodes are wanted for other work"
                raise HecopipeError(f"{cause}, so the model was unloaded while {engine.progress}")
            is_in_use = engine.users or engine.is_pinned
            if not is_in_use and (is_old or must_unload or not engine.is_loaded):
                engine.is_evicted = True
                return
