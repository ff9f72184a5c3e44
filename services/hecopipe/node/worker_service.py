"""The gRPC handlers of hecopipe.v1.Worker, for gradient coding; see worker.proto."""

from __future__ import annotations

from hecopipe.gradcode.messages import DatasetInfo, Shard
from hecopipe.node.host import SessionHost
from hecopipe.node.session import Assignment
from hecopipe.node.worker_session import WorkerSession
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER
from hecopipe.storage.model_files import ModelRef
from hecopipe.v1 import worker_pb2 as pb
from hecopipe.v1 import worker_pb2_grpc


class WorkerService:
    NAME = "hecopipe.v1.Worker"

    def __init__(self, host: SessionHost, server: Server) -> None:
        self._host = host
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server.grpc)

    async def Open(self, request: pb.WorkerOpenRequest, context: Context) -> pb.WorkerOpenResponse:
        async with answering(context):
            assignment = Assignment(
                request.epoch,
                from_message(ModelRef, request.model),
                from_message(TrainSpec, request.spec),
                {SCHEDULER: self._host.settings.scheduler},
            )
            host, dataset = self._host, from_message(DatasetInfo, request.lesson)
            session = await host.join(assignment, lambda: WorkerSession(assignment, host, dataset))
            return pb.WorkerOpenResponse(missing=to_fields(await session.find_files()))

    async def Load(self, request: pb.WorkerLoadRequest, context: Context) -> pb.WorkerLoadResponse:
        async with answering(context):
            session = self._host.session(request.epoch, WorkerSession)
            compute = await session.load()
            return pb.WorkerLoadResponse(
                weight_bytes=session.weight_bytes, compute=compute, checksum=session.checksum
            )

    async def Hold(self, request: pb.WorkerHoldRequest, context: Context) -> pb.WorkerHoldResponse:
        async with answering(context):
            shards = [from_message(Shard, each) for each in request.shards]
            await self._host.session(request.epoch, WorkerSession).hold(shards)
            return pb.WorkerHoldResponse()

    async def Close(
        self, request: pb.WorkerCloseRequest, context: Context
    ) -> pb.WorkerCloseResponse:
        self._host.leave(request.epoch)
        return pb.WorkerCloseResponse()
