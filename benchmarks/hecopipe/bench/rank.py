"""The settings, data and event log of a rank, which is one process of a baseline.

A rank says on its pipe when it has loaded, starts on the answer, and exits when the pipe closes.
It appends what happens to its events file, timed by the clock that all hosts share.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from hecopipe.bench.airlink import enter_namespace
from hecopipe.bench.paced import pace
from hecopipe.bench.workloads import WORKLOADS, Materials
from hecopipe.data.batches import training_batch
from hecopipe.node.process import tune_allocator
from hecopipe.schema.spec import TrainSpec

if TYPE_CHECKING:
    import torch


class Rank(BaseModel):
    number: int
    workload: str
    materials: Path
    scratch: Path
    hosts: list[str]
    split: list[int]
    seed: int = 0
    microbatches: int = 4
    eval_every: int = 0  # If this is 0 the run never ends; otherwise it has the workload's steps.

    @property
    def spec(self) -> TrainSpec:
        return WORKLOADS[self.workload].spec.model_copy(update={"seed": self.seed})

    @property
    def blocks(self) -> range:
        return range(sum(self.split[: self.number]), sum(self.split[: self.number + 1]))

    @property
    def is_last(self) -> bool:
        return self.number == len(self.split) - 1

    @property
    def events(self) -> Path:
        return self.scratch / f"events-{self.number}.jsonl"

    @property
    def log(self) -> Path:
        return self.scratch / f"log-{self.number}"

    def batch(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the inputs and targets of HeCoPipe's batch, repeating rows to fill a short one."""
        import torch

        size, length = self.spec.batch_size, self.spec.seq_len
        rows = training_batch(
            Materials(self.materials, length or 0).rows("train"), size, self.seed, step
        )
        whole = ([row for row in rows if len(row.inputs) == length] * size)[:size]
        return torch.tensor([r.inputs for r in whole]), torch.tensor([r.targets for r in whole])

    def record(self, **event: float) -> None:
        with self.events.open("a") as file:
            file.write(json.dumps({"at": time.monotonic(), **event}) + "\n")


def run_rank(module: str, rank: Rank, namespace: str | None, pipe: Connection) -> None:
    def exit_when_pipe_closes() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(0)

    def wait_for_start() -> None:
        pipe.send_bytes(b"ready")
        pipe.recv_bytes()
        threading.Thread(target=exit_when_pipe_closes, daemon=True).start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    with rank.log.open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    tune_allocator(frugal=False)  # A HeCoPipe node does the same.
    if namespace:
        enter_namespace(namespace)
    os.environ["GLOO_SOCKET_IFNAME"] = "air0" if namespace else "lo"
    if pace_ms := WORKLOADS[rank.workload].pace_ms:
        pace(pace_ms)
    importlib.import_module(f"hecopipe.bench.{module}").main(rank, wait_for_start)
