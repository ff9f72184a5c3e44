"""Compare a job's speed and peak memory on four nodes with what `hecopipe plan` predicts."""

from __future__ import annotations

import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import typer

from hecopipe import client
from hecopipe.bench import mini
from hecopipe.bench.random_models import write_random_llama
from hecopipe.bench.runs import print_header, print_row, read_summary, start_service, start_training
from hecopipe.schema.status import size

_NODES = "abcd"
_STEPS = {"mini": 40, "gpt2": 6, "1b": 2, "7b": 2}


def main(
    name: str,
    text: Path,
    ways: list[str] | None = None,
    frozen: str = "auto",
    memory: str = "",
    batch_size: int = 8,
    seq_len: int = 128,
) -> None:
    """Train the model NAME on TEXT, and print its speed and peak memory beside the predictions.

    NAME is mini, gpt2, 1b or 7b. Except for gpt2 no node has the model, so each is sent its layers.
    --ways is pipeline (the default), workers or 'one device', and can be repeated.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = "openai-community/gpt2" if name == "gpt2" else str(folder / "model")
        if name != "gpt2":
            mini.write_mini(Path(model)) if name == "mini" else write_random_llama(
                Path(model), name
            )
            print(f"On disk: {size(sum(each.stat().st_size for each in Path(model).iterdir()))}")
        (glimpse := folder / "held-out.txt").write_text(text.read_text()[-seq_len + 1 :])
        for way in ways or ["pipeline"]:
            options = (
                f"--model={model}",
                f"--data={text}",
                f"--eval-data={glimpse}",
                f"--steps={_STEPS[name]}",
            )
            shape = {"frozen": frozen, "batch_size": batch_size, "seq_len": seq_len}
            _measure(folder / way, model, way, shape, memory, options)


def _measure(
    folder: Path,
    model: str,
    kind: str,
    shape: dict[str, object],
    memory: str,
    options: tuple[str, ...],
) -> None:
    with ExitStack() as stack:
        lent = [f"--model-dir={model}"] * Path(model).is_dir()  # which spares the disk a copy
        services = {"scheduler": start_service(stack, folder, "scheduler", "scheduler", *lent)}
        address = str(services["scheduler"].read_address())
        for name in _NODES:
            arguments = (
                "node",
                f"--scheduler={address}",
                f"--name={name}",
                "--threads=1",
                f"--memory={memory}",
            )
            services[name] = start_service(stack, folder, name, *arguments)
        cluster = stack.enter_context(client.connect(address))
        while len(cluster.status().nodes) < len(_NODES):
            time.sleep(0.2)
        idle = {name: _memory(each.process.pid, "VmRSS") for name, each in services.items()}
        way = cluster.plan(model, carrier="grpc", **shape).way(kind)
        assert way is not None
        layout = {"pipeline": "--stages=4", "one device": "--stages=1"}.get(
            kind, "--workers=4 --scheme=dgd"
        )
        flags = [f"--scheduler={address}", "--carrier=grpc", *layout.split()]
        flags += [f"--{name.replace('_', '-')}={value}" for name, value in shape.items()]
        run = start_training(folder / "out", *options, *flags)
        client_peak = 0
        while run.poll() is None:
            client_peak = _memory(run.pid, "VmHWM") or client_peak
            time.sleep(0.2)
        if run.returncode:
            raise SystemExit((folder / "out.log").read_text())
        summary = read_summary(folder / "out")
        got = {each["node"]: each["layers"] for each in summary.get("stages", ())}
        speed = summary["tokens_per_s"]
        print(f"\n{way}: {speed:,.0f} tokens/s, and {way.tokens_per_s:,.0f} predicted")
        print(f"Frozen in {summary['spec']['frozen']}; recomputing: {summary.get('recompute')}")
        print_header("Process", "Layers", "Idle", "Peak", "Less idle", "Predicted peak")
        for name, service in services.items():
            peak, layers = _memory(service.process.pid, "VmHWM"), got.get(name, "")
            alike = (p for p in way.places if p.layers == layers or (p.node == name and not got))
            predicted = next((size(p.idle_bytes + p.need_bytes) for p in alike), "")
            sizes = map(size, (idle[name], peak, peak - idle[name]))
            print_row(name, layers, *sizes, predicted)
        print_row("client", "", "", size(client_peak), "", "")


def _memory(pid: int, field: str) -> int:
    """Return a resident size from /proc/PID/status in bytes. It includes mapped files."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


if __name__ == "__main__":
    typer.run(main)
