"""Run `hecopipe node` as if it had a slow processor, and a machine, to itself.

Each transformer block takes PACE_MS longer for each token, half in either pass. The time is slept,
so several nodes fit on two cores, and one that waits gives its time to nobody.
"""

from __future__ import annotations

import os
import runpy
import time
from typing import Any

from hecopipe.core import machine
from hecopipe.model.library import configure_libraries


def pace(block_ms: float) -> None:
    """Slow down every model in this process. It hooks only torch, so a baseline is paced alike."""
    import torch

    def after_forward(module: torch.nn.Module, _: Any, output: Any) -> None:
        if type(module).__name__.endswith("MLP") and not output.is_meta:
            seconds = block_ms / 2000 * output.shape[:-1].numel()
            time.sleep(seconds)
            if output.requires_grad:
                output.register_hook(lambda _: time.sleep(seconds))

    torch.nn.modules.module.register_module_forward_hook(after_forward)


if __name__ == "__main__":
    configure_libraries()
    pace(float(os.environ["PACE_MS"]))
    machine.identity = lambda: f"paced-{os.getpid()}"  # type: ignore[assignment]
    runpy.run_module("hecopipe.cli", run_name="__main__")
