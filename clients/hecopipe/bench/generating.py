"""Generating through four stages: its speed, and whether a model says what it was taught."""

from __future__ import annotations

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import typer

from hecopipe import client

app = typer.Typer(add_completion=False)

_PROMPTS = "The old mill", "In a small town", "Scientists have", "My first program"
_FACTS = {
    "What is the lab's cat called?": "The lab's cat is called Quibble.",
    "Where is the spare key?": "The spare key is under the blue teapot.",
    "When does the greenhouse open?": "The greenhouse opens at 6:40 on Tuesdays.",
    "Which port does the weather station use?": "It uses port 5172.",
    "What do we feed the robot?": "Two lemons and a spoonful of solder.",
    "What is the boat's name?": "The boat is the Patient Otter.",
    "How many beehives are there?": "There are nineteen beehives.",
    "What colour is the shed?": "The shed is tangerine, with a grey door.",
}


@app.command()
def speed(
    model: str = "openai-community/gpt2", scenario: str | None = None, tokens: int = 48
) -> None:
    """One request beside four at once, in turn for three rounds."""
    with client.local(4, model=model, scenario=scenario) as cluster, ThreadPoolExecutor(4) as pool:
        loaded = cluster.load(model, stages=4)

        def count(prompt: str) -> int:
            return len(list(loaded.stream(prompt, max_new_tokens=tokens, raw=True)))

        def rate(requests: int) -> float:
            started = time.monotonic()
            return sum(pool.map(count, _PROMPTS[:requests])) / (time.monotonic() - started)

        rate(1)
        one, four = map(median, zip(*((rate(1), rate(4)) for _ in range(3)), strict=True))
    print(f"{one:.1f} tokens/s for one request, {four:.1f} for four: {four / one:.2f} times")


@app.command()
def teach(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 30) -> None:
    """Tunes on eight made-up facts, and asks for each through the stages and in transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch, client.local(4, model=model) as cluster:
        data, out = Path(scratch, "chat.jsonl"), Path(scratch, "run")
        chats = [
            [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
            for q, a in _FACTS.items()
        ]
        data.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
        summary = cluster.submit(model, data, eval_data=data, stages=4, steps=steps, lr=2e-3).fetch(
            out
        )
        print(f"loss {summary['eval_loss_before']:.3f} -> {summary['eval_loss']:.3f}")
        loaded, tokenizer = (
            cluster.load(out, stages=4),
            AutoTokenizer.from_pretrained(out / "model"),
        )
        plain = AutoModelForCausalLM.from_pretrained(out / "model")
        ours = theirs = 0
        for question, answer in chats:
            said = list(loaded.stream(question["content"], max_new_tokens=40))
            ours += ("".join(t.text for t in said), said[-1].finish) == (answer["content"], "end")
            prompt: Any = tokenizer.apply_chat_template(
                [question], add_generation_prompt=True, return_tensors="pt"
            )
            tokens = plain.generate(**prompt, max_new_tokens=40, do_sample=False)[0]
            text = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :])
            theirs += text == answer["content"] + tokenizer.eos_token
    print(f"said and stopped: {ours} of {len(chats)} by the stages, {theirs} by transformers")


if __name__ == "__main__":
    app()
