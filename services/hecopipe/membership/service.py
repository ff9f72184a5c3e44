"""The gRPC handlers of hecopipe.v1.Members, which every paired device serves; see members.proto."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote

from hecopipe.core.errors import HecopipeError
from hecopipe.membership.codes import Invitations
from hecopipe.membership.device import Device
from hecopipe.membership.peers import POLL_S, WAIT_S, Peers
from hecopipe.membership.roster import Roster
from hecopipe.rpc.address import Address
from hecopipe.rpc.admission import peer_fingerprint
from hecopipe.rpc.errors import Context, answering
from hecopipe.rpc.server import Server
from hecopipe.storage.stored import pack
from hecopipe.v1 import members_pb2 as pb
from hecopipe.v1 import members_pb2_grpc

log = logging.getLogger(__name__)


class MembersService:
    NAME = "hecopipe.v1.Members"

    def __init__(
        self, device: Device, peers: Peers, invitations: Invitations, server: Server
    ) -> None:
        self._device, self._peers, self._invitations = device, peers, invitations
        members_pb2_grpc.add_MembersServicer_to_server(self, server.grpc)

    async def Sync(self, request: pb.SyncRequest, context: Context) -> pb.SyncResponse:
        async with answering(context):
            device = self._device
            host = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
            address = Address.parse(f"{host}:{request.port}", insecure=True)
            self._peers.on_heard(peer_fingerprint(context), address, request.roster)
            # An earlier leader may have revoked a device after the takeover.
            if device.is_leader and request.version == str(device.roster.version):
                known = {member.fingerprint for member in device.roster.members}
                if missed := known.intersection(request.revoked) - {device.fingerprint}:
                    self._revoke(lambda own: replace(own.without(missed), serial=own.serial + 1))
            until = time.monotonic() + WAIT_S * request.waits
            while str(device.roster.version) == request.version and time.monotonic() < until:
                await asyncio.sleep(POLL_S)
            roster = device.roster
            return pb.SyncResponse(
                roster=b"" if str(roster.version) == request.version else pack(roster),
                addresses={key: str(each) for key, each in device.addresses().items()},
            )

    async def Invite(self, request: pb.InviteRequest, context: Context) -> pb.InviteResponse:
        async with answering(context):
            self._check_leads()
            return pb.InviteResponse(
                code=str(self._invitations.add(request.devices, request.seconds))
            )

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        async with answering(context):
            self._check_leads()
            self._revoke(lambda roster: roster.revoking(request.name))
            log.info("%s is revoked", request.name)
            return pb.RevokeResponse()

    async def ListMembers(
        self, request: pb.ListMembersRequest, context: Context
    ) -> pb.ListMembersResponse:
        async with answering(context):
            self._check_leads()
            return pb.ListMembersResponse(members=statuses(self._device, self._peers.is_online))

    def _revoke(self, change: Callable[[Roster], Roster]) -> None:
        self._device.change_roster(change)
        self._invitations.withdraw_all()  # the revoked device may know a code

    def _check_leads(self) -> None:
        if not self._device.is_leader:
            raise HecopipeError(f"{self._device.name} no longer runs the scheduler: try again")


def statuses(device: Device, is_online: Callable[[str], bool]) -> list[pb.MemberStatus]:
    roster, addresses = device.roster, device.addresses()
    return [
        pb.MemberStatus(
            name=member.name,
            fingerprint=member.fingerprint,
            runs_scheduler=member.fingerprint == roster.leader,
            is_online=is_online(member.fingerprint),
            address=str(addresses.get(member.fingerprint, "")),
        )
        for member in roster.members
    ]
