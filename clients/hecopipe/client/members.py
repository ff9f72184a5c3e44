"""A blocking client of hecopipe.v1.Members, on the device that runs the scheduler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import grpc

from hecopipe.core.errors import RetryableError
from hecopipe.membership.device import MEMBERS_OFFSET, Device
from hecopipe.rpc.channel import open_blocking_channel
from hecopipe.rpc.errors import error_from_status
from hecopipe.rpc.retry import is_unanswered
from hecopipe.v1 import members_pb2 as pb
from hecopipe.v1 import members_pb2_grpc

_TIMEOUT_S = 10.0


def invite(device: Device, devices: int, minutes: float) -> str:
    request = pb.InviteRequest(devices=devices, seconds=60 * minutes)
    return str(_call(device, "Invite", request).code)


def revoke(device: Device, name: str) -> None:
    _call(device, "Revoke", pb.RevokeRequest(name=name.encode(errors="replace").decode()))


def list_members(device: Device) -> Sequence[pb.MemberStatus]:
    return list(_call(device, "ListMembers", pb.ListMembersRequest()).members)


def _call(device: Device, method: str, request: object) -> Any:
    scheduler, roster = device.scheduler(), device.roster
    leader = roster.find(roster.leader)
    assert leader is not None
    target = replace(
        scheduler, port=scheduler.port + MEMBERS_OFFSET, certs=device.certs_for(leader)
    )
    with open_blocking_channel(target) as channel:
        try:
            return getattr(members_pb2_grpc.MembersStub(channel), method)(
                request, timeout=_TIMEOUT_S
            )
        except grpc.RpcError as error:
            if is_unanswered(error):
                raise RetryableError(
                    f"{leader.name}, which runs the scheduler, does not answer at {scheduler}: "
                    "start it again, or take over with `hecopipe start` here"
                ) from None
            raise error_from_status(error) from None
