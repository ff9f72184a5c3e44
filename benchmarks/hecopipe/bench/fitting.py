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
from hecopipe.bench.runs import print_header, print_row, read_summary, start_service, start_training
from hecopipe.schema.status import size

_NODES = "abcd"
_STEPS = {"mini": 40, "gpt2": 6, "1b": 2}


def write_large_llama(folder: Path) -> None:
    """Write a model of TinyLlama's shape, with 1.1 billion random bf16 weights, in shards."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    config = LlamaConfig(
        vocab_size=32_000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=22,
        num_attention_heads=32, num_key_value_heads=4, dtype="bfloat16",
    )  # fmt: skip
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.normal_(0, 0.02) if weight.ndim > 1 else weight.fill_(1)
    model.save_pretrained(folder, max_shard_size="1GB")
    mini.byte_tokenizer().save_pretrained(folder)


def main(
    name: str, text: Path, ways: list[str] | None = None, frozen: str = "auto", memory: str = ""
) -> None:
    """Train the model NAME on TEXT, and print its speed and peak memory beside the predictions.

    NAME is mini, gpt2 or 1b. For mini and 1b no node has the model, so each is sent its layers.
    --ways is pipeline (the default), workers or 'one device', and can be repeated.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = "openai-community/gpt2" if name == "gpt2" else str(folder / "model")
        if name != "gpt2":
            (mini.write_mini if name == "mini" else write_large_llama)(Path(model))
            print(f"On disk: {size(sum(each.stat().st_size for each in Path(model).iterdir()))}")
        (glimpse := folder / "held-out.txt").write_text(text.read_text()[-100:])
        for way in ways or ["pipeline"]:
            options = (
                f"--model={model}",
                f"--data={text}",
                f"--eval-data={glimpse}",
                f"--steps={_STEPS[name]}",
            )
            _measure(folder / way, model, way, frozen, memory, options)


def _measure(
    folder: Path, model: str, kind: str, frozen: str, memory: str, options: tuple[str, ...]
) -> None:
    with ExitStack() as stack:
        services = {"scheduler": start_service(stack, folder, "scheduler", "scheduler")}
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
        way = cluster.plan(model, frozen=frozen, carrier="grpc").way(kind)
        assert way is not None
        layout = {"pipeline": "--stages=4", "one device": "--stages=1"}.get(
            kind, "--workers=4 --scheme=dgd"
        )
        flags = f"--scheduler={address}", f"--frozen={frozen}", "--carrier=grpc", *layout.split()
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
