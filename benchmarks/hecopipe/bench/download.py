"""Count the bytes that a cluster sends its client over a whole LoRA run of a named model."""

from __future__ import annotations

import socket
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import typer

from hecopipe.bench.runs import print_header, print_row, run_training, start_service
from hecopipe.schema.status import size


def main(data: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 2) -> None:
    """Train MODEL on DATA through a relay that counts what passes."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address = start_service(stack, folder, "scheduler", "scheduler").read_address()
        start_service(stack, folder, "node", "node", f"--scheduler={address}")
        listener, passed = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0))),
            Counter[str](),
        )
        arguments = listener, (address.host, address.port), passed
        threading.Thread(target=_relay, args=arguments, daemon=True).start()
        options = f"--model={model}", f"--data={data}", f"--steps={steps}", "--stages=1"
        run_training(
            f"--scheduler=127.0.0.1:{listener.getsockname()[1]}", *options, out=folder / "run"
        )
        adapter, merged = (
            sum(each.stat().st_size for each in (folder / "run" / name).iterdir())
            for name in ("adapter", "model")
        )
    print_header("Sent to the client", "The adapter", "Times the adapter", "The merged model")
    print_row(size(passed["down"]), size(adapter), f"{passed['down'] / adapter:.2f}", size(merged))


def _relay(listener: socket.socket, scheduler: tuple[str, int], passed: Counter[str]) -> None:
    def copy(source: socket.socket, target: socket.socket, way: str) -> None:
        with suppress(OSError), target:
            while data := source.recv(1 << 16):
                target.sendall(data)
                passed[way] += len(data)

    with suppress(OSError):
        while True:
            near, far = listener.accept()[0], socket.create_connection(scheduler)
            for ends in ((near, far, "up"), (far, near, "down")):
                threading.Thread(target=copy, args=ends, daemon=True).start()


if __name__ == "__main__":
    typer.run(main)
