"""The nodes that a pipeline has for one epoch, whether it trains or generates."""

from __future__ import annotations

from collections.abc import Container, Iterable

from hecopipe.link.endpoint import Endpoint
from hecopipe.scheduler.node_client import try_to_close
from hecopipe.scheduler.registry import Member, Registry
from hecopipe.scheduler.stage_client import StageClient


class Lease:
    def __init__(self, members: Iterable[Member], registry: Registry, endpoint: Endpoint) -> None:
        self.epoch, self.members = registry.new_epoch(), list(members)
        self.nodes = {member.name: StageClient.of(member, endpoint) for member in self.members}
        for member in self.members:
            member.epoch = self.epoch

    def keep_only(self, names: Container[str]) -> None:
        """`members` is changed in place, for whoever watches it."""
        for member in [member for member in self.members if member.name not in names]:
            member.epoch = 0
            self.members.remove(member)

    async def end(self, opened: Container[str]) -> None:
        there = [member.name for member in self.members if member.state != "silent"]
        for member in self.members:
            member.epoch = 0
        await try_to_close(self.nodes[name].close(self.epoch) for name in there if name in opened)
