"""The planner's input, and its model of the time and the memory that each part of a plan takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from hecopipe.schema.plan import LOGITS_PER_CHUNK, Capacity, PathSpeed, Plan, Segment, Weights
from hecopipe.schema.status import size

# Short timings on a busy machine, or on a radio, are this uncertain.
_SAME_COMPUTE_WITHIN, _SAME_PATH_WITHIN = 1.4, 2.0
# A weight in fp32, its gradient, and AdamW's two moments.
_TRAINED_BYTES = 16
# Two more versions of the weight, and a second gradient.
_STALE_BYTES = 12
# The averaged weight, the one that a change is counted from, and the change.
_LOCAL_STEPS_BYTES = 12
# In fp32: the logits, their softmax, and a gradient.
_LOGIT_BYTES = 12
# What a backward pass holds for a moment, as a share of one block's saved activations.
_TRANSIENT_SHARE = 1.0
# Peak memory as a multiple of the activations' size on GPT-2, with and without `Plan.frugal`.
_FRUGAL_SPREAD, _USUAL_SPREAD = 1.2, 1.9
# The share of both passes that is the forward one, under LoRA; a little less with --full.
_RECOMPUTED_SHARE = 0.45
# Those that are decoded ahead, or wait to be encoded or sent.
_TENSORS_AT_CUT = 4
# A compact weight is widened this many values at a time, at most.
_WIDENED_VALUES, _WIDENED_BYTES = 1 << 22, 8

Paths = Mapping[frozenset[str], PathSpeed]


@dataclass(frozen=True)
class Problem:
    """A job's sizes, and the measured speed and memory of its nodes and links."""

    weights: Weights
    rows: int
    seq_len: int
    full: bool
    ring: bool
    activation_bits: float
    gradient_bits: float
    nodes: Mapping[str, Capacity]
    paths: Paths
    frozen_bytes: tuple[float, float] = (4, 4)  # for each weight in a block, and at an end
    rank: int = 0
    recompute: bool = False  # whether the user asked for activation checkpointing
    fill: float = 1.0  # the mean row's length, over the longest's
    cache_bytes: int = 0  # each block's KV cache, if the model only generates
    coder_bytes: int = 0  # what the codec keeps at each end of a cut
    staleness: int = 0
    shares_head: bool = False
    takes_local_steps: bool = False
    # What the search may try besides.
    may_lag: bool = False
    may_take_local_steps: bool = False
    may_share_head: bool = False
    slice_counts: tuple[int, ...] = (1,)

    @property
    def step_tokens(self) -> float:
        return self.rows * self.seq_len * self.fill

    def tokens(self, microbatches: int) -> int:
        """Return the number of tokens in the largest microbatch."""
        return -(-self.rows // microbatches) * self.seq_len

    def compute_s(self, segment: Segment, tokens: float, recompute: bool = False) -> float:
        """Return the seconds of one microbatch's forward and backward pass through a segment."""
        node = self.nodes[segment.node]
        blocks = segment.end - segment.start
        per_token = node.block_s * blocks * (1 + _RECOMPUTED_SHARE * recompute)
        per_token += node.embedding_s * segment.embeds + node.head_s * segment.head
        return per_token * (tokens + node.call_tokens)

    def mean_compute_s(self, segment: Segment, tokens: float) -> float:
        """Return `compute_s` as a mean over microbatches, of which a shared head gets half."""
        seconds = self.compute_s(segment, tokens)
        if self.shares_head and segment.head:
            return (seconds + self.compute_s(replace(segment, head=False), tokens)) / 2
        return seconds

    def coding_s(self, node: str, tokens: float) -> float:
        return self.nodes[node].coding_call_s + self.nodes[node].coding_s * tokens

    def path(self, a: str, b: str) -> PathSpeed:
        return self.paths[frozenset((a, b))]

    def transfer_s(self, a: str, b: str, size_bits: float) -> float:
        return size_bits / (self.path(a, b).rate_mbit * 1e6)

    def tensor_bits(self, tokens: float, *, backward: bool) -> float:
        bits = self.gradient_bits if backward else self.activation_bits
        return tokens * self.weights.width * bits

    def link_and_compute_s(self, plan: Plan, bits: float) -> tuple[float, float]:
        """Return one microbatch's seconds on all links at `bits`, and on the slowest segment."""
        tokens = self.tokens(plan.microbatches) * self.fill / plan.slices
        size_bits = tokens * self.weights.width * bits
        link_s = sum(self.transfer_s(*plan.ends_of(flow), size_bits) for flow in plan.flows)
        return link_s, max(self.mean_compute_s(each, tokens) for each in plan.segments)

    def trained_values(self, segments: Sequence[Segment]) -> int:
        if self.full:
            return self.weights.held(segments)
        return sum(each.end - each.start for each in segments) * self.weights.adapter * self.rank

    def memory_bytes(self, plan: Plan, node: str) -> int:
        """Return a node's peak memory under a plan, beyond what it takes when idle."""
        segments, weights = plan.segments_of(node), self.weights
        tokens = self.tokens(plan.microbatches) // plan.slices
        frozen = 0 if self.full else self._frozen_bytes(segments)
        if self.cache_bytes:
            return frozen + self.cache_bytes * sum(each.end - each.start for each in segments)
        passes = sum((s.end - s.start) * plan.most_in_flight(s) for s in segments)
        block_bytes = self.nodes[node].kept_bytes
        kept = passes * 4 * weights.width + block_bytes if plan.recompute else passes * block_bytes
        logits = min(tokens * weights.vocabulary, LOGITS_PER_CHUNK) * any(s.head for s in segments)
        transient = _TRANSIENT_SHARE * block_bytes * bool(passes)
        working = tokens * (kept + transient) + _LOGIT_BYTES * logits
        spread = _FRUGAL_SPREAD if plan.frugal else _USUAL_SPREAD
        copies = self.nodes[node].copied_bytes * (min(passes, 1) if plan.recompute else passes)
        extra = _STALE_BYTES * plan.staleness + _LOCAL_STEPS_BYTES * self.takes_local_steps
        trained = (_TRAINED_BYTES + extra) * self.trained_values(segments)
        cuts = sum((not each.embeds) + (each is not plan.segments[-1]) for each in segments)
        at_cut = self.coder_bytes + 4 * weights.width * tokens * _TENSORS_AT_CUT
        if self.coder_bytes:  # each microbatch's rounding error is kept until its gradient comes
            at_cut += 4 * weights.width * tokens * plan.most_in_flight(segments[0])
        return frozen + trained + copies + cuts * at_cut + int(spread * working)

    def _frozen_bytes(self, segments: Sequence[Segment]) -> int:
        in_blocks = self.weights.block * sum(each.end - each.start for each in segments)
        block_bytes, end_bytes = self.frozen_bytes
        widened = _WIDENED_BYTES * min(self.weights.block, _WIDENED_VALUES) * (block_bytes < 4)
        return widened + int(
            block_bytes * in_blocks + end_bytes * (self.weights.held(segments) - in_blocks)
        )

    def memory_short(self, plan: Plan) -> dict[str, float]:
        return self.short_of({name: self.memory_bytes(plan, name) for name in plan.nodes})

    def fits_on(self, plan: Plan, node: str) -> bool:
        sharing = self._on_machine_of(node, plan.nodes)
        return node not in self.short_of({name: self.memory_bytes(plan, name) for name in sharing})

    def short_of(self, needs: Mapping[str, int]) -> dict[str, float]:
        """Return the bytes lacking on each node that is short, counting shared machines."""
        short: dict[str, float] = {}
        by_machine = Counter[str]()
        for name, need in needs.items():
            by_machine[self.nodes[name].machine] += need
        for name, need in needs.items():
            node, together = self.nodes[name], by_machine[self.nodes[name].machine]
            if (lack := max(together - node.memory_bytes, need - (node.budget_bytes or need))) > 0:
                short[name] = lack
        return short

    def explain(self, needs: Mapping[str, int], name: str) -> str:
        """Describe how much memory a node that is short of it needs, and how much it has."""
        node, sharing = self.nodes[name], self._on_machine_of(name, needs)
        if 0 < node.budget_bytes < needs[name]:
            budget = size(node.budget_bytes)
            return f"{name} would need {size(needs[name])} and its --memory is {budget}"
        need, free = size(sum(needs[each] for each in sharing)), size(node.memory_bytes)
        return f"{', '.join(sharing)} would need {need} and there is {free} to use"

    def _on_machine_of(self, node: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.nodes[name].machine == self.nodes[node].machine]


def even_nodes(nodes: Mapping[str, Capacity]) -> dict[str, Capacity]:
    """Give nodes near the median speed that speed, so that like devices always get the same cut."""
    fields = ("embedding_s", "block_s", "head_s", "call_tokens", "coding_s", "coding_call_s")
    usual = {name: median(getattr(each, name) for each in nodes.values()) for name in fields}

    def block_s(node: Capacity) -> float:
        return node.block_s * (256 + node.call_tokens)

    usual_s = median(map(block_s, nodes.values()))
    near = [name for name in nodes if _near(block_s(nodes[name]), usual_s, _SAME_COMPUTE_WITHIN)]
    return dict(nodes) | {name: replace(nodes[name], **usual) for name in near}


def even_paths(measured: Paths, pairs: Iterable[frozenset[str]]) -> Paths:
    """Give the median speed to paths that are near it, and to those that were not measured."""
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
