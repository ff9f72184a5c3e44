"""The learning rate over a run."""

import math

FINAL_SHARE = 0.1


def learning_rate(
    step: int, steps: int, peak: float, warmup_steps: int | None, start: int = 0
) -> float:
    """Return the rate at `step` (from 1): linear warm-up, then cosine decay to `peak` / 10.

    A run that is lengthened after step `start` warms up again, since its optimizer is new.
    """
    if start:
        share = min(1.0, (step - start) / (min((steps - start) // 10, 100) + 1))
        return share * learning_rate(step, steps, peak, warmup_steps)
    warmup = min(steps // 10, 100) if warmup_steps is None else warmup_steps
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup - 1) / max(1, steps - warmup - 1)
    return peak * (FINAL_SHARE + (1 - FINAL_SHARE) * (1 + math.cos(math.pi * progress)) / 2)
