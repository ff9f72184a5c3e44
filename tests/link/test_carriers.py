"""Real sockets and real gRPC, through the relay."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from hecopipe.client.relay import Relay
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.harq.outgoing import Priority
from hecopipe.link import carriers, endpoint
from hecopipe.link import link as link_module
from hecopipe.link.exchange import Exchange
from hecopipe.link.link import Link, LinkError
from hecopipe.pipeline.messages import GlobalGradNorm, TensorMessage
from hecopipe.rpc.address import Address
from hecopipe.rpc.server import Server
from hecopipe.storage.files import FileRef, FileStore

pytestmark = pytest.mark.slow

STABLE = SCENARIOS["stable"]


class Middlebox(Relay):
    """A relay that can filter datagrams, forget its NAT entries, and reset connections."""

    def __init__(self, scenario):
        self.largest_datagram, self.flows, self.stale, self.writers = 9999, set(), set(), []
        self.captured = []
        super().__init__(scenario, 0, ["a", "b"])

    def _send_datagram(self, source, target, datagram, through, where):
        if source == "a":
            self.flows.add(through)
            self.captured.append(datagram)
        if len(datagram) <= self.largest_datagram and through not in self.stale:
            super()._send_datagram(source, target, datagram, through, where)

    async def _splice(self, source, target, reader, writer):
        self.writers.append(writer)
        await super()._splice(source, target, reader, writer)

    def reset_connections(self):
        for writer in list(self.writers):
            self._loop.call_soon_threadsafe(writer.transport.abort)


class Host:
    async def start(self, name="b", port=0):
        self.server, self.received = Server(Address("127.0.0.1", port)), []
        self.endpoint = endpoint.Endpoint(name, self.server)
        self.endpoint.on_message = self._take
        await self.server.start([endpoint.SERVICE])
        return self

    def _take(self, sender, message, release):
        self.received.append(message)
        release()

    async def stop(self):
        self.endpoint.close()
        await self.server.stop()


@asynccontextmanager
async def linked(carrier, scenario=STABLE):
    relay, host = Middlebox(scenario), await Host().start()
    relay.hosts["b"] = host.server.address
    relay.begin()
    link = Link("a", "b", relay.routes_from("a")["b"], carrier)
    try:
        yield link, relay, host
    finally:
        link.close()
        await host.stop()
        relay.close()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def content(size):
    return random.Random(size).randbytes(size)


async def send_half(link, message):
    """Starts a message, and returns its future when some of it has arrived."""
    before = link.stats().delivered_bytes
    delivered = link.send(message, Priority.ACTIVATION)
    await until(lambda: link.stats().delivered_bytes - before > len(message) / 3)
    assert not delivered.done()
    return delivered


@pytest.mark.parametrize(("carrier", "used"), [("auto", "udp"), ("udp", "udp"), ("grpc", "grpc")])
async def test_messages_cross_a_lossy_network(carrier, used):
    async with linked(carrier, SCENARIOS["loss"]) as (link, relay, host):
        messages = [content(size) for size in (0, 1, 5000, 300_000, 900_000)]
        await until(lambda: link.stats().carrier == used)
        futures = [link.send(message, Priority.ACTIVATION) for message in messages]
        waiting = link.stats()
        assert (waiting.queue_messages, waiting.queue_bytes) == (5, sum(map(len, messages)))
        await asyncio.gather(*futures)
        assert sorted(host.received, key=len) == messages

        stats = link.stats()
        assert (stats.queue_bytes, stats.delivered_bytes) == (0, waiting.queue_bytes)
        assert stats.rtt_s > 0.015 and stats.rate_mbit > 0 and stats.queue_message_s > 0
        assert (stats.loss > 0.01, stats.repair_bytes > 0) == (used == "udp",) * 2
        assert max(map(len, relay.captured), default=0) == (1232 if used == "udp" else 0)


@pytest.mark.parametrize("fault", ["blocked", "stale NAT"])
async def test_auto_falls_back_in_mid_message_says_so_and_returns(fault, caplog):
    async with linked("auto") as (link, relay, host):
        await until(lambda: link.stats().carrier == "udp")
        delivered = await send_half(link, content(3_000_000))
        if fault == "blocked":
            relay.largest_datagram = 0
        else:
            relay.stale = set(relay.flows)
        await until(lambda: link.stats().carrier == "grpc")
        assert "UDP does not pass" in link.stats().trouble
        assert "does not pass" in caplog.text
        await delivered
        assert host.received == [content(3_000_000)]
        assert link.stats().repair_bytes < 500_000

        relay.largest_datagram = 9999
        await until(lambda: link.stats().carrier == "udp")
        assert link.stats().trouble == ""
        await link.send(b"again", Priority.CONTROL)
        assert host.received[1:] == [b"again"]


async def test_auto_stays_on_grpc_where_full_datagrams_do_not_pass():
    async with linked("auto") as (link, relay, host):
        relay.largest_datagram = 1000
        await link.send(content(100_000), Priority.BULK)
        await until(lambda: link.stats().trouble)
        assert link.stats().carrier == "grpc"
        assert host.received == [content(100_000)]


async def test_udp_alone_fails_clearly_where_it_is_blocked(monkeypatch):
    monkeypatch.setattr(carriers, "_UDP_TRIES", 2)
    async with linked("udp") as (link, relay, _):
        relay.largest_datagram = 0
        with pytest.raises(LinkError, match="gRPC passes but UDP does not"):
            await link.send(b"x", Priority.CONTROL)


async def test_a_broken_stream_does_not_send_again_what_has_arrived():
    async with linked("grpc") as (link, relay, host):
        delivered = await send_half(link, content(4_000_000))
        relay.reset_connections()
        await delivered
        assert host.received == [content(4_000_000)]
        assert 0 < link.stats().repair_bytes < 1_200_000


@pytest.mark.parametrize("carrier", ["auto", "udp", "grpc"])
async def test_an_outage_is_waited_out_on_the_same_carrier(carrier):
    async with linked(carrier) as (link, relay, host):
        await until(lambda: link.stats().carrier == carrier.replace("auto", "udp"))
        before, delivered = link.stats().carrier, await send_half(link, content(2_000_000))
        relay.network.add_outage(asyncio.get_running_loop().time(), 2.5)
        await until(lambda: link.stats().silent_s > 2)
        await delivered
        assert host.received == [content(2_000_000)]
        assert link.stats().carrier == before


@pytest.mark.parametrize("carrier", ["auto", "grpc"])
async def test_a_restarted_receiver_is_a_clear_error(carrier):
    async with linked(carrier) as (link, _, host):
        delivered = await send_half(link, content(3_000_000))
        await host.stop()
        await host.start(port=host.server.address.port)
        with pytest.raises(LinkError, match=r"link to b at .* restarted"):
            await delivered
        with pytest.raises(LinkError):
            await link.send(b"more", Priority.CONTROL)
        assert host.received == []


async def test_a_slow_stream_is_not_taken_for_a_broken_one():
    async with linked("grpc", replace(STABLE, rate=Rate.constant(0.4))) as (link, _, host):
        await link.send(content(280_000), Priority.ACTIVATION)
        assert host.received == [content(280_000)]
        assert link.stats().repair_bytes < 50_000


@pytest.mark.parametrize("carrier", ["udp", "grpc"])
async def test_a_message_that_the_receiver_fails_to_take_is_not_confirmed(carrier):
    def fail(*_):
        raise MemoryError

    async with linked(carrier) as (link, _, host):
        host.endpoint.on_message = fail
        with pytest.raises(LinkError, match="dropped this link"):
            await link.send(b"too much", Priority.ACTIVATION)


async def test_a_peer_that_never_answers_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(link_module, "GIVE_UP_S", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        link = Link("a", "b", Address(*mute.getsockname()), "auto")
        with pytest.raises(LinkError, match="no answer"):
            await link.send(b"x", Priority.CONTROL)


async def test_cancelling_the_future_withdraws_the_message():
    async with linked("udp") as (link, _, host):
        (await send_half(link, content(2_000_000))).cancel()
        await link.send(b"next", Priority.ACTIVATION)
        await until(lambda: not link.stats().queue_messages)
        assert host.received == [b"next"]


async def test_replayed_and_forged_datagrams_change_nothing():
    async with linked("udp") as (link, relay, host):
        await link.send(b"once", Priority.CONTROL)
        with socket.socket(type=socket.SOCK_DGRAM) as other:
            captured = list(relay.captured)
            await asyncio.sleep(0.3)  # a copy that overtook its original would be no replay
            for datagram in captured:
                for sent in (datagram, datagram[:4] + content(60), b""):
                    other.sendto(sent, ("127.0.0.1", host.server.address.port))
            await link.send(b"still fine", Priority.CONTROL)
            with pytest.raises(BlockingIOError):
                other.recv(2048, socket.MSG_DONTWAIT)
        assert host.received == [b"once", b"still fine"]


@asynccontextmanager
async def exchanges(folder, plan_ids=(1, 1)):
    hosts = {name: await Host().start(name) for name in "ab"}
    addresses = {name: host.server.address for name, host in hosts.items()}
    received, errors = [], []
    for host in hosts.values():
        host.endpoint.on_message = host.endpoint.router.receive

    def take(sender, body, release):
        received.append(body)
        release()

    pair = [
        Exchange(
            host.endpoint, plan_id, addresses, "auto", FileStore(folder), None, take, errors.append
        )
        for host, plan_id in zip(hosts.values(), plan_ids, strict=True)
    ]
    yield *pair, received
    for exchange, host in zip(pair, hosts.values(), strict=True):
        exchange.close()
        await host.stop()
    assert errors == []


async def test_a_message_goes_to_its_own_plan_or_is_dropped(tmp_path):
    async with exchanges(tmp_path, plan_ids=(1, 2)) as (sender, receiver, received):
        await sender.send("b", GlobalGradNorm(0, 1.0))
        own, peers = [], receiver._addresses
        store, take = FileStore(tmp_path), lambda _, body, release: own.append(body)
        beside = Exchange(receiver._endpoint, 1, peers, "auto", store, None, take, own.append)
        await sender.send("b", GlobalGradNorm(1, 2.0))
        beside.close()
        assert (received, own) == ([], [GlobalGradNorm(1, 2.0)])


async def test_a_600_mb_file_and_tensor_arrive_in_chunks(tmp_path):
    payload = b"".join(bytes([i % 251]) + content(999_999) for i in range(3)) * 200
    (tmp_path / "checkpoint").write_bytes(payload)
    file = FileRef.of(tmp_path / "checkpoint")
    async with exchanges(tmp_path / "store") as (sender, receiver, received):
        sending = asyncio.create_task(sender.send_file("b", tmp_path / "checkpoint", file))
        while not sending.done():
            assert all(link.queue_bytes < 10_000_000 for link in sender.stats())
            await asyncio.sleep(0.05)
        arrived = await receiver.files.wait(file)
        assert file.matches(arrived)
        arrived.unlink()
        (tmp_path / "checkpoint").unlink()

        await sender.send("b", TensorMessage(0, 1, 0, False, payload))
        assert len(received) == 1
        is_intact = received[0].payload == payload  # pytest would try to print a difference
        assert is_intact


async def test_a_link_that_would_queue_too_much_is_dropped_and_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "_MAX_HELD_BYTES", 1 << 20)
    host = await Host().start()
    greedy, modest = (Link(name, "b", host.server.address, "grpc") for name in "xy")
    with pytest.raises(LinkError):
        await greedy.send(bytes(8 << 20), Priority.BULK)
    for _ in range(8):
        await modest.send(bytes(400_000), Priority.BULK)
    assert [len(each) for each in host.received] == [400_000] * 8
    modest.close()
    await host.stop()
