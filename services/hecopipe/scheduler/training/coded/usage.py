"""Adding up what workers report of their links, their compute time and their encoded tensors."""

from __future__ import annotations

from collections.abc import Sequence

from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS, Usage, WorkResult
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.coded.pool import Replica
from hecopipe.schema.status import SCHEDULER


class WorkerUsage:
    def __init__(self) -> None:
        self.latest: dict[Replica, Usage] = {}
        self.results: list[WorkResult] = []  # since the last step
        self._counted_s: dict[Replica, float] = {}

    def on_usage(self, replica: Replica, usage: Usage) -> None:
        if usage.wire_bytes >= self.latest.get(replica, usage).wire_bytes:  # they come in any order
            self.latest[replica] = usage

    def links(self) -> Links:
        """Return the links of the workers that are present. A lost one's queue means nothing."""
        present = [replica for replica in self.latest if replica.is_present]
        down = {(SCHEDULER, r.name): r.dispatcher.link.stats() for r in present if r.dispatcher}
        return down | {(r.name, k.peer): k for r in present if (k := self.latest[r].link)}

    def take_compute_s(self) -> dict[str, float]:
        """Return each worker's seconds of computing since the last call."""
        now = {each: usage.compute_s for each, usage in self.latest.items() if each.is_present}
        before, self._counted_s = self._counted_s, self._counted_s | now
        return {each.name: seconds - before.get(each, 0.0) for each, seconds in now.items()}

    def take_codec_stats(
        self, replicas: Sequence[Replica], values: int, weight_bits: float, weight_noise: float
    ) -> list[CodecStats]:
        """Return what was encoded since the last call, in messages of `values` values each."""
        results, self.results = self.results, []
        up = [(sum(map(len, each.pieces)), each.bits, each.noise) for each in results]
        sizes = (each.dispatcher.take_update_sizes() for each in replicas if each.dispatcher)
        down = [(size, weight_bits, weight_noise) for own in sizes for size in own]
        return [
            CodecStats(
                *flow,
                values=values * len(sent),
                size=sum(size for size, _, _ in sent),
                noise=sum(noise for _, _, noise in sent) / len(sent),
                coarseness=values * sum(4.0**-bits for _, bits, _ in sent),
            )
            for flow, sent in ((WEIGHTS, down), (GRADIENTS, up))
            if sent
        ]
