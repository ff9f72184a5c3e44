"""Join codes and the pairing exchange, over loopback."""

import asyncio
import stat
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zeroconf import ServiceInfo

from hecopipe.core.errors import InputError, LimitError, PeerError
from hecopipe.membership import codes, discovery, pairing
from hecopipe.membership.codes import MAX_WRONG_GUESSES, Invitations, JoinCode, Verdict
from hecopipe.membership.device import PAIRING_OFFSET, Device, Identity
from hecopipe.membership.joining import Search
from hecopipe.membership.pairing import Applicant, NotPaired, PairingServer, Wire
from hecopipe.membership.roster import Member, Roster
from hecopipe.rpc.address import Address
from hecopipe.rpc.certs import read_certs, write_certs
from hecopipe.storage.stored import pack
from support.pairing import PairingTarget, framed


def newcomer(name="new"):
    return Member(name, Identity.new().certificate)


def mistyped(code):
    return replace(code, secret=code.secret[:-1] + ("0" if code.secret[-1] != "0" else "1"))


@asynccontextmanager
async def listening(serve):
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield Address("127.0.0.1", listener.sockets[0].getsockname()[1] - PAIRING_OFFSET)


async def connect(address):
    return await asyncio.open_connection(address.host, address.port + PAIRING_OFFSET)


class Founder:
    def __init__(self, folder):
        self.device, self.invitations = Device.found_cluster(folder, "first"), Invitations()
        self.server = PairingServer(self.device, self.invitations)

    @property
    def names(self):
        return [member.name for member in self.device.roster.members]

    async def join(self, code, member=None, through=None):
        search = Search(code, member or newcomer(), "127.0.0.1", through or self.address)
        return (await search.pair())[0]


@pytest.fixture
async def founder(tmp_path):
    founder = Founder(tmp_path / "first")
    async with listening(founder.server.serve) as founder.address:
        yield founder


def relay_to(address, change=lambda number, message: message):
    """A device in the middle, which passes the four messages on, as `change` leaves them."""

    async def relay(reader, writer):
        near, far = Wire(reader, writer), Wire(*await connect(address))
        with closing(near), closing(far), suppress(PeerError):
            for number, (source, target) in enumerate([(near, far), (far, near)] * 2):
                await target.write(change(number, await source.read(1 << 20)))

    return relay


async def test_a_code_admits_its_number_of_devices_and_is_then_used(founder):
    code, second = founder.invitations.add(2, 60), newcomer("first")
    assert (await founder.join(code)) == founder.device.roster
    await founder.join(code, second)
    with pytest.raises(InputError, match="has been used"):
        await founder.join(code)
    await founder.join(code, second)  # as when the last answer was lost
    assert founder.names == ["first", "new", "first-2"]
    assert stat.S_IMODE((founder.device.state / "device.json").stat().st_mode) == 0o600


async def test_a_few_wrong_guesses_end_a_code_even_in_parallel(founder):
    code = founder.invitations.add(1, 60)
    guesses = (founder.join(mistyped(code)) for _ in range(pairing.MAX_PER_HOST))
    errors = await asyncio.gather(*guesses, return_exceptions=True)
    assert sum("is wrong" in str(error) for error in errors) == MAX_WRONG_GUESSES
    with pytest.raises(InputError, match="was ended"):
        await founder.join(code)
    assert founder.names == ["first"]


async def test_another_clusters_code_is_no_guess(founder):
    code = founder.invitations.add(1, 60)
    for _ in range(2 * MAX_WRONG_GUESSES):
        with pytest.raises(InputError, match="no cluster here knows"):
            await founder.join(replace(code, label="ZZZ" if code.label != "ZZZ" else "YYY"))
    await founder.join(code)


async def test_a_code_expires_even_in_the_middle_of_an_exchange(founder, monkeypatch):
    code, later = founder.invitations.add(1, 60), codes._now() + 61

    def let_time_pass(number, message):
        if number == 2:
            monkeypatch.setattr(codes, "_now", lambda: later)
        return message

    async with listening(relay_to(founder.address, let_time_pass)) as slow:
        for through in (slow, None):
            with pytest.raises(InputError, match="has expired"):
                await founder.join(code, through=through)
    assert founder.names == ["first"]


async def test_a_recorded_exchange_shows_nothing_and_cannot_be_replayed(founder):
    code, heard, member = founder.invitations.add(5, 60), [], newcomer()
    async with listening(relay_to(founder.address, lambda _, m: heard.append(m) or m)) as tap:
        await founder.join(code, member, through=tap)
    for secret in (code.secret[:3] + "-", code.secret, "CERTIFICATE", "first"):
        assert secret.encode() not in b"".join(heard)
    with closing(Wire(*await connect(founder.address))) as wire:
        await wire.write(heard[0])
        await wire.read(100)
        await wire.write(heard[2])
        assert await wire.read(1 << 20) == bytes([Verdict.WRONG])

    async def replay_cluster(reader, writer):
        writer.write(framed(heard[1], heard[3]))
        await reader.read()

    async with listening(replay_cluster) as impostor:
        with pytest.raises(InputError, match="another device answered"):
            await founder.join(code, member, through=impostor)


async def test_a_device_in_the_middle_pairs_with_neither_side(founder, tmp_path):
    code, middle = founder.invitations.add(1, 60), Founder(tmp_path / "middle")
    guess = mistyped(code)  # it has heard the label
    middle.invitations._by_label[code.label] = codes.Invitation(guess, 1, codes._now() + 60)
    async with listening(middle.server.serve) as address:
        with pytest.raises(InputError, match="another device answered"):
            await founder.join(code, through=address)
    with pytest.raises(InputError, match="is wrong"):
        await founder.join(guess)
    assert founder.names == middle.names == ["first"]


@pytest.mark.parametrize("changed", range(4))
async def test_a_message_that_is_changed_on_its_way_pairs_no_device(founder, changed):
    def flip(number, message):
        return message[:-1] + bytes([message[-1] ^ (number == changed)])

    applicant = Applicant(founder.invitations.add(1, 60), newcomer())
    async with listening(relay_to(founder.address, flip)) as address:
        with closing(Wire(*await connect(address))) as wire, pytest.raises((NotPaired, PeerError)):
            await applicant.pair(wire)
    assert founder.names == ["first", "new"][: 1 + (changed == 3)]


async def test_an_impostor_gets_only_a_few_guesses_from_a_device(founder):
    code, proofs = founder.invitations.add(1, 60), []

    def keep_proof(number, message):
        if number == 2:
            proofs.append(message)
            raise PeerError("it hangs up")
        return message

    async with listening(relay_to(founder.address, keep_proof)) as address:
        with pytest.raises(Exception, match="keeps being broken off"):
            await founder.join(code, through=address)
    assert len(proofs) == MAX_WRONG_GUESSES


async def test_strangers_connections_are_limited_in_size_number_and_time(founder, monkeypatch):
    monkeypatch.setattr(pairing, "TIMEOUT_S", 30)
    reader, writer = await connect(founder.address)
    writer.write((1 << 31).to_bytes(4, "big"))
    assert await reader.read() == b""
    monkeypatch.setattr(pairing, "TIMEOUT_S", 1)
    idle = [await connect(founder.address) for _ in range(pairing.MAX_PER_HOST + 1)]
    assert await idle[-1][0].read() == b""
    assert not any(reader.at_eof() for reader, _ in idle[:-1])
    assert [await reader.read() for reader, _ in idle] == [b""] * len(idle)
    await founder.join(founder.invitations.add(1, 60))


async def test_an_authority_or_a_bad_name_is_refused_even_with_the_code(founder, tmp_path):
    write_certs(tmp_path / "certs")
    code, own = founder.invitations.add(1, 60), newcomer()
    for member in (
        Member("a", read_certs(tmp_path / "certs").authority.decode()),
        Member("a", own.certificate + newcomer().certificate),
        replace(own, name="a\nb"),
    ):
        with pytest.raises(InputError, match="the cluster refuses"):
            await founder.join(code, member)
    assert founder.names == ["first"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return PairingTarget(tmp_path_factory.mktemp("target"))


@settings(max_examples=60)
@given(st.data())
def test_no_bytes_pair_a_device_or_break_either_side(target, data):
    """tests/fuzz/fuzz.py does this at length."""
    seed = bytearray(data.draw(st.sampled_from(target.seeds)))
    for place, value in data.draw(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)))):
        seed[place % len(seed)] = value
    target.feed(bytes(seed) + data.draw(st.binary(max_size=60)))


@given(st.text(max_size=20))
def test_any_text_is_a_code_or_a_clear_error(text):
    with suppress(InputError):
        assert JoinCode.parse(str(code := JoinCode.parse(text))) == code


def test_a_code_reads_as_people_type_it():
    assert str(JoinCode.parse(" k7q 4m2\N{EN DASH}xo1\n")) == str(JoinCode.parse("K7Q4M2X0l"))


def test_open_codes_are_limited():
    invitations = Invitations()
    with pytest.raises(LimitError):
        for _ in range(17):
            invitations.add(1, 60)
    for _ in range(100):
        invitations.withdraw_all()
        invitations.add(1, 60)
    assert len(invitations._by_label) <= 64


def test_an_announcement_cannot_point_at_loopback_or_name_endless_addresses():
    hosts = ["127.0.0.1", "0.0.0.0", *(f"10.0.0.{n}" for n in range(1, 40))]
    name = f"{'a' * 32}-{'b' * 8}.{discovery.SERVICE_TYPE}"
    info = ServiceInfo(discovery.SERVICE_TYPE, name, 7470, parsed_addresses=hosts)
    found = discovery.sighting_of(info, on_loopback=False)
    assert [each.host for each in found.addresses] == hosts[2 : discovery.MAX_ADDRESSES]
    info.port = 65535
    assert discovery.sighting_of(info, on_loopback=False) is None


def test_no_roster_undoes_a_revocation_or_comes_from_a_revoked_device():
    a, b, c = map(newcomer, "abc")
    whole = Roster("0" * 16, a.fingerprint, ()).admitting(a).admitting(b).admitting(c)
    without_c = whole.revoking("c")
    assert without_c.updated(whole.led_by(c.fingerprint)) == without_c
    merged = without_c.updated(whole.led_by(b.fingerprint))
    assert (merged.leader, merged.members) == (b.fingerprint, (a, b))
    misled = replace(whole.led_by(c.fingerprint), term=99).revoking("b")
    assert misled.updated(without_c) == without_c
    assert whole.updated(replace(misled, cluster="1" * 16)) == whole
    with pytest.raises(InputError, match="was revoked"):
        without_c.admitting(c)
    with pytest.raises(InputError, match="runs the scheduler"):
        whole.revoking("a")
    with pytest.raises(PeerError):
        Roster.unpacked(pack(replace(whole, cluster="../../elsewhere")))
