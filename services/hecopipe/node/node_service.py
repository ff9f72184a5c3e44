"""The gRPC handlers of hecopipe.v1.Node, which every node serves; see node.proto."""

from __future__ import annotations

from hecopipe.link.reach import reach
from hecopipe.node.host import SessionHost
from hecopipe.rpc.convert import to_fields
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.v1 import node_pb2 as pb
from hecopipe.v1 import node_pb2_grpc


class NodeService:
    NAME = "hecopipe.v1.Node"

    def __init__(self, host: SessionHost, server: Server) -> None:
        self._host = host
        node_pb2_grpc.add_NodeServicer_to_server(self, server.grpc)

    async def Identify(self, request: pb.IdentifyRequest, context: Context) -> pb.IdentifyResponse:
        return pb.IdentifyResponse(name=self._host.endpoint.name)

    async def Reach(self, request: pb.ReachRequest, context: Context) -> pb.ReachResponse:
        async with answering(context):
            address = self._host.address_of(request.peer, request.address)
            check = await reach(self._host.endpoint, request.peer, address, by_udp=request.by_udp)
            return pb.ReachResponse(check=to_fields(check))
