"""Run `hecopipe node`, with each gradient taking as long as it would on a device of its own.

The node computes the real gradient, and sleeps for the rest of the time that `Stragglers` gives it.
"""

from __future__ import annotations

import json
import os
import runpy
import time
from collections import Counter
from pathlib import Path

from hecopipe.bench.coding.stragglers import Stragglers
from hecopipe.model.library import configure_libraries

_POLL_S = 0.004


def pace(settings: Path, number: int) -> None:
    """Slow this process's worker down. Each gradient rereads `settings`, so jobs can differ."""
    from hecopipe.data.records import Records
    from hecopipe.gradcode.messages import WorkRequest
    from hecopipe.training.coded.learner import Gradient, PassCancelled
    from hecopipe.training.coded.worker import Worker

    compute, begun = Worker._gradient, Counter[tuple[Worker, int]]()

    def paced(self: Worker, shard: Records, partition: int, request: WorkRequest) -> Gradient:
        started, (unit_s, *delays) = time.monotonic(), json.loads(settings.read_text())
        duration = Stragglers(*delays).duration(number, request.step, begun[self, request.step])
        begun[self, request.step] += 1
        gradient = compute(self, shard, partition, request)
        while (left_s := started + unit_s * duration - time.monotonic()) > 0:
            time.sleep(min(left_s, _POLL_S))
            if not self._is_wanted():
                raise PassCancelled
        return gradient

    Worker._gradient = paced  # type: ignore[method-assign]


if __name__ == "__main__":
    configure_libraries()
    pace(Path(os.environ["PACE_SETTINGS"]), int(os.environ["PACE_WORKER"]))
    runpy.run_module("hecopipe.cli", run_name="__main__")
