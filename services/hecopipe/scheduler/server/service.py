"""The hecopipe.v1.Scheduler gRPC service, which converts between protobuf and Python types."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from hecopipe.core import machine
from hecopipe.core.errors import HecopipeError, InputError, LimitError
from hecopipe.core.tasks import FailureSignal, run_guarded
from hecopipe.core.threads import ComputeThread
from hecopipe.data.image_files import is_packed_images
from hecopipe.link import endpoint
from hecopipe.rpc.address import Address, Trust
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, NotFoundError, answering
from hecopipe.rpc.quota import Quota
from hecopipe.rpc.server import Server
from hecopipe.scheduler.cluster.paths import check_paths
from hecopipe.scheduler.cluster.registry import Registry
from hecopipe.scheduler.mirroring.copies import FileMirror
from hecopipe.scheduler.mirroring.records import RecordMirror
from hecopipe.scheduler.placement.layout_selection import forecast_layouts, planning_for
from hecopipe.scheduler.server.job_queue import JobQueue
from hecopipe.scheduler.server.metrics import samples, serve_metrics
from hecopipe.scheduler.server.node_checkpoints import lacking_manifests, obsolete_checkpoints
from hecopipe.scheduler.server.runner import Runner
from hecopipe.scheduler.server.serving_service import ServingService
from hecopipe.scheduler.serving.host import ModelHost
from hecopipe.schema.request import JobRequest
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import DEFAULT_GRACE_S, SCHEDULER, ClusterStatus, NodeInfo
from hecopipe.storage.files import CLEAR_EVERY_S, PIECE_BYTES, FileRef, FileStore, arrived_bytes
from hecopipe.v1 import scheduler_pb2 as pb
from hecopipe.v1 import scheduler_pb2_grpc

SERVICE = "hecopipe.v1.Scheduler"
MAX_STREAMS = 256
MAX_REQUEST_BYTES = 256 << 10


@dataclass(frozen=True)
class SchedulerSettings:
    listen: Address
    state: Path
    model_dirs: tuple[Path, ...] = ()
    trust: Trust = Trust()  # noqa: RUF009 (it is frozen)
    routes: Mapping[str, Address] | None = None
    grace_s: float = DEFAULT_GRACE_S
    health_listen: Address | None = None
    metrics_listen: Address | None = None
    mirrors: bool = True  # which is of no use where all services share a disk
    own_node: str = ""


class Scheduler:
    def __init__(self, settings: SchedulerSettings) -> None:
        self._server = Server(settings.listen, settings.health_listen)
        self._store = FileStore(settings.state / "files", settings.model_dirs)
        self._registry = Registry(settings.trust, settings.grace_s, settings.own_node)
        self._endpoint = endpoint.Endpoint(SCHEDULER, self._server, settings.routes)
        self._compute, nodes_lock = ComputeThread(), asyncio.Lock()
        self._nodes_lock = nodes_lock
        parts = self._store, self._registry, self._endpoint, self._compute
        self._jobs = JobQueue(settings.state, Runner(settings.state, *parts), nodes_lock)
        self._records = RecordMirror(self._jobs, self._registry, self._endpoint)
        self._copies = FileMirror(self._jobs.all, *parts[:3])
        self._mirrors, self._replaced = settings.mirrors, FailureSignal()
        self._host = ModelHost(*parts, nodes_lock, lambda: self._jobs.is_busy)
        self._services = [SERVICE, endpoint.SERVICE, ServingService(self._host, self._server).NAME]
        self._streams = Quota(MAX_STREAMS, "uploads, downloads and watchers")
        if admission := self._server.admission:
            admission.on_revoked.append(self._on_revoked)
        if address := settings.metrics_listen:
            serve_metrics(address, lambda: samples(self._status(), self._jobs.all()))
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(self, self._server.grpc)

    async def run(self, on_listening: Callable[[Address], None]) -> None:
        """Serve until cancelled."""
        await self._server.start(self._services)
        try:
            self._jobs.restart_unfinished()
            await self._server.set_health(ready=True)
            on_listening(self._server.address)
            mirrors = (self._records.run(), self._copies.run()) if self._mirrors else ()
            guards = self._clear_files(), self._replaced.wait(), *mirrors
            await self._server.fail(await run_guarded(self._compute.failure(), *guards))
        finally:
            await self._server.set_health(ready=False)
            await self._server.stop()
            await self._jobs.close()

    async def _clear_files(self) -> NoReturn:
        while True:
            if self._jobs.is_busy or not self._nodes_lock.locked():  # a served model has no job
                wanted = [file for job in self._jobs.all() for file in job.request.files]
                await asyncio.to_thread(self._store.clear_unused, time.time(), wanted)
            await asyncio.sleep(CLEAR_EVERY_S)

    async def wind_down(self) -> None:
        await self._jobs.wind_down()

    async def FindMissingFiles(
        self, request: pb.FindMissingFilesRequest, context: Context
    ) -> pb.FindMissingFilesResponse:
        async with answering(context):
            missing = await self._missing(from_message(FileRef, each) for each in request.files)
            received = [arrived_bytes(file, self._store.path(file)) for file in missing]
            return pb.FindMissingFilesResponse(files=to_fields(missing), received=received)

    async def UploadFile(
        self, requests: AsyncIterator[pb.UploadFileRequest], context: Context
    ) -> pb.UploadFileResponse:
        async with answering(context), self._streams.taken():
            pieces = aiter(requests)
            piece: pb.UploadFileRequest | None = await anext(pieces, pb.UploadFileRequest())
            assert piece is not None
            file = from_message(FileRef, piece.file)
            with closing(self._store.resume(file, piece.offset)) as partial:
                while piece is not None:
                    await asyncio.to_thread(partial.write, partial.received, piece.data)
                    piece = await anext(pieces, None)
                await asyncio.to_thread(partial.finish)
            return pb.UploadFileResponse()

    async def SubmitJob(
        self, request: pb.SubmitJobRequest, context: Context
    ) -> pb.SubmitJobResponse:
        async with answering(context):
            wanted = await self._read_request(request)
            job = await asyncio.shield(self._jobs.submit(wanted, request.job_id))
            return pb.SubmitJobResponse(job_id=job.status.id)

    async def ResumeJob(
        self, request: pb.ResumeJobRequest, context: Context
    ) -> pb.ResumeJobResponse:
        async with answering(context):
            wanted = await self._read_request(request)
            await asyncio.shield(self._jobs.resume(request.job_id, wanted))
            return pb.ResumeJobResponse()

    async def WatchJob(self, request: pb.WatchJobRequest, context: Context) -> None:
        async with answering(context), self._streams.taken():
            deleted = self._jobs.deleted.get(request.job_id) if request.with_history else None
            steps, notes = request.known_steps, request.known_notes
            while True:
                job = deleted or self._jobs.get(request.job_id)
                async for update in job.watch(steps, notes, with_history=request.with_history):
                    await context.write(pb.WatchJobResponse(**to_fields(update)))
                    steps = update.steps[-1].step if update.steps else steps
                    notes += len(update.notes)
                if not job.is_replaced:
                    return

    async def StopJob(self, request: pb.StopJobRequest, context: Context) -> pb.StopJobResponse:
        async with answering(context):
            await asyncio.shield(self._jobs.stop(request.job_id))
            return pb.StopJobResponse()

    async def DownloadFile(self, request: pb.DownloadFileRequest, context: Context) -> None:
        async with answering(context), self._streams.taken():
            job = self._jobs.get(request.job_id)
            if request.name not in (file.name for file in job.status.results):
                raise NotFoundError(f"job {request.job_id} has no result {request.name!r}")
            with (job.results_folder / request.name).open("rb") as file:
                file.seek(min(request.offset, 2**62))
                while data := await asyncio.to_thread(file.read, PIECE_BYTES):
                    await context.write(pb.DownloadFileResponse(data=data))

    async def MergeResults(
        self, request: pb.MergeResultsRequest, context: Context
    ) -> pb.MergeResultsResponse:
        async with answering(context):
            await asyncio.shield(self._jobs.merge(request.job_id))
            return pb.MergeResultsResponse()

    async def DeleteJob(
        self, request: pb.DeleteJobRequest, context: Context
    ) -> pb.DeleteJobResponse:
        async with answering(context):
            await asyncio.shield(self._jobs.delete(request.job_id))
            return pb.DeleteJobResponse()

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(**to_fields(self._status()))

    async def PlanJob(self, request: pb.PlanJobRequest, context: Context) -> pb.PlanJobResponse:
        async with answering(context), self._host.exclusive_nodes():
            spec = from_message(TrainSpec, request.spec)
            planning = await self._compute.call(
                lambda: planning_for(request.model, request.config_json, spec)
            )
            members = self._registry.idle()
            forecast = await forecast_layouts(planning, members, self._registry, self._endpoint)
            return pb.PlanJobResponse(**to_fields(forecast))

    async def CheckPaths(
        self, request: pb.CheckPathsRequest, context: Context
    ) -> pb.CheckPathsResponse:
        async with answering(context), self._streams.taken():
            checks = await check_paths(self._registry.present(), self._endpoint, by_udp=True)
            return pb.CheckPathsResponse(checks=to_fields(checks), versions=machine.versions())

    async def Heartbeat(
        self, request: pb.HeartbeatRequest, context: Context
    ) -> pb.HeartbeatResponse:
        async with answering(context):
            if (admission := self._server.admission) and admission.name_of(
                context
            ) != request.node.name:
                raise InputError("a paired device's node has the device's name")
            if request.replaced_scheduler == self._registry.id:
                problem = f"another scheduler has taken over node {request.node.name[:100]}"
                self._replaced.set(HecopipeError(f"{problem}, so this one ends"))
            member = await self._registry.on_heartbeat(from_message(NodeInfo, request.node))
            return pb.HeartbeatResponse(
                epoch=member.plan_id,
                discard=obsolete_checkpoints(self._jobs, member.info),
                is_stuck=member.is_stuck,
                manifests=lacking_manifests(self._jobs, member.info),
                scheduler=self._registry.id,
            )

    def _on_revoked(self, name: str) -> None:
        self._registry.remove(name)
        for job in (each for each in self._jobs.all() if name in each.totals.devices):
            job.totals.devices.remove(name)
            job.update()

    def _status(self) -> ClusterStatus:
        nodes, jobs = self._registry.status(), self._jobs.all()
        job = next((job for job in jobs if not job.status.state.is_final), None)
        pace = job.recent.pace(job.status, job.spec, nodes) if job else None
        if job and pace and is_packed_images(job.request.data.name):
            pace = replace(pace, counts_images=True)
        deleted = (job.status for job in self._jobs.deleted.values())
        return ClusterStatus(
            nodes,
            tuple(job.status for job in jobs),
            self._endpoint.stats(),
            pace,
            tuple(replace(each, plan=None, results=(), holdings=()) for each in deleted),
            str(self._server.address),
            self._server.address.certs is not None,
        )

    async def _read_request(self, request: pb.SubmitJobRequest | pb.ResumeJobRequest) -> JobRequest:
        if not request.model.name or not request.HasField("data"):
            raise InputError("a job needs a model name and data")
        if request.ByteSize() > MAX_REQUEST_BYTES:
            raise LimitError(f"a job's request may have up to {MAX_REQUEST_BYTES:,} bytes")
        wanted = from_message(JobRequest, request)
        if missing := await self._missing(wanted.files):
            raise InputError(f"{missing[0].name} has not been uploaded")
        return wanted

    async def _missing(self, files: Iterable[FileRef]) -> list[FileRef]:
        return await asyncio.to_thread(lambda: [f for f in files if not self._store.find(f)])
