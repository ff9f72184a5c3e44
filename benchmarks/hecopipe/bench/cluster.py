"""Run HeCoPipe's services, each on a host of an emulated channel that carries real packets."""

from __future__ import annotations

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from hecopipe.bench.airlink import Airlink, forward, host_address
from hecopipe.bench.runs import read_metrics
from hecopipe.bench.workloads import MIN_STEPS, STAGES
from hecopipe.client.service import Service
from hecopipe.core.errors import HecopipeError
from hecopipe.emulator.network import Network
from hecopipe.emulator.rate import Rate
from hecopipe.emulator.scenario import SCENARIOS, Scenario

UNCONSTRAINED = replace(SCENARIOS["stable"], rate=Rate.constant(10_000), delay_ms=0, jitter_ms=0)
# What a pipeline, and a job on workers, says first after its last step and evaluation.
_ENDINGS = "collecting the trained weights", "writing the model"


def steps_lasting(metrics: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    """Return the first steps that last `seconds` and `MIN_STEPS` steps beyond step 1, or []."""
    for index in range(MIN_STEPS, len(metrics)):
        if metrics[index]["seconds"] - metrics[0]["seconds"] >= seconds:
            return metrics[: index + 1]
    return []


class Cluster:
    def __init__(
        self,
        stack: ExitStack,
        folder: Path,
        model: Path,
        pace_ms: float | Sequence[float] = 0.0,
        nodes: int = STAGES,
    ) -> None:
        """The nodes are hosts 0 to `nodes` - 1, each at its pace. The scheduler is the next."""
        paces_ms = [*(pace_ms if isinstance(pace_ms, Sequence) else [pace_ms] * nodes), 0.0]
        self._folder, self._model, self.services = folder, model, list[Service]()
        self._scheduler_host, self.scheduler = nodes, f"{host_address(nodes)}:7470"
        self._air = stack.enter_context(closing(Airlink(UNCONSTRAINED, nodes + 1)))
        for host in range(nodes + 1):
            name = f"host-{host}"
            node = ["node", f"--scheduler={self.scheduler}", f"--name={name}", "--threads=1"]
            arguments = [
                *(["scheduler"] if host == nodes else node),
                f"--listen={host_address(host)}:7470", f"--state={folder / name}",
                f"--model-dir={model}", "--insecure",
            ]  # fmt: skip
            service = Service(
                name,
                arguments,
                folder / f"{name}.log",
                launcher=self._air.launcher(host),
                module="hecopipe.bench.paced" if paces_ms[host] else "hecopipe.cli",
                environment={"PACE_MS": str(paces_ms[host])} if paces_ms[host] else None,
            )
            stack.callback(service.stop)
            service.read_address()
            self.services.append(service)

    def cut(self, directions: Iterable[tuple[int, int]]) -> None:
        """Pass nothing from the first host of each pair to the second, and all else again."""
        self._air.network.cuts = set(directions)

    @property
    def said(self) -> str:
        """Return what the last command printed."""
        return (self._folder / "client.log").read_text()

    def run(self, scenario: Scenario, *command: str) -> str:
        """Run a command on the scheduler's host under `scenario`, and return what it printed."""
        self._air.network = Network(scenario, 0)
        self._air.network.begin(time.monotonic())
        with (self._folder / "client.log").open("w") as file:
            client = subprocess.Popen(
                [*self._air.launcher(self._scheduler_host), *command], stdout=file
            )
        try:
            forward([self._air], lambda: client.poll() is not None)
        finally:
            client.kill()
        if client.wait():
            raise HecopipeError("a benchmark's command failed")
        return self.said

    def train(
        self,
        scenario: Scenario,
        seed: int,
        *options: str,
        for_s: float = 0,
        disturb: Callable[[float, Path], None] = lambda *_: None,
    ) -> Path:
        """Train under `scenario` and return the run's folder, which the next run replaces.

        The scenario starts with the first step, and the channel is unconstrained after the last.
        With `for_s`, the run is stopped once its steps have lasted that many seconds, and the
        steps still under way finish on the unconstrained channel. `disturb` is called twice
        a second, with the seconds of training and the run's folder.
        """
        air, out, log = self._air, self._folder / "run", self._folder / "client.log"
        shutil.rmtree(out, ignore_errors=True)
        air.network = Network(scenario, seed)
        command = [
            *air.launcher(self._scheduler_host), sys.executable, "-m", "hecopipe.cli", "train",
            f"--scheduler={self.scheduler}", "--insecure", f"--model={self._model}",
            f"--out={out}", f"--seed={seed}", *options,
        ]  # fmt: skip
        with log.open("w") as file:
            client = subprocess.Popen(command, stdout=file, stderr=file)

        def has_said(*lines: str) -> bool:
            return client.poll() is not None or bool({*lines} & {*log.read_text().split("\n")})

        def has_lasted() -> bool:
            disturb(time.monotonic() - began, out)
            return bool(for_s and steps_lasting(read_metrics(out), for_s))

        try:
            forward([air], lambda: has_said("training"))
            air.network.begin(began := time.monotonic())
            forward([air], lambda: has_said(*_ENDINGS) or has_lasted(), ask_every_s=0.5)
            if is_cut_short := not has_said(*_ENDINGS):
                client.send_signal(signal.SIGINT)
            air.network = Network(UNCONSTRAINED, seed)
            forward([air], lambda: client.poll() is not None)
        finally:
            client.kill()
        if client.wait() and not is_cut_short:
            raise HecopipeError(f"a benchmark run failed:\n{log.read_text()[-3000:]}")
        return out
