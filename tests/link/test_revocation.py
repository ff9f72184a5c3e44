"""Who a paired device's services talk to, over real TLS and UDP."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hecopipe.harq.outgoing import Priority
from hecopipe.link.endpoint import SERVICE, Endpoint
from hecopipe.link.link import LinkError
from hecopipe.membership import takeover
from hecopipe.membership.device import Device, Identity, Settings
from hecopipe.membership.roster import Member
from hecopipe.rpc.address import Address, Trust
from hecopipe.rpc.certs import write_certs
from hecopipe.rpc.channel import open_channel
from hecopipe.rpc.server import Server

CHECK = health_pb2.HealthCheckRequest()


def admit(founder, folder, name):
    identity = Identity.new()
    founder.change_roster(lambda roster: roster.admitting(Member(name, identity.certificate)))
    return Device.create(folder / name, Settings(founder.roster.cluster, identity), founder.roster)


@asynccontextmanager
async def serving(name, certs):
    server = Server(Address("127.0.0.1", 0, certs))
    endpoint = Endpoint(name, server)
    endpoint.received, endpoint.address = [], server.address
    endpoint.on_message = lambda _, message, free: (endpoint.received.append(message), free())
    await server.start([SERVICE])
    try:
        yield endpoint
    finally:
        endpoint.close()
        await server.stop()


async def answers(address, certs):
    async with open_channel(replace(address, certs=certs)) as channel:
        try:
            return bool(await health_pb2_grpc.HealthStub(channel).Check(CHECK, timeout=20))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False


async def test_a_revoked_device_loses_its_calls_and_its_udp_keys(tmp_path):
    a = Device.found_cluster(tmp_path / "a", "a")
    b, c = admit(a, tmp_path, "b"), admit(a, tmp_path, "c")
    async with serving("a", a.certs) as here, serving("b", b.certs) as there:
        inward = there.open("a", replace(here.address, certs=b.certs), "udp")
        outward = here.open("b", replace(there.address, certs=a.certs), "udp")
        for link in (inward, outward):
            await link.send(b"before", Priority.CONTROL)
        # It goes on by UDP alone, as a device that ignores its stream's end would.
        inward._carriers._needs_stream = lambda: False
        async with open_channel(replace(here.address, certs=b.certs)) as channel:
            stub = health_pb2_grpc.HealthStub(channel)
            await (watch := stub.Watch(CHECK)).read()
            a.change_roster(lambda roster: roster.revoking("b"))
            for call in (watch.read, lambda: stub.Check(CHECK)):
                with pytest.raises(grpc.RpcError) as refusal:
                    await call()
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        sent_bytes, late = there.wire_bytes, inward.send(b"after", Priority.CONTROL)
        await asyncio.wait([late], timeout=0.5)
        assert there.wire_bytes > sent_bytes and not late.done()
        with pytest.raises(LinkError, match="revoked"):
            await outward.send(b"after", Priority.CONTROL)
        assert here.received == there.received == [b"before"]
        inward.close()
        assert not await answers(here.address, b.certs)
        assert not await answers(there.address, a.certs)
        assert await answers(here.address, c.certs)


async def test_only_members_are_answered_and_only_the_member_that_is_called_answers(tmp_path):
    a, other = (Device.found_cluster(tmp_path / name, "a") for name in ("a", "other"))
    async with serving("a", a.certs) as here, serving("a", other.certs) as impostor:
        b = admit(a, tmp_path, "b")  # while the service runs
        assert await answers(here.address, b.certs)
        assert not await answers(
            here.address, replace(other.certs, authority=a.certs.authority, reload=None)
        )
        assert not await answers(here.address, None)
        assert not await answers(impostor.address, b.certs)
        assert not await answers(here.address, b.certs_for(b.roster.members[1]))


async def test_a_service_takes_up_renewed_certificates(tmp_path):
    for name in ("own", "renewed"):
        write_certs(tmp_path / name)
    own, renewed = (Trust.of(tmp_path / name, insecure=False).certs for name in ("own", "renewed"))
    old = replace(own, reload=None)
    async with serving("a", own) as here:
        assert not await answers(here.address, renewed)
        for number, name in enumerate(("tls.key", "tls.crt", "ca.crt")):
            assert number == 2 or await answers(here.address, old)  # a half-renewed folder waits
            (tmp_path / "own" / name).write_bytes((tmp_path / "renewed" / name).read_bytes())
        assert await answers(here.address, renewed)
        assert await answers(here.address, own)


async def test_a_device_that_missed_a_revocation_does_not_take_the_revoked_ones_roster(
    tmp_path, monkeypatch
):
    a = Device.found_cluster(tmp_path / "a", "a")
    _, revoked, stale = (admit(a, tmp_path, name) for name in ("honest", "revoked", "stale"))
    stale.save(replace(stale.settings, host="127.0.0.1"))
    forged = replace(a.roster.admitting(Member("again", Identity.new().certificate)), serial=99)
    answers = {
        revoked.fingerprint: forged,
        a.roster.members[1].fingerprint: a.roster.revoking("revoked"),
    }

    async def look_for(peers, _):
        peers.rosters = answers
        return set(answers)

    monkeypatch.setattr(takeover.Peers, "look_for", look_for)
    monkeypatch.setattr(takeover, "_SEARCH_S", 0)
    await takeover.lead_unless_led(stale, insists=False)
    assert stale.is_leader
    assert [member.name for member in stale.roster.members] == ["a", "honest", "stale"]
