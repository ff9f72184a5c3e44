"""A coded job's workers: taking them on, giving them seats, and going on without them."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from hecopipe.errors import HecopipeError, InputError, SetbackError, describe
from hecopipe.files import FileStore
from hecopipe.gradcode.messages import Reply, Shard, Taken
from hecopipe.gradcode.seating import next_move
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.exchange import Exchange
from hecopipe.pipeline.messages import Failure
from hecopipe.rpc.address import Address
from hecopipe.rpc.envelope import Body
from hecopipe.scheduler.coded.courier import Courier
from hecopipe.scheduler.coded.course import Course
from hecopipe.scheduler.coded.worker_client import Loaded, WorkerClient
from hecopipe.scheduler.job import Job
from hecopipe.scheduler.node_client import try_to_close
from hecopipe.scheduler.registry import Member, NodeLostError, Registry
from hecopipe.scheduler.roster import MOST_DEATHS, failed_too_often
from hecopipe.scheduler.tasks import Alarm, all_of, unless
from hecopipe.status import Holding, JobState, size
from hecopipe.threads import ComputeThread

log = logging.getLogger(__name__)

_POLL_S = 0.1
_LEAST_GRACE_S = 10.0
# What failed once, such as for lack of memory, is not tried again at once.
_RETRY_FAILED_S = 120.0


@dataclass(eq=False)
class Hand:
    member: Member
    client: WorkerClient
    broken: Alarm = field(default_factory=Alarm)
    loaded: Loaded | None = None
    courier: Courier | None = None
    shards: set[Shard] = field(default_factory=set)
    task: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.client.name

    @property
    def is_present(self) -> bool:
        return self.courier is not None and self.member.state != "silent"


class Crew:
    """`on_message` gets what a worker says; `on_change` is called when a seat has a new worker."""

    def __init__(
        self,
        job: Job,
        course: Course,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
        on_message: Callable[[Hand, Taken | Reply], None],
        on_change: Callable[[], None],
    ) -> None:
        self._job, self._course, self._registry = job, course, registry
        self._endpoint, self._compute = endpoint, compute
        self._on_message, self._on_change = on_message, on_change
        self._epoch, self._addresses = registry.new_epoch(), dict[str, Address]()
        self._fatal = Alarm()
        self.exchange = Exchange(
            endpoint,
            self._epoch,
            self._addresses,
            course.spec.carrier,
            FileStore(job.folder / "received"),
            None,
            self._receive,
            self._fatal.ring,
            self._break,
        )
        self.hands: dict[str, Hand] = {}
        self.seated: dict[int, Hand] = {}
        self._promised: dict[int, str] = {}  # a seat is taken once its shards have arrived
        self._failed_at: dict[int, float] = {}  # by incarnation
        self._losses: Counter[str] = Counter()
        self._failures: Counter[int] = Counter()  # by step
        self._deaths: Counter[tuple[int, str]] = Counter()  # by step and name

    def take_on(self, members: Sequence[Member]) -> None:
        for seat, member in enumerate(members):
            self._promised[seat] = self._hire(member).name

    async def wait_until_seated(self) -> None:
        """For all, if they do not take much longer than the quorum: one that comes after the first
        step has to be sent all the trainable weights."""
        scheme, started, give_up_at = self._course.scheme, time.monotonic(), math.inf
        while len(self.seated) < scheme.n and (now := time.monotonic()) < give_up_at:
            if len(self.seated) >= scheme.n - scheme.s:
                give_up_at = min(give_up_at, now + max(now - started, _LEAST_GRACE_S))
            if self.seated and now - started > _LEAST_GRACE_S:
                late = [name for seat, name in self._promised.items() if seat not in self.seated]
                self._job.enter(JobState.LOADING, f"loading {', '.join(late) or 'the workers'}")
            await asyncio.sleep(_POLL_S)

    async def keep_full(self) -> NoReturn:
        """Raises if the job cannot go on."""
        scheme = self._course.scheme
        while True:
            await asyncio.sleep(_POLL_S)
            self._fatal.check()
            for member in self._volunteers()[: scheme.n - len(self.hands)]:
                self._job.note(f"node {member.name} joins the workers")
                self._hire(member)
            for hand in self.hands.values():
                if hand.courier and not hand.is_present:  # another can be there sooner
                    self._withdraw_promises(hand)
            able = [name for name, hand in self.hands.items() if hand.is_present]
            while move := next_move(scheme, self._promised, able):
                self._promised[move[0]] = move[1]

    def holdings(self) -> tuple[Holding, ...]:
        held: dict[str, set[int]] = {}
        for seat, hand in sorted(self.seated.items()):
            held.setdefault(hand.name, set()).update(self._course.scheme.holds(seat))
        return tuple(Holding(name, tuple(sorted(each))) for name, each in held.items())

    async def dismiss(self) -> None:
        hands = list(self.hands.values())
        for hand in hands:
            self._let_go(hand)
        self.exchange.close()
        reachable = (hand for hand in hands if hand.member.state != "silent")
        await try_to_close(hand.client.close(self._epoch) for hand in reachable)

    def _volunteers(self) -> list[Member]:
        def is_ready(member: Member) -> bool:
            failed_at = self._failed_at.get(member.info.incarnation)
            has_rested = failed_at is None or time.monotonic() - failed_at > _RETRY_FAILED_S
            # One that was counted lost must first have left its old session.
            return has_rested and not member.info.epoch and member.name not in self.hands

        ready = filter(is_ready, self._registry.idle("worker"))
        return sorted(ready, key=lambda member: self._losses[member.name])

    def _hire(self, member: Member) -> Hand:
        hand = self.hands[member.name] = Hand(member, WorkerClient.of(member, self._endpoint))
        member.epoch, self._addresses[member.name] = self._epoch, member.address
        hand.task = asyncio.create_task(self._employ(hand))
        return hand

    async def _employ(self, hand: Hand) -> None:
        try:
            watch = self._registry.watch([hand.member], self._job.note)
            await unless(self._work(hand), watch, hand.broken.wait())
        except NodeLostError as error:
            self._lose(hand, error)
        except SetbackError as error:  # a broken link may be the first sign of a restart
            lost = await self._registry.call_roll([hand.member])
            self._lose(hand, lost[0] if lost else error)
        except Exception as error:
            self._lose(hand, error)

    async def _work(self, hand: Hand) -> None:
        course, client, workload = self._course, hand.client, self._course.workload
        missing = await client.open(self._epoch, course.model, course.spec, workload.lesson)
        paths = {file: workload.model_folder / file.name for file in missing}
        await client.send_model(self.exchange, paths, self._job.note)
        hand.loaded = await client.load(self._epoch)
        version = course.master.version
        known = version if hand.loaded.checksum == version.checksum else None
        hand.courier = Courier(hand.name, self.exchange, self._compute, known)
        del version, known  # the courier keeps a version for just as long as it needs it
        await all_of([hand.courier.run(), self._take_seats(hand)])

    async def _take_seats(self, hand: Hand) -> NoReturn:
        while True:
            promised = [seat for seat, name in self._promised.items() if name == hand.name]
            seat = next((seat for seat in promised if self.seated.get(seat) is not hand), None)
            if seat is None:
                await asyncio.sleep(_POLL_S)
                continue
            await self._send_shards(hand, seat)
            if self._promised.get(seat) == hand.name:
                self._seat(hand, seat)

    async def _send_shards(self, hand: Hand, seat: int) -> None:
        shards = self._course.shards
        needed = [shard for shard in shards.of(seat) if shard not in hand.shards]
        for file in (shard.file for shard in needed):
            await self.exchange.send_file(hand.name, shards.folder / file.name, file)
        await hand.client.hold(self._epoch, needed)
        hand.shards.update(needed)

    def _seat(self, hand: Hand, seat: int) -> None:
        assert hand.loaded is not None
        holding = Holding(hand.name, tuple(self._course.scheme.holds(seat)))
        if hand in self.seated.values():
            self._job.note(f"{hand.name} takes on {holding} as well")
        else:
            weights, compute = size(hand.loaded.weight_bytes), hand.loaded.compute
            self._job.note(f"{hand.name}: {holding} ({weights}, {compute} compute)")
        self.seated[seat] = hand
        self._job.update(holdings=self.holdings())
        self._on_change()

    def _lose(self, hand: Hand, error: Exception) -> None:
        if not isinstance(error, HecopipeError):
            log.error("worker %s was lost", hand.name, exc_info=error)
        is_cut_off = isinstance(error, SetbackError) and self._job.has_trained
        has_failed = not (is_cut_off or isinstance(error, NodeLostError))
        self._let_go(hand)
        self._job.totals.recoveries += 1
        self._losses[hand.name] += 1
        if has_failed:
            self._failed_at[hand.member.info.incarnation] = time.monotonic()
            self._failures[self._job.status.step] += 1
        # A step that fails on one worker after another would go round for ever.
        is_hopeless = self._failures[self._job.status.step] >= self._course.scheme.n
        is_refused = isinstance(error, InputError) and not self.seated
        if has_failed and (is_hopeless or is_refused or not self.hands):
            self._fatal.ring(error)
            return
        step, deaths = self._job.status.step, self._deaths
        deaths[step, hand.name] += not has_failed
        if deaths[step, hand.name] >= MOST_DEATHS and all(deaths[step, n] for n in self.hands):
            self._fatal.ring(failed_too_often(error))
            return
        sequel = "its partitions go to the others" if self.hands else "waiting for a new worker"
        self._job.note(f"{describe(error)}; {sequel}")
        self._job.update(holdings=self.holdings())

    def _let_go(self, hand: Hand) -> None:
        if hand.task and hand.task is not asyncio.current_task():
            hand.task.cancel()
        hand.member.epoch, hand.courier = 0, None  # and with it, its copy of the weights
        del self.hands[hand.name], self._addresses[hand.name]
        self.exchange.disconnect(hand.name)
        self.seated = {seat: each for seat, each in self.seated.items() if each is not hand}
        self._withdraw_promises(hand)

    def _withdraw_promises(self, hand: Hand) -> None:
        """Of seats that it has not yet taken."""
        kept = {seat: name for seat, name in self._promised.items() if name != hand.name}
        self._promised = {seat: each.name for seat, each in self.seated.items()} | kept

    def _receive(self, sender: str, body: Body, release: Callable[[], None]) -> None:
        release()  # a worker sends a reply only for a duty, so they are few
        if isinstance(body, Taken | Reply):
            self._on_message(self.hands[sender], body)
        elif isinstance(body, Failure):
            self._break(sender, body.error(sender))

    def _break(self, name: str, error: BaseException) -> None:
        if hand := self.hands.get(name):
            hand.broken.ring(error)
