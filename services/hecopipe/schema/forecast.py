"""The results that `hecopipe plan` and `doctor` show. scheduler.proto explains each field."""

from __future__ import annotations

from dataclasses import dataclass

from hecopipe.schema.plan import Plan


@dataclass(frozen=True)
class Placement:
    node: str
    layers: str
    need_bytes: int
    room_bytes: int
    idle_bytes: int


@dataclass(frozen=True)
class LayoutForecast:
    kind: str
    tokens_per_s: float = 0.0
    places: tuple[Placement, ...] = ()
    obstacle: str = ""
    plan: Plan | None = None

    def __str__(self) -> str:
        if self.kind == "one device" or not self.places:
            return " ".join([self.kind, *(f"({place.node})" for place in self.places)])
        return f"{len(self.places)} {'workers' if self.kind == 'workers' else 'stages'}"


@dataclass(frozen=True)
class Forecast:
    ways: tuple[LayoutForecast, ...]  # the layouts
    best: str
    frozen: str = ""

    def way(self, kind: str) -> LayoutForecast | None:
        return next((way for way in self.ways if way.kind == kind), None)


@dataclass(frozen=True)
class PathCheck:
    sender: str
    peer: str
    address: str
    grpc_problem: str = ""
    udp_problem: str = ""
    rtt_s: float = 0.0

    @property
    def trouble(self) -> str:
        """What is wrong with the path and how to fix it, or an empty string."""
        route = f"{self.sender} cannot reach {self.peer} at {self.address}"
        if self.grpc_problem:
            return (
                f"{route} ({self.grpc_problem}): check its firewall and its --advertise. "
                "In Docker it needs the host's network"
            )
        return f"{route} by UDP, and will use gRPC: open that port" if self.udp_problem else ""
