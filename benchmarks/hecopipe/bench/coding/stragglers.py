"""Model how long workers take, in units of the time for one partition's gradient."""

from __future__ import annotations

import random
from dataclasses import dataclass

from hecopipe.core.seeds import derive_seed

KINDS = {
    "none": "No stragglers",
    "exponential": "Exponential delays",
    "fixed": "Fixed slow workers, skewed data",
}
_MEAN_DELAY, _SLOWNESS = 2.0, 10.0
# Without jitter, the same workers would win every tie.
_JITTER = 0.02


@dataclass(frozen=True)
class Stragglers:
    kind: str
    count: int
    seed: int

    def duration(self, worker: int, step: int, nth: int) -> float:
        """Return the duration of a worker's nth gradient in a step, counting from 0.

        An exponential delay comes once in a step, and ends if the gradient is abandoned.
        """
        draw = random.Random(derive_seed(self.seed, worker, step, nth))
        duration = 1 + draw.uniform(-_JITTER, _JITTER)
        if self.kind == "exponential" and nth == 0:
            return duration + draw.expovariate(1 / _MEAN_DELAY)
        return duration * (_SLOWNESS if self.kind == "fixed" and worker < self.count else 1)
