"""A node's part in a coded job, as a state machine: orders in, replies out."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from hecopipe import codec
from hecopipe.codec import lattice, vectors
from hecopipe.data.batches import Partitioning
from hecopipe.data.records import Records
from hecopipe.errors import PeerError
from hecopipe.gradcode.desk import Desk
from hecopipe.gradcode.messages import Duty, Notice, Order, Part, Reply, Taken, Update, Usage
from hecopipe.seeds import derive_seed
from hecopipe.spec import UNCODED_BITS, TrainSpec
from hecopipe.training.coded.learner import GivenUp, Gradient, Learner, Score

# Each with its time of arrival, by `time.monotonic`. Another thread appends to it.
Inbox = deque[tuple[float, Order | Notice]]


class Worker:
    def __init__(
        self,
        learner: Learner,
        spec: TrainSpec,
        rows: int,
        inbox: Inbox,
        send: Callable[[Taken | Reply, Order], None],
        on_progress: Callable[[], None],
    ) -> None:
        """`send` also gets the order it answers. `on_progress` is called all through passes."""
        self._on_progress = on_progress
        self.weight_bytes = learner.weight_bytes
        self._learner, self._spec, self._inbox, self._send = learner, spec, inbox, send
        self._partitioning = Partitioning.of(rows, spec)
        self._desk = Desk()
        self._shards: dict[tuple[int, bool], Records] = {}
        self._gradients: dict[int, Gradient] = {}
        self._parts: dict[tuple[int, bool], Part] = {}
        self._arrived_at: dict[int, float] = {}  # by round
        self._usage = Usage()

    @property
    def has_trained(self) -> bool:
        return self._usage.gradients > 0

    def checksum(self) -> int:
        return lattice.checksum(self._learner.weights)

    def hold(self, partition: int, is_held_out: bool, path: Path) -> None:
        self._shards[partition, is_held_out] = Records(path)

    def advance(self) -> bool:
        """Do one piece of work. False if there is none until another message comes."""
        desk = self._desk
        self._read_inbox()
        if duty := desk.finished_duty():
            self._send(self._reply(duty), desk.order)
        elif order := desk.take():
            self._take(order)
        elif (partition := desk.next_partition()) is not None:
            self._compute(partition)
        else:
            return False
        return True

    def _read_inbox(self) -> None:
        while self._inbox:
            arrived_at, message = self._inbox.popleft()
            if isinstance(message, Order):
                self._arrived_at.setdefault(message.round, arrived_at)
                self._desk.receive(message)
            else:
                self._desk.hear(message)

    def _is_wanted(self) -> bool:
        self._on_progress()
        self._read_inbox()
        return self._desk.is_worth_finishing

    def _take(self, order: Order) -> None:
        self._arrived_at = {k: at for k, at in self._arrived_at.items() if k >= order.round}
        for partition in () if order.evaluates else self._desk.useless(self._gradients):
            del self._gradients[partition]
        if order.update:
            self._apply(order.update)
        self._send(Taken(self._usage), self._desk.order)

    def _apply(self, update: Update) -> None:
        weights, statistics = self._learner.weights, self._learner.statistics
        lattice.apply_move(weights, update.pieces)
        if lattice.checksum(weights) != update.checksum:
            raise PeerError("this worker's weights differ from the scheduler's after an update")
        if len(statistics):
            statistics.copy_(codec.decode(update.statistics, statistics.device, len(statistics)))

    def _compute(self, partition: int) -> None:
        order = self._desk.order
        shard = self._shards.get((partition, order.evaluates))
        if shard is None:
            raise PeerError(f"an order names partition {partition}, which this worker lacks")
        with suppress(GivenUp):
            if order.evaluates:
                score = self._learner.evaluate(list(shard), self._is_wanted)
            else:
                score = self._train(shard, partition, order)
            self._parts[partition, order.evaluates] = Part(partition, order.step, *score)
            self._desk.on_computed(partition)

    def _train(self, shard: Records, partition: int, order: Order) -> Score:
        usage, started = self._usage, time.perf_counter()
        try:
            self._gradients[partition] = self._gradient(shard, partition, order)
            usage = replace(usage, gradients=usage.gradients + 1)
        finally:
            self._usage = replace(usage, compute_s=usage.compute_s + time.perf_counter() - started)
        return self._gradients[partition].score

    def _gradient(self, shard: Records, partition: int, order: Order) -> Gradient:
        rows = [shard[index] for index in self._partitioning.rows(partition, order.step)]
        seed = derive_seed(self._spec.seed, "dropout", order.step, partition) >> 1
        return self._learner.gradient(rows, order.targets, seed, self._is_wanted)

    def _reply(self, duty: Duty) -> Reply:
        order = self._desk.order
        parts = tuple(self._parts[term.partition, order.evaluates] for term in duty.terms)
        reply = Reply(order.round, order.step, duty.seat, parts, order.evaluates, usage=self._usage)
        if order.evaluates:
            return reply
        gradients = [self._gradients[term.partition] for term in duty.terms]
        pieces, noise = vectors.encode_gradient(
            _sum(duty, [each.values for each in gradients]),
            "bf16" if order.bits == UNCODED_BITS else self._spec.codec,
            order.bits,
            derive_seed(self._spec.seed, "dither", order.step, duty.seat),
        )
        statistics = codec.encode(_sum(duty, [each.statistics for each in gradients]), "fp32")
        held_s = time.monotonic() - self._arrived_at[order.round]
        return replace(
            reply, pieces=pieces, statistics=statistics, bits=order.bits, noise=noise, held_s=held_s
        )


def _sum(duty: Duty, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first, *others = duty.terms
    if not others and first.coefficient == 1:
        return tensors[0]
    total = tensors[0] * first.coefficient
    for term, tensor in zip(others, tensors[1:], strict=True):
        total.add_(tensor, alpha=term.coefficient)
    return total
