"""hecopipe.v1.Worker: where protobuf messages end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hecopipe.gradcode.messages import Lesson, Shard
from hecopipe.model_files import ModelRef
from hecopipe.node.session import Assignment
from hecopipe.node.worker_session import WorkerSession
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.spec import TrainSpec
from hecopipe.status import SCHEDULER
from hecopipe.v1 import worker_pb2 as pb
from hecopipe.v1 import worker_pb2_grpc

if TYPE_CHECKING:
    from hecopipe.node.node import Node


class WorkerService:
    NAME = "hecopipe.v1.Worker"

    def __init__(self, node: Node, server: Server) -> None:
        self._node = node
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server.grpc)

    async def Open(self, request: pb.WorkerOpenRequest, context: Context) -> pb.WorkerOpenResponse:
        async with answering(context):
            assignment = Assignment(
                request.epoch,
                from_message(ModelRef, request.model),
                from_message(TrainSpec, request.spec),
                {SCHEDULER: self._node.settings.scheduler},
            )
            lesson = from_message(Lesson, request.lesson)
            session = self._node.join(
                assignment, lambda node: WorkerSession(assignment, node, lesson)
            )
            return pb.WorkerOpenResponse(missing=to_fields(await session.find_files()))

    async def Load(self, request: pb.WorkerLoadRequest, context: Context) -> pb.WorkerLoadResponse:
        async with answering(context):
            session = self._node.session(request.epoch, WorkerSession)
            compute, checksum = await session.load()
            return pb.WorkerLoadResponse(
                weight_bytes=session.weight_bytes, compute=compute, checksum=checksum
            )

    async def Hold(self, request: pb.WorkerHoldRequest, context: Context) -> pb.WorkerHoldResponse:
        async with answering(context):
            shards = [from_message(Shard, each) for each in request.shards]
            await self._node.session(request.epoch, WorkerSession).hold(shards)
            return pb.WorkerHoldResponse()

    async def Close(
        self, request: pb.WorkerCloseRequest, context: Context
    ) -> pb.WorkerCloseResponse:
        self._node.leave(request.epoch)
        return pb.WorkerCloseResponse()
