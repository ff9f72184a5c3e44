"""Measure the speed of generating text through four stages."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import typer

from hecopipe import client

_PROMPTS = "The old mill", "In a small town", "Scientists have", "My first program"


def speed(
    model: str = "openai-community/gpt2", scenario: str | None = None, tokens: int = 48
) -> None:
    """Compare the tokens/s of one request and of four at once, as medians of three rounds."""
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


if __name__ == "__main__":
    typer.run(speed)
