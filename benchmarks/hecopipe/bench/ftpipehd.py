"""Run one stage of the FTPipeHD-style baseline, which is asynchronous 1F1B with weight stashing.

Whole batches follow each other through the pipeline, which never drains, and each stage steps
after each backward pass. That pass uses the weights that its forward pass had. Tensors go in fp32
over plain TCP. docs/benchmarks/pipelines.md lists the parts of FTPipeHD that are left out.
"""

from __future__ import annotations

import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch
from torch import nn

from hecopipe import codec
from hecopipe.bench.rank import Rank
from hecopipe.bench.workloads import Materials
from hecopipe.model.config import parse_config
from hecopipe.model.cut import CutModel
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import add_lora
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.schema.plan import Segment
from hecopipe.training.updates.optimizer import Optimizer

_SIZE = struct.Struct("<I")
_NO_END = 10**9


class _Neighbour:
    """A connection to an adjacent stage. It has its own threads, so transfers overlap compute."""

    def __init__(self, connection: socket.socket, rank: Rank) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._rank = connection, rank
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._inbox: SimpleQueue[bytes] = SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def send(self, tensor: torch.Tensor) -> None:
        payload = codec.encode(tensor, "fp32")
        self._rank.record(queued=len(payload))
        self._outbox.put(_SIZE.pack(len(payload)) + payload)

    def receive(self) -> torch.Tensor:
        return codec.decode(self._inbox.get())

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                self._connection.sendall(self._outbox.get())

    def _read(self) -> None:
        with suppress(OSError), self._connection.makefile("rb") as stream:
            while header := stream.read(_SIZE.size):
                payload = stream.read(*_SIZE.unpack(header))
                self._rank.record(queued=-len(payload))
                self._inbox.put(payload)


class _Part(nn.Module):
    def __init__(self, rank: Rank) -> None:
        super().__init__()
        folder, blocks = Materials(rank.materials).model, rank.blocks
        config = parse_config((folder / "config.json").read_text())
        structure = find_structure(tiny_model(config))
        self._segment = Segment("", blocks.start, blocks.stop, rank.number == 0, rank.is_last)
        self.model = load_segments(folder, config, structure, [self._segment], torch.device("cpu"))
        if not rank.spec.full:
            add_lora(self.model, structure, rank.spec)
        self._cut = CutModel(self.model, structure)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self._cut.hidden(inputs, self._segment.start, self._segment.end)
        if not self._segment.head:
            return hidden
        logits = self._cut.logits(hidden.flatten(0, 1))
        return nn.functional.cross_entropy(logits, targets.flatten())


class _Stage:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._part = rank, _Part(rank)
        self._optimizer = Optimizer(dict(self._part.named_parameters()), rank.spec)
        self._next: _Neighbour | None = None
        self._previous: _Neighbour | None = None
        self._stashed: deque[tuple[dict[str, Any], torch.Tensor, torch.Tensor]] = deque()
        self._server = socket.create_server((rank.hosts[rank.number], 0))
        (rank.scratch / f"port-{rank.number}").write_text(str(self._server.getsockname()[1]))

    def connect(self) -> None:
        rank = self._rank
        self._next = None if rank.is_last else _Neighbour(self._call_next(), rank)
        self._previous = _Neighbour(self._server.accept()[0], rank) if rank.number else None

    def train(self, steps: range) -> None:
        ahead = len(self._rank.split) - self._rank.number
        for step in steps[:ahead]:
            self._forward(step)
        for step in steps:
            self._backward(step)
            if step + ahead in steps:
                self._forward(step + ahead)

    @torch.no_grad()
    def evaluate(self, step: int) -> None:
        batches, total = Materials(self._rank.materials).held_out_batches(), 0.0
        for rows in batches:
            inputs = self._previous.receive() if self._previous else rows[:, :-1]
            output = self._part(inputs, rows[:, 1:])
            if self._next:
                self._next.send(output)
            else:
                total += float(output) * len(rows)
        if not self._next:
            self._rank.record(evaluated=step, loss=total / sum(map(len, batches)))

    def _forward(self, step: int) -> None:
        inputs, targets = self._rank.batch(step)
        if self._previous:
            inputs = self._previous.receive().requires_grad_()
        weights = self._optimizer.parameters.items()
        stash = {name: weight.detach().clone().requires_grad_() for name, weight in weights}
        output = torch.func.functional_call(self._part, stash, (inputs, targets))
        self._stashed.append((stash, inputs, output))
        if self._next:
            self._next.send(output)

    def _backward(self, step: int) -> None:
        spec, (stash, inputs, output) = self._rank.spec, self._stashed.popleft()
        output.backward(self._next.receive() if self._next else None)
        if self._previous and inputs.grad is not None:
            self._previous.send(inputs.grad)
        for name, weight in self._optimizer.parameters.items():
            weight.grad = stash[name].grad
        steps = spec.steps or step
        lr = learning_rate(min(step, steps), steps, spec.peak_lr, None)
        self._optimizer.step(lr, self._optimizer.grad_square() ** 0.5)
        self._rank.record(step=step)

    def _call_next(self) -> socket.socket:
        rank = self._rank
        port = int((rank.scratch / f"port-{rank.number + 1}").read_text())
        return socket.create_connection((rank.hosts[rank.number + 1], port))


def main(rank: Rank, wait_for_start: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    stage = _Stage(rank)
    wait_for_start()
    stage.connect()
    steps, every = (rank.spec.steps or 0, rank.eval_every) if rank.eval_every else (_NO_END,) * 2
    for done in range(0, steps, every):
        stage.train(range(done + 1, min(done + every, steps) + 1))
        stage.evaluate(min(done + every, steps))
    threading.Event().wait()  # Stay alive, because the last tensors may still be in transit.
