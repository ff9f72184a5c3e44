"""Asking a trained model a few of its training prompts, to show what it has learned."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import HecopipeError, describe
from hecopipe.schema.request import SAMPLES_FILE
from hecopipe.schema.serve_spec import ServeSpec
from hecopipe.storage.files import replacing

DEFAULT_SAMPLES = 3
_SPARE_TOKENS, _MAX_TOKENS = 16, 100


def read_samples(run: Path) -> list[dict[str, Any]]:
    """Return the prompts that the job picked. Those that were asked have an `answer`."""
    with suppress(FileNotFoundError):
        samples: list[dict[str, Any]] = json.loads((run / SAMPLES_FILE).read_bytes())
        return samples
    return []


def ask_samples(
    run: Path, count: int, spec: ServeSpec, client: SchedulerClient, say: Callable[[str], None]
) -> None:
    """Generate answers to `count` samples. A failure is reported, and does not fail the run."""
    from hecopipe.client.model import Model

    if not (count and (samples := read_samples(run))):
        return
    count = min(count, len(samples))
    say("the model is saved; asking it a few of its prompts, which Ctrl-C skips")
    try:
        if not any(n.state == "idle" and n.info.role != "worker" for n in client.status().nodes):
            raise HecopipeError("no node that can be a stage is idle")
        model = Model(str(run), spec, client, lambda _: None)
        for sample in (samples[index * len(samples) // count] for index in range(count)):
            limit = min(sample["reply_tokens"] + _SPARE_TOKENS, _MAX_TOKENS)
            tokens = list(model.stream(sample["tokens"], max_new_tokens=limit))
            sample["answer"] = "".join(token.text for token in tokens).strip()
            sample["has_stopped"] = tokens[-1].finish == "end"
        model.unload()
        with replacing(run / SAMPLES_FILE) as partial:
            partial.write_text(json.dumps(samples) + "\n")
    except (HecopipeError, OSError, KeyboardInterrupt) as error:
        say(f"the model is saved, but was not asked its prompts ({describe(error)})")
