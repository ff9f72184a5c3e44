"""Plans, which say which node runs which layers, and the measurements that they are made from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

# Keeps a chunk of logits under 32 MB, above which malloc maps fresh pages each time.
LOGITS_PER_CHUNK = 8_000_000
# For each weight, with its share of the scales.
FROZEN_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "int8": 1, "int4": 0.5625}


def predictor_rows(width: int) -> int:
    """Return how many rows each end of a flow of activations keeps, to predict the next ones."""
    return max(2, min(8192, 2**23 // width))


def coder_bytes(width: int) -> int:
    """Return what the adaptive codec keeps at one end of a cut: those rows, and as many samples."""
    return 2 * 4 * width * predictor_rows(width)


class Flow(NamedTuple):
    """One direction across the cut that follows segment `cut`."""

    cut: int
    backward: bool


@dataclass(frozen=True)
class Segment:
    """Blocks `start` to `end` (exclusive) on one node, perhaps with the embedding or the head."""

    node: str
    start: int
    end: int
    embeds: bool = False
    head: bool = False
    in_flight: int = 1

    def __str__(self) -> str:
        parts = ["embedding"] if self.embeds else []
        if self.end - self.start == 1:
            parts.append(f"block {self.start}")
        elif self.end > self.start:
            parts.append(f"blocks {self.start}-{self.end - 1}")
        if self.head:
            parts.append("head")
        return " + ".join(parts)


@dataclass(frozen=True)
class Plan:
    segments: tuple[Segment, ...]
    microbatches: int = 1
    recompute: bool = False
    frugal: bool = False
    staleness: int = 0  # 1 if a step starts before the previous one's update
    slices: int = 1  # of each microbatch, along its rows' length

    @classmethod
    def whole(cls, blocks: int) -> Plan:
        return cls((Segment("", 0, blocks, embeds=True, head=True),))

    @property
    def flows(self) -> list[Flow]:
        cuts = range(len(self.segments) - 1)
        return [Flow(cut, backward) for cut in cuts for backward in (False, True)]

    @property
    def shares_head(self) -> bool:
        return len(self.segments) > 1 and self.segments[-2].head

    def last_segment(self, microbatch: int) -> int:
        """Return the segment that computes a microbatch's loss. Two heads take turns."""
        return len(self.segments) - 1 - (microbatch % 2 and self.shares_head)

    def most_in_flight(self, segment: Segment) -> int:
        return min(segment.in_flight, self.microbatches * self.slices * (1 + self.staleness))

    def ends_of(self, flow: Flow) -> tuple[str, str]:
        """Return the names of a flow's sender and receiver."""
        before, after = self.segments[flow.cut].node, self.segments[flow.cut + 1].node
        return (after, before) if flow.backward else (before, after)

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(segment.node for segment in self.segments))

    def segments_of(self, node: str) -> list[Segment]:
        return [segment for segment in self.segments if segment.node == node]

    def neighbours_of(self, node: str) -> list[str]:
        pairs = ((a.node, b.node) for a, b in pairwise(self.segments))
        return sorted({each for pair in pairs if node in pair for each in pair} - {node})

    def layers_of(self, node: str) -> str:
        return " + ".join(map(str, self.segments_of(node)))


@dataclass(frozen=True)
class Weights:
    """A model's parameter counts. `tied` of them are in both the embedding and the head."""

    blocks: int
    width: int
    embedding: int
    block: int
    head: int
    tied: int = 0
    vocabulary: int = 0
    adapter: int = 0  # in one block, for each unit of rank

    def held(self, segments: Sequence[Segment]) -> int:
        embeds, head = any(s.embeds for s in segments), any(s.head for s in segments)
        ends = self.embedding * embeds + self.head * head - self.tied * (embeds and head)
        return ends + self.block * sum(each.end - each.start for each in segments)


@dataclass(frozen=True)
class Capacity:
    """A node's measured speed and memory. stage.proto explains each field."""

    embedding_s: float
    block_s: float
    head_s: float
    call_tokens: float = 0.0
    kept_bytes: float = 0.0
    machine: str = ""
    memory_bytes: int = 2**62
    slots: int = 1
    budget_bytes: int = 0
    idle_bytes: int = 0
    copied_bytes: int = 0
    coding_s: float = 0.0
    coding_call_s: float = 0.0

    @property
    def room_bytes(self) -> int:
        return min(self.memory_bytes, self.budget_bytes or self.memory_bytes)


@dataclass(frozen=True)
class PathSpeed:
    rate_mbit: float
    rtt_s: float
