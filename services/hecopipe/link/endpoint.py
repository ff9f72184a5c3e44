"""A service's end of all its links: it opens the outgoing ones, and receives on the incoming."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from itertools import count
from weakref import WeakValueDictionary

from hecopipe.core.errors import InputError, LimitError, PeerError, describe
from hecopipe.harq.receiver import Receiver
from hecopipe.link import udp
from hecopipe.link.link import GIVE_UP_S, Link
from hecopipe.link.router import Router
from hecopipe.link.sealing import SECRET_BYTES, TOKEN_BYTES, Seal, token_of
from hecopipe.rpc.address import Address
from hecopipe.rpc.errors import Context, NotFoundError, answering
from hecopipe.rpc.quota import Quota
from hecopipe.rpc.server import Server
from hecopipe.rpc.udp_port import Where
from hecopipe.schema.spec import CarrierName
from hecopipe.schema.status import LinkStats
from hecopipe.v1 import link_pb2, link_pb2_grpc

log = logging.getLogger(__name__)

SERVICE = "hecopipe.v1.Link"
_MAX_SESSIONS, _MAX_STREAMS = 4096, 1024
_MAX_HELD_BYTES = 16 << 30
_EXPIRE_S, _KEPT_PER_SENDER = 10 * GIVE_UP_S, 4

# Gets the sender's name, the message, and a thread-safe callback that frees its buffer space.
OnMessage = Callable[[str, bytearray, Callable[[], None]], None]


class _Session:
    def __init__(self, hello: link_pb2.Hello, token: int) -> None:
        self.number, self.sender, self.secret = hello.session, hello.sender, hello.udp_secret
        self.welcome = link_pb2.Welcome(udp_token=token, udp_salt=secrets.token_bytes(16))
        self.seal = Seal(self.secret, self.welcome.udp_salt, token, is_sender=False)
        self.receiver = Receiver(self.number)
        self.released: deque[int] = deque()  # freed sizes that the receiver has yet to count
        self.streams = 0
        self.heard_at = 0.0
        self.member = ""  # in a paired cluster, whose certificate it came with

    def count_held_bytes(self) -> int:
        while self.released:
            self.receiver.release(self.released.popleft())
        return self.receiver.held_bytes


class Endpoint:
    """Serves hecopipe.v1.Link. `routes` overrides peers' addresses, to go through the emulator."""

    def __init__(
        self, name: str, server: Server, routes: Mapping[str, Address] | None = None
    ) -> None:
        self.name, self._routes = name, routes or {}
        self.router = Router()
        self.on_message: OnMessage = self.router.receive
        self.wire_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._links, self._link_numbers = WeakValueDictionary[int, Link](), count()
        self._sessions: dict[int, _Session] = {}
        self._by_token: dict[int, _Session] = {}
        self._held_bytes_bound = 0  # counted exactly only when it is over the limit
        self._streams = Quota(_MAX_STREAMS, "link streams")
        self._socket = udp.UdpSocket(server.udp, self._on_datagrams, gathers=True)
        self._sweep = self._loop.call_later(GIVE_UP_S, self._expire_sessions)
        if admission := server.admission:
            admission.on_revoked.append(self._shut_out)
        self._admission = admission
        link_pb2_grpc.add_LinkServicer_to_server(self, server.grpc)

    def route(self, peer: str, address: Address) -> Address:
        return self._routes.get(peer, address)

    def open(self, peer: str, address: Address, carrier: CarrierName) -> Link:
        link = Link(self.name, peer, self.route(peer, address), carrier, self._count)
        self._links[next(self._link_numbers)] = link
        return link

    def stats(self) -> tuple[LinkStats, ...]:
        """Return statistics of the oldest open link to each peer; newer ones are only probes."""
        newest_first = (link.stats() for link in reversed([*self._links.values()]) if link.is_open)
        return tuple(reversed({each.peer: each for each in newest_first}.values()))

    def close(self) -> None:
        self._sweep.cancel()
        self._socket.close()

    async def Connect(
        self, requests: AsyncIterator[link_pb2.ConnectRequest], context: Context
    ) -> None:
        async with answering(context), self._streams.taken():
            stream = aiter(requests)
            first = await anext(stream, None)
            if first is None:
                return
            session = self._session_for(first.hello)
            session.streams += 1
            if self._admission:
                session.member = session.member or self._admission.name_of(context)
            try:
                await context.write(link_pb2.ConnectResponse(welcome=session.welcome))
                async for request in stream:
                    self._receive(session, request.packets)
                    if feedback := session.receiver.feedback():
                        self._count(len(feedback))
                        await context.write(link_pb2.ConnectResponse(packets=[feedback]))
            except PeerError:
                raise
            except Exception as error:  # gRPC has no public class for a write to a broken stream
                log.debug("a stream from %s broke: %r", session.sender, error)
            finally:
                session.streams -= 1
                session.heard_at = self._loop.time()

    def _session_for(self, hello: link_pb2.Hello) -> _Session:
        if len(hello.udp_secret) != SECRET_BYTES:
            raise InputError(f"a stream starts with a Hello that has a {SECRET_BYTES}-byte secret")
        known = self._sessions.get(hello.session)
        if known and secrets.compare_digest(known.secret, hello.udp_secret):
            return known
        if known or hello.resumes:
            raise NotFoundError("it has restarted, or has dropped this link: see its log")
        if len(self._sessions) >= _MAX_SESSIONS:
            raise LimitError(f"it has {_MAX_SESSIONS} links already: try again in a few minutes")
        while (token := secrets.randbits(8 * TOKEN_BYTES)) in self._by_token:
            pass
        self._sessions[hello.session] = self._by_token[token] = session = _Session(hello, token)
        return session

    def _on_datagrams(self, batch: udp.Datagrams) -> None:
        arrived: dict[_Session, list[bytes]] = {}
        sources: dict[_Session, Where] = {}
        for datagram, source in batch:
            session = self._by_token.get(token_of(datagram))
            if session and (packet := session.seal.open(datagram)):
                arrived.setdefault(session, []).append(packet)
                sources[session] = source
        for session, packets in arrived.items():
            replies = [udp.PONG] if udp.PING in packets else []
            try:
                self._receive(session, packets)  # the HARQ receiver ignores a ping as damaged
            except PeerError:
                continue
            if feedback := session.receiver.feedback():
                replies.append(feedback)
            if replies:
                self._count(self._socket.send(map(session.seal.close, replies), sources[session]))

    def _receive(self, session: _Session, packets: Iterable[bytes]) -> None:
        if session.number not in self._sessions:
            raise PeerError("the session has ended")
        now = session.heard_at = self._loop.time()
        receiver = session.receiver
        held_bytes = session.count_held_bytes()
        try:
            for packet in packets:
                if (message := receiver.on_packet(now, packet)) is not None:
                    release = partial(session.released.append, len(message))
                    self.on_message(session.sender, message, release)
            self._check_held_bytes(receiver.held_bytes - held_bytes)
        except Exception as error:
            # Whatever the cause, the next feedback would confirm a message that was lost.
            log.warning("dropping the link from %r: %s", session.sender, describe(error))
            self._drop(session)
            raise PeerError(describe(error)) from error

    def _check_held_bytes(self, added: int) -> None:
        self._held_bytes_bound += added
        if self._held_bytes_bound > _MAX_HELD_BYTES:
            self._held_bytes_bound = sum(map(_Session.count_held_bytes, self._sessions.values()))
            if added and self._held_bytes_bound > _MAX_HELD_BYTES:
                raise PeerError(f"over {_MAX_HELD_BYTES >> 30} GiB would be queued at the receiver")

    def _expire_sessions(self) -> None:
        """Drop idle sessions, but for each sender's newest while a plan may wait out an outage."""
        newer, kept = Counter[str](), _KEPT_PER_SENDER if self.router.recipients else 0
        for session in sorted(self._sessions.values(), key=lambda each: -each.heard_at):
            newer[session.sender] += 1
            is_idle = not session.streams and self._loop.time() - session.heard_at > _EXPIRE_S
            if is_idle and newer[session.sender] > kept:
                self._drop(session)
        self._sweep = self._loop.call_later(GIVE_UP_S, self._expire_sessions)

    def _shut_out(self, member: str) -> None:
        """Forget the UDP keys of all links from and to a revoked member."""
        for session in [each for each in self._sessions.values() if each.member == member]:
            self._drop(session)
        for link in [each for each in self._links.values() if each.peer == member]:
            link.fail("that device was revoked")

    def _drop(self, session: _Session) -> None:
        del self._sessions[session.number], self._by_token[session.welcome.udp_token]

    def _count(self, size: int) -> None:
        self.wire_bytes += size
