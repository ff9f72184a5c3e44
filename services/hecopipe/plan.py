"""A plan is data: which node runs which layers."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Segment:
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
class LayerCosts:
    """Seconds that one node takes for a token's forward and backward pass."""

    embedding_s: float
    block_s: float
    head_s: float
