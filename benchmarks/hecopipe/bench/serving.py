"""Measure chats on four paced nodes and real packets, beside transformers on one such device."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import typer

from hecopipe import client
from hecopipe.bench.cluster import Cluster
from hecopipe.bench.paced import pace
from hecopipe.bench.runs import print_header, print_row
from hecopipe.bench.workloads import STAGES, WORKLOADS
from hecopipe.model.library import configure_libraries

_EDGE = WORKLOADS["edge"]
_TOPICS = "tides", "bread", "bees", "rain", "chess", "trains", "glass", "sleep"
_PASSAGE = (
    "The allotment gate is locked at dusk, and the code changes on the first Monday of each month. "
    "Water is turned off from November to March. Tools belong in the green shed, and the mower "
    "must be booked a day ahead."
)
_CASES = {
    "One chat": [f"Explain {_TOPICS[0]} to a child, at length."],
    "Eight chats at once": [f"Explain {topic} to a child, at length." for topic in _TOPICS],
    "One chat that quotes its prompt": [f"Repeat this text exactly: {_PASSAGE}"],
}
_TOKENS = 48

app = typer.Typer(add_completion=False)


@app.command()
def compare(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", scenario: str = "stable") -> None:
    """Time whole requests, their prompts included, and check that the texts are the same."""
    from hecopipe.model import hub

    folder = hub.download(model, weights=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = Cluster(stack, scratch, folder, _EDGE.pace_ms)
        command = sys.executable, "-m", __spec__.name, "ask", str(folder), cluster.scheduler
        ours = json.loads(cluster.run(_EDGE.scenario(scenario), *command))
    print_header("Tokens/s", "HeCoPipe on four", "transformers on one", "Same tokens")
    for name, (tokens, seconds) in _in_transformers(folder).items():
        speeds = (f"{sum(map(len, each)) / s:.1f}" for each, s in (ours[name], (tokens, seconds)))
        print_row(name, *speeds, "yes" if ours[name][0] == tokens else "no")


@app.command(hidden=True)
def ask(folder: str, scheduler: str) -> None:
    with client.connect(scheduler, insecure=True) as cluster, ThreadPoolExecutor(8) as pool:
        loaded, found = cluster.load(folder, stages=STAGES), {}

        def answer(prompt: str) -> list[int]:
            return [token.id for token in loaded.stream(prompt, max_new_tokens=_TOKENS)]

        for name, prompts in _CASES.items():
            loaded.unload()  # so that no case finds its prefix cached
            loaded.generate("One, two,", raw=True, max_new_tokens=8)  # to load it, and warm up
            started = time.monotonic()
            found[name] = list(pool.map(answer, prompts)), time.monotonic() - started
    print(json.dumps(found))


def _in_transformers(folder: Path) -> dict[str, tuple[list[list[int]], float]]:
    """Generate on one paced thread, with each case's chats as one batch."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    pace(_EDGE.pace_ms)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = {}
    for name, prompts in _CASES.items():
        chats = [[{"role": "user", "content": each}] for each in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        started = time.monotonic()
        rows = model.generate(**inputs, max_new_tokens=_TOKENS, do_sample=False)
        seconds, end = time.monotonic() - started, tokenizer.eos_token_id
        new = rows[:, inputs.input_ids.shape[1] :].tolist()
        found[name] = [row[: row.index(end) + 1] if end in row else row for row in new], seconds
    return found


if __name__ == "__main__":
    configure_libraries()
    app()
