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

from hecopipe.errors import HecopipeError, InputError
from hecopipe.files import FileStore
from hecopipe.link.endpoint import Endpoint
from hecopipe.model_files import ModelRef, Tuning
from hecopipe.rpc.errors import NotFoundError
from hecopipe.scheduler import model_source
from hecopipe.scheduler.registry import Registry
from hecopipe.scheduler.serving.deployment import Deployment
from hecopipe.scheduler.serving.residence import Residence
from hecopipe.scheduler.tasks import unless
from hecopipe.serve_spec import ServeSpec
from hecopipe.threads import ComputeThread

if TYPE_CHECKING:
    from hecopipe.scheduler.serving.served import Served

log = logging.getLogger(__name__)

IDLE_LIFE_S = 600.0
_POLL_S = 0.1


class Host:
    def __init__(
        self,
        store: FileStore,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
        turn: asyncio.Lock,
        has_jobs: Callable[[], bool],
    ) -> None:
        self._store, self._registry, self._endpoint, self.compute = (
            store,
            registry,
            endpoint,
            compute,
        )
        self._turn, self._has_jobs = turn, has_jobs
        self._residence: Residence | None = None
        self._stays: dict[Residence, asyncio.Task[None]] = {}

    async def admit(self, model: ModelRef, tuning: Tuning | None, spec: ServeSpec) -> Residence:
        """It is loaded once the one before it is no longer used."""
        # Before any makes way: the loaded one may be this run, merged.
        if tuning and not await asyncio.to_thread(model_source.is_here, model, self._store):
            raise NotFoundError(f"the scheduler has no copy of {model.name}")
        self._refuse_during_jobs()
        model_id = hashlib.sha256(repr((model, tuning, spec)).encode()).hexdigest()[:16]
        known = self._residence
        if known and known.id == model_id and not (known.has_ended or known.is_unwanted):
            return known
        self._make_way()
        self._residence = residence = Residence(model_id)
        prepare = partial(self._prepare, model, tuning, spec)
        self._stays[residence] = asyncio.create_task(self._stay(residence, prepare))
        return residence

    def get(self, model_id: str) -> Residence:
        """New requests do not keep a job waiting."""
        for found in (each for each in self._stays if each.id == model_id and each.is_loaded):
            if found.is_promised or not (found.is_unwanted or self._has_jobs()):
                return found
        raise NotFoundError("that model is not loaded: load it again")

    async def unload(self, model_id: str) -> None:
        if (found := self._residence) and found.id == model_id and found in self._stays:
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
        if self._residence:
            self._residence.is_unwanted = True

    async def _stay(self, residence: Residence, prepare: Callable[[Path], Served]) -> None:
        try:
            async with self._turn:
                with tempfile.TemporaryDirectory() as scratch:
                    hosting = self._host(residence, partial(prepare, Path(scratch)))
                    await unless(self._until_unwanted(residence), hosting)
        except Exception as error:
            if not isinstance(error, HecopipeError):
                log.exception("model %s failed", residence.id)
            residence.end(error)
        finally:
            residence.end()
            del self._stays[residence]

    async def _host(self, residence: Residence, prepare: Callable[[], Served]) -> None:
        served = await self.compute.call(prepare)
        parts = self._registry, self._endpoint, self._store
        residence.deployment = Deployment(served, *parts, residence.say)
        await residence.deployment.keep()

    def _prepare(
        self, model: ModelRef, tuning: Tuning | None, spec: ServeSpec, scratch: Path
    ) -> Served:
        from hecopipe.scheduler.serving.served import Served

        files = (*model.files, *((tuning.adapter, *tuning.settings) if tuning else ()))
        for file in (file for file in files if not self._store.find(file)):
            raise InputError(f"{file.name} has not been uploaded")
        return Served(model, tuning, spec, self._store, scratch)

    async def _until_unwanted(self, residence: Residence) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            is_old = time.monotonic() - residence.used_at > IDLE_LIFE_S
            is_in_the_way = residence.is_unwanted or self._has_jobs()
            if is_in_the_way and residence.deployment and residence.deployment.lacks_nodes:
                raise HecopipeError(
                    f"the nodes are wanted for other work, while it was {residence.progress}"
                )
            is_in_use = residence.users or residence.is_promised
            if not is_in_use and (is_old or is_in_the_way or not residence.is_loaded):
                residence.is_unwanted = True
                return
