"""What the planner knows of a job and its nodes, and what that makes each part cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import median

from hecopipe.plan import Capacity, PathSpeed, Plan, Segment, Weights

# Short timings on a busy machine, or on a radio, are this uncertain.
_SAME_COMPUTE_WITHIN, _SAME_PATH_WITHIN = 1.4, 2.0
# A weight in fp32; when it is trained, its gradient and AdamW's two moments as well.
_FROZEN_BYTES, _TRAINED_BYTES = 4, 16

Paths = Mapping[frozenset[str], PathSpeed]


@dataclass(frozen=True)
class Problem:
    weights: Weights
    rows: int
    seq_len: int
    full: bool
    ring: bool
    activation_bits: float
    gradient_bits: float
    nodes: Mapping[str, Capacity]
    paths: Paths

    def tokens(self, microbatches: int) -> int:
        """Of the largest microbatch."""
        return -(-self.rows // microbatches) * self.seq_len

    def compute_s(self, segment: Segment, tokens: float) -> float:
        """One microbatch, forward and backward."""
        node = self.nodes[segment.node]
        per_token = node.block_s * (segment.end - segment.start)
        per_token += node.embedding_s * segment.embeds + node.head_s * segment.head
        return per_token * (tokens + node.call_tokens)

    def path(self, a: str, b: str) -> PathSpeed:
        return self.paths[frozenset((a, b))]

    def air_s(self, a: str, b: str, size_bits: float) -> float:
        return size_bits / (self.path(a, b).rate_mbit * 1e6)

    def tensor_bits(self, tokens: float, *, backward: bool) -> float:
        return (
            tokens * self.weights.width * (self.gradient_bits if backward else self.activation_bits)
        )

    def memory_short(self, plan: Plan) -> dict[str, float]:
        """Bytes that the plan lacks, by machine; empty if it fits."""
        lacking: Counter[str] = Counter()
        for node in self.nodes.values():
            lacking[node.machine] = -node.memory_bytes
        for name in plan.nodes:
            lacking[self.nodes[name].machine] += self.memory_bytes(plan, name)
        return dict(+lacking)

    def memory_bytes(self, plan: Plan, node: str) -> int:
        segments, tokens = plan.segments_of(node), self.tokens(plan.microbatches)
        kept = sum((s.end - s.start) * min(s.in_flight, plan.microbatches) for s in segments)
        weight_bytes = _TRAINED_BYTES if self.full else _FROZEN_BYTES
        return weight_bytes * self.weights.held(segments) + int(
            kept * tokens * self.nodes[node].kept_bytes
        )


def even_nodes(nodes: Mapping[str, Capacity]) -> dict[str, Capacity]:
    """Nodes near the median count as equal, so that like devices get the same cut every time."""
    fields = ("embedding_s", "block_s", "head_s", "call_tokens")
    usual = {name: median(getattr(each, name) for each in nodes.values()) for name in fields}

    def block_s(node: Capacity) -> float:
        return node.block_s * (256 + node.call_tokens)

    usual_s = median(map(block_s, nodes.values()))
    return {
        name: replace(each, **usual)
        if _near(block_s(each), usual_s, _SAME_COMPUTE_WITHIN)
        else each
        for name, each in nodes.items()
    }


def even_paths(measured: Paths, pairs: Iterable[frozenset[str]]) -> Paths:
    """The same for paths. One that was not measured is taken for a usual one."""
    usual = PathSpeed(
        median(each.rate_mbit for each in measured.values()),
        median(each.rtt_s for each in measured.values()),
    )

    def is_usual(path: PathSpeed) -> bool:
        same_delay = _near(path.rtt_s + 0.01, usual.rtt_s + 0.01, _SAME_PATH_WITHIN)
        return same_delay and _near(path.rate_mbit, usual.rate_mbit, _SAME_PATH_WITHIN)

    paths = {pair: measured.get(pair, usual) for pair in pairs}
    return {pair: usual if is_usual(path) else path for pair, path in paths.items()}


def _near(a: float, b: float, factor: float) -> bool:
    return max(a, b) <= factor * min(a, b)
