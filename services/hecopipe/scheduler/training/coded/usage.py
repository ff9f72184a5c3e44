"""Adding up what workers report of their links, their compute time and their encoded tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from operator import add

from hecopipe.gradcode.messages import GRADIENTS, WEIGHTS, WorkResult
from hecopipe.pipeline.messages import CodecStats
from hecopipe.scheduler.state.recorder import Links
from hecopipe.scheduler.training.coded.dispatcher import Dispatcher
from hecopipe.scheduler.training.coded.pool import Replica, WorkerPool
from hecopipe.schema.plan import Flow


class WorkerUsage:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self.results: list[WorkResult] = []  # since the last step
        self._counted_s: dict[tuple[Replica, str], float] = {}

    def links(self) -> Links:
        """Return the links of the workers that are present. A lost one's queue means nothing."""
        present = (r.dispatcher for r in self._pool.replicas if r.dispatcher and r.is_present)
        return {ends: link for each in present for ends, link in each.links().items()}

    def take_compute_s(self) -> dict[str, float]:
        """Return each node's seconds of computing since the last call."""
        present = (replica for replica in self._pool.replicas if replica.is_present)
        now = {(r, node): each.compute_s for r in present for node, each in r.usage.items()}
        before, self._counted_s = self._counted_s, self._counted_s | now
        return {key[1]: seconds - before.get(key, 0.0) for key, seconds in now.items()}

    def take_stage_stats(self) -> list[CodecStats]:
        return between_stages(each for d in self._dispatchers() for each in d.take_stage_stats())

    def take_codec_stats(
        self, values: int, weight_bits: float, weight_noise: float
    ) -> list[CodecStats]:
        """Return what was encoded since the last call, in messages of `values` values each."""
        results, self.results = self.results, []
        up = [(sum(map(len, each.pieces)), each.bits, each.noise) for each in results]
        sizes = (each.take_update_sizes() for each in self._dispatchers())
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

    def _dispatchers(self) -> Iterator[Dispatcher]:
        return (each.dispatcher for each in self._pool.replicas if each.dispatcher)


def between_stages(coded: Iterable[CodecStats]) -> list[CodecStats]:
    """Add up what workers' pipelines have encoded at each cut, from 1, with its mean noise."""
    by_flow = defaultdict[Flow, list[CodecStats]](list)
    for each in coded:
        by_flow[each.flow].append(each)
    sums = ((reduce(add, each), len(each)) for each in by_flow.values())
    return [replace(each, cut=each.cut + 1, noise=each.noise / count) for each, count in sums]
