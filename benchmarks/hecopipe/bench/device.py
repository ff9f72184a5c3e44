"""Train, export and generate on one device, and compare each result with transformers on the CPU.

Nothing is downloaded: the model is mini, and the text is the Python language reference.
"""

from __future__ import annotations

import json
import platform
import tempfile
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from hecopipe import client
from hecopipe.bench import codec
from hecopipe.bench.mini import write_mini
from hecopipe.bench.runs import print_header, print_row
from hecopipe.core import machine

_CASES: Mapping[str, Mapping[str, Any]] = {
    "lossless": {"stages": 2, "full": True, "codec": "fp32"},
    "full": {"stages": 2, "full": True},
    "lora": {"stages": 2},
    "int8-frozen": {"stages": 2, "frozen": "int8", "recompute": True},
    "int4-frozen": {"stages": 2, "frozen": "int4"},
    "workers": {"workers": 2, "full": True},
    "replicas": {"workers": 2, "stages": 2},
    "local-steps": {"workers": 2, "stages": 2, "local_steps": 2},
}
_MAX_LOSS_ERROR = 0.005  # nats
_MAX_INT4_LOSS_ERROR = 0.05  # the export is of the base's own weights, not of their rounding


def main(out: Path, device: str = "cuda", steps: int = 12) -> None:
    """Write results.json to OUT. A case that fails does not stop the others."""
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if device == "cuda" else platform.machine(),
        "versions": machine.versions() | {"python": platform.python_version()},
        "cases": {},
    }
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, text, held_out = scratch / "mini", scratch / "text.txt", scratch / "held-out.txt"
        write_mini(model)
        reference = "\n".join(topics.values())
        text.write_text(reference[:100_000], "utf-8")
        held_out.write_text(reference[-120:], "utf-8")  # one row
        cluster = stack.enter_context(client.local(4, model=model, device=device))
        print_header("Case", "Result")
        for name, options in _CASES.items():
            try:
                job = cluster.submit(
                    model, text, eval_data=held_out, steps=steps, lr=1e-3, **options
                )
                case = _check(cluster, job.fetch(scratch / name), scratch / name, held_out)
            except Exception:
                case = {"passed": False, "error": traceback.format_exc()}
            results["cases"][name] = case
            print_row(name, json.dumps(case))
            (out / "results.json").write_text(json.dumps(results, indent=2))
        codec.main(text, str(model), rows=8, device=device)
    if not all(case["passed"] for case in results["cases"].values()):
        raise typer.Exit(1)


@torch.no_grad()
def _check(cluster: Any, summary: Mapping[str, Any], run: Path, held_out: Path) -> dict[str, Any]:
    exported: Any = AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(run / "model")
    ids = tokenizer.encode(held_out.read_text("utf-8"))
    row = torch.tensor([ids])
    exported_loss = exported(row, labels=row).loss.item()
    prompts = [ids[:length] for length in (5, 16, 41, 90)]
    expected = [
        exported.generate(row[:, : len(each)], max_new_tokens=16, do_sample=False)[0, len(each) :]
        for each in prompts
    ]
    loaded = cluster.load(run, stages=2)

    def answer(prompt: list[int]) -> list[int]:
        return [token.id for token in loaded.stream(prompt, max_new_tokens=16)]

    with ThreadPoolExecutor(len(prompts)) as pool:  # at once, so that the stages batch them
        generated = list(pool.map(answer, prompts))
    loaded.unload()
    max_error = _MAX_INT4_LOSS_ERROR if summary["spec"]["frozen"] == "int4" else _MAX_LOSS_ERROR
    checks = {
        "loss_fell": summary["eval_loss"] < summary["eval_loss_before"],
        "export_has_that_loss": abs(exported_loss - summary["eval_loss"]) < max_error,
        "generates_as_transformers": generated == [each.tolist() for each in expected],
    }
    figures = {key: summary[key] for key in ("eval_loss_before", "eval_loss", "tokens_per_s")}
    return {"passed": all(checks.values()), **checks, **figures, "exported_loss": exported_loss}


if __name__ == "__main__":
    typer.run(main)
