"""From four empty devices to an answer: one `start`, three `join`s, `train` and `generate`."""

from __future__ import annotations

import csv
import os
import sys
import tempfile
import time
from pathlib import Path

import typer

from hecopipe.bench.pairing.devices import Devices
from hecopipe.bench.pairing.lan import Lan
from hecopipe.bench.runs import print_header, print_row, read_summary
from hecopipe.model.library import configure_libraries, hub_cache

_HOSTS = "a", "b", "c", "d"


def main(faq: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", questions: int = 5) -> None:
    """Pair four network namespaces, teach the model FAQ, and ask it. It needs root.

    The namespaces have no internet, so the model is first downloaded into a cache that they share.
    """
    from hecopipe.model import hub

    hub.download(model, weights=True)
    os.environ |= {"HF_HUB_CACHE": str(hub_cache()), "HF_HUB_OFFLINE": "1"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Lan(_HOSTS) as lan,
        Devices(Path(folder), lan) as devices,
    ):
        print_header("After", "Seconds since the first command")
        started, out = time.monotonic(), Path(folder, "run")

        def note(what: str) -> None:
            print_row(what, f"{time.monotonic() - started:.1f}")

        code = devices.start("a")
        note("`start` prints its code")
        for host in _HOSTS[1:]:
            devices.join(host, code)
        devices.wait_until(lambda: devices.log("a").count("has joined, from") == 3, "pairing")
        note("Three devices have paired")
        devices.wait_until(lambda: all("registered as" in devices.log(h) for h in _HOSTS), "nodes")
        note("Four nodes are ready")
        files = f"--model={model}", f"--data={faq.absolute()}", f"--out={out}"
        for arguments in (("doctor",), ("train", "--cluster", "--pipeline", *files)):
            if (done := devices.run("b", *arguments)).returncode:
                sys.exit(done.stdout + done.stderr)
        note(f"`train` on another device has run {len(read_summary(out)['stages'])} stages")
        with faq.open(newline="") as file:
            rows = list(csv.reader(file))[1 : 1 + questions]
        ask = "generate", "--cluster", f"--model={out}", "--prompt"
        right = sum(devices.run("c", *ask, row[0]).stdout.strip() == row[1] for row in rows)
        note(f"`generate` on a third has given {right} of {len(rows)} answers word for word")
        print(f"\nMutual TLS: {devices.status('d')['uses_certs']}")


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)
