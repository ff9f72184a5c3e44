"""The gRPC handlers of hecopipe.v1.Stage, for pipelines; see stage.proto."""

from __future__ import annotations

import asyncio
import re
from contextlib import closing
from functools import partial

from hecopipe.core.errors import HecopipeError, InputError, RetryableError
from hecopipe.link.probe import probe
from hecopipe.node.host import SessionHost
from hecopipe.node.serving_session import ServingSession
from hecopipe.node.session import Assignment, Session
from hecopipe.node.stage_session import StageSession
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.schema.plan import Plan
from hecopipe.schema.request import JOB_ID_PATTERN
from hecopipe.schema.spec import TrainSpec, parse_spec
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef
from hecopipe.v1 import stage_pb2 as pb
from hecopipe.v1 import stage_pb2_grpc


class StageService:
    NAME = "hecopipe.v1.Stage"

    def __init__(self, host: SessionHost, server: Server) -> None:
        self._host = host
        stage_pb2_grpc.add_StageServicer_to_server(self, server.grpc)

    async def Measure(self, request: pb.MeasureRequest, context: Context) -> pb.MeasureResponse:
        async with answering(context):
            hardware, spec = self._host.hardware, from_message(TrainSpec, request.spec)
            measure = partial(hardware.measure, request.config_json, spec)
            costs = await self._host.compute.call(lambda: self._host.watchdog.run_long(measure))
            return pb.MeasureResponse(**to_fields(costs))

    async def MeasureLink(
        self, request: pb.MeasureLinkRequest, context: Context
    ) -> pb.MeasureLinkResponse:
        async with answering(context):
            address = self._host.address_of(request.peer, request.address)
            carrier = parse_spec({"carrier": request.carrier}).carrier
            with closing(self._host.endpoint.open(request.peer, address, carrier)) as link:
                return pb.MeasureLinkResponse(**to_fields(await probe(link)))

    async def FindParts(
        self, request: pb.FindPartsRequest, context: Context
    ) -> pb.FindPartsResponse:
        async with answering(context):
            files = [from_message(FileRef, each) for each in request.files]
            found = await asyncio.to_thread(self._host.checkpoint_store.intact, files)
            return pb.FindPartsResponse(files=to_fields(found))

    async def ReadManifests(
        self, request: pb.ReadManifestsRequest, context: Context
    ) -> pb.ReadManifestsResponse:
        async with answering(context):
            if not re.fullmatch(JOB_ID_PATTERN, request.job_id):
                raise InputError(f"{request.job_id[:20]!r} is not a job's id")
            found = self._host.checkpoint_store.manifests(request.job_id)
            packed = await asyncio.to_thread(lambda: [each.packed() for each in found])
            return pb.ReadManifestsResponse(manifests=packed)

    async def Open(self, request: pb.OpenRequest, context: Context) -> pb.OpenResponse:
        async with answering(context):
            host, settings = self._host, self._host.settings
            spec = from_message(TrainSpec, request.spec)
            if settings.role == "worker" and (spec.has_pipelined_workers or not spec.workers):
                raise HecopipeError("it has --role worker: start it without that to use it here")
            peers = {name: host.address_of(name, text) for name, text in request.addresses.items()}
            assignment = Assignment(
                request.epoch,
                from_message(ModelRef, request.model),
                spec,
                peers | {SCHEDULER: settings.scheduler},
            )
            plan = from_message(Plan, request.plan)
            parts = [from_message(FileRef, each) for each in request.parts]
            serve = partial(ServingSession, assignment, host, plan)
            train = partial(StageSession, assignment, host, plan, parts)
            session = await host.join(assignment, serve if request.serves else train)
            if layers := [from_message(FileRef, each) for each in request.layers]:
                return pb.OpenResponse(missing=to_fields(await session.take_layers(layers)))
            missing = await session.find_files()
            return pb.OpenResponse(missing=to_fields(missing), different=session.different_copy)

    async def Load(self, request: pb.LoadRequest, context: Context) -> pb.LoadResponse:
        async with answering(context):
            session = self._host.session(request.epoch, Session)  # type: ignore[type-abstract]
            if not isinstance(session, StageSession | ServingSession):
                raise RetryableError(f"this node is a worker in plan {request.epoch}, not a stage")
            compute = await session.load()
            return pb.LoadResponse(
                weight_bytes=session.weight_bytes,
                compute=compute,
                state_bytes=session.state_bytes,
                checksum=session.checksum,
            )

    async def SendParts(
        self, request: pb.SendPartsRequest, context: Context
    ) -> pb.SendPartsResponse:
        async with answering(context):
            files = [from_message(FileRef, each) for each in request.files]
            session = self._host.session(request.epoch, StageSession)
            await session.send_parts(request.peer, files, request.rate_mbit)
            return pb.SendPartsResponse()

    async def Export(self, request: pb.ExportRequest, context: Context) -> pb.ExportResponse:
        async with answering(context):
            file = await self._host.session(request.epoch, StageSession).export()
            return pb.ExportResponse(file=to_fields(file))

    async def Close(self, request: pb.CloseRequest, context: Context) -> pb.CloseResponse:
        self._host.leave(request.epoch)
        return pb.CloseResponse()
