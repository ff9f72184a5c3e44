"""Which model is loaded, and when it makes way."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.core.tasks import run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.link.endpoint import Endpoint
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler.cluster.registry import Registry
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.replicas.supervisor import Supervisor
from hecopipe.scheduler.serving.deployment import Deployment
from hecopipe.scheduler.serving.engine import InferenceEngine
from hecopipe.scheduler.workloads import model_source
from hecopipe.schema.serve_spec import ServeSpec
from hecopipe.storage.files import FileStore
from hecopipe.storage.model_files import ModelRef, Tuning

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import ServedModel

log = logging.getLogger(__name__)

IDLE_LIFE_S = 600.0
_POLL_S = 0.1


class ModelHost:
    def __init__(
        self,
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
        turn: asyncio.Lock,
        has_jobs: Callable[[], bool],
    ) -> None:
        self._store, self._registry, self._endpoint = store, registry, endpoint
        self.compute = compute
        self._turn, self._has_jobs = turn, has_jobs
        self._engine: InferenceEngine | None = None
        self._stays: dict[InferenceEngine, asyncio.Task[None]] = {}

    async def admit(
        self, model: ModelRef, tuning: Tuning | None, spec: ServeSpec
    ) -> InferenceEngine:
        """It is loaded once the one before it is no longer used."""
        # Before any makes way: the loaded one may be this run, merged.
        if tuning and not await asyncio.to_thread(model_source.is_here, model, self._store):
            raise NotFoundError(f"the scheduler has no copy of {model.name}")
        self._refuse_during_jobs()
        model_id = hashlib.sha256(repr((model, tuning, spec)).encode()).hexdigest()[:16]
        known = self._engine
        if known and known.id == model_id and not (known.has_ended or known.is_unwanted):
            return known
        self._make_way()
        self._engine = engine = InferenceEngine(model_id)
        prepare = partial(self._prepare, model, tuning, spec)
        self._stays[engine] = asyncio.create_task(self._stay(engine, prepare))
        return engine

    def get(self, model_id: str) -> InferenceEngine:
        """New requests do not keep a job waiting."""
        for found in (each for each in self._stays if each.id == model_id and each.is_loaded):
            if found.is_promised or not (found.is_unwanted or self._has_jobs()):
                return found
        raise NotFoundError("that model is not loaded: load it again")

    async def unload(self, model_id: str) -> None:
        if (found := self._engine) and found.id == model_id and found in self._stays:
            found.is_unwanted, found.promised_until = True, 0.0
            await asyncio.wait([self._stays[found]])

    @asynccontextmanager
    async def nodes_alone(self) -> AsyncIterator[None]:
        self._refuse_during_jobs()
        self._make_way()
        async with self._turn:
            yield

    def _refuse_during_jobs(self) -> None:
        if self._has_jobs():
            raise HecopipeError("a job has the nodes: wait for it, or end it with `hecopipe stop`")

    def _make_way(self) -> None:
        if self._engine:
            self._engine.is_unwanted = True

    async def _stay(self, engine: InferenceEngine, prepare: Callable[[Path], ServedModel]) -> None:
        try:
            async with self._turn:
                with tempfile.TemporaryDirectory() as scratch:
                    hosting = self._host(engine, partial(prepare, Path(scratch)))
                    await run_guarded(self._until_unwanted(engine), hosting)
        except Exception as error:
            if not isinstance(error, HecopipeError):
                log.exception("model %s failed", engine.id)
            engine.end(error)
        finally:
            engine.end()
            del self._stays[engine]

    async def _host(self, engine: InferenceEngine, prepare: Callable[[], ServedModel]) -> None:
        served = await self.compute.call(prepare)
        deployment = engine.deployment = Deployment(served, self._registry, self._store, engine.say)
        supervisor = Supervisor(self._registry, self._endpoint, engine.say)
        await supervisor.run(deployment, StageClient, deployment.serve)

    def _prepare(
        self, model: ModelRef, tuning: Tuning | None, spec: ServeSpec, scratch: Path
    ) -> ServedModel:
        from hecopipe.scheduler.serving.served import ServedModel

        files = (*model.files, *((tuning.adapter, *tuning.settings) if tuning else ()))
        for file in (file for file in files if not self._store.find(file)):
            raise InputError(f"{file.name} has not been uploaded")
        return ServedModel(model, tuning, spec, self._store, scratch)

    async def _until_unwanted(self, engine: InferenceEngine) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            is_old = time.monotonic() - engine.used_at > IDLE_LIFE_S
            is_in_the_way = engine.is_unwanted or self._has_jobs()
            if is_in_the_way and engine.deployment and engine.deployment.lacks_nodes:
                raise HecopipeError(
                    f"the nodes are wanted for other work, while it was {engine.progress}"
                )
            is_in_use = engine.users or engine.is_promised
            if not is_in_use and (is_old or is_in_the_way or not engine.is_loaded):
                engine.is_unwanted = True
                return
