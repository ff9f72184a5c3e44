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
    replicas: int = 0
    local_steps: int = 0
    token_worth: float = 1.0

    @property
    def progress(self) -> float:
        """The speed in reaching a loss, as the tokens/s of exact steps that would match it."""
        return self.tokens_per_s * self.token_worth

    @property
    def stages(self) -> int:
        return len(self.places) // (self.replicas or 1)

    @property
    def options(self) -> dict[str, bool | int | str]:
        """The options that ask for this layout. `dgd` takes a pipeline's exact steps."""
        if not self.replicas:
            return {"stages": self.stages}
        options: dict[str, bool | int | str] = {"workers": self.replicas}
        options |= {"stages": self.stages} if self.stages > 1 else {}
        return options | ({"local_steps": "auto"} if self.local_steps else {"scheme": "dgd"})

    def __str__(self) -> str:
        if self.kind == "one device" or not self.places:
            return " ".join([self.kind, *(f"({place.node})" for place in self.places)])
        if not self.replicas:
            return f"{self.stages} stages"
        workers = f"{self.replicas} workers" + f" of {self.stages} stages" * (self.stages > 1)
        return workers + " with local steps" * bool(self.local_steps)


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
