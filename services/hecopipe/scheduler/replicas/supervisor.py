"""The recovery loop, which every replica runs under, whether it trains or generates."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, Protocol, TypeVar

from hecopipe.core.errors import HecopipeError, RetryableError
from hecopipe.core.tasks import run_guarded
from hecopipe.link.endpoint import Endpoint
from hecopipe.link.link import GIVE_UP_S
from hecopipe.scheduler.cluster.node_client import Client
from hecopipe.scheduler.cluster.registry import Member, NodeLostError, Registry
from hecopipe.scheduler.replicas.group import ReplicaGroup
from hecopipe.schema.status import SCHEDULER

T = TypeVar("T")

MAX_FAILURES = 5
_LINK_POLL_S = 0.5


class RecoveryPolicy(Protocol):
    """Decides which nodes a replica runs on, and whether it starts again after a failure."""

    async def select(self) -> Sequence[Member]:
        """Wait until there are nodes for a replica, and return them."""

    async def recover(self, error: Exception, members: Sequence[Member]) -> None:
        """Take note of a replica's failure on these nodes. Raise if it should not start again."""


class Supervisor:
    """Runs work on a replica, watches its nodes and links, and restarts it as a policy decides."""

    def __init__(self, registry: Registry, endpoint: Endpoint, note: Callable[[str], None]) -> None:
        self.registry, self.endpoint, self._note = registry, endpoint, note

    async def run(
        self,
        policy: RecoveryPolicy,
        client: type[Client],
        work: Callable[[ReplicaGroup[Client]], Awaitable[T | None]],
    ) -> T:
        """Run `work` on one group of nodes after another, until it returns a result.

        It is cancelled when one of its nodes is lost or fails. It returns None to get new nodes.
        """
        while True:
            members = await policy.select()
            group = ReplicaGroup(self.registry.new_plan_id(), members, client, self.endpoint)
            try:
                try:
                    nodes = self.registry.watch(group.members, self._note)
                    guards = nodes, self._watch_links(group), group.failure.wait()
                    result = await run_guarded(work(group), *guards)
                finally:
                    await group.close()
                if result is not None:
                    return result
            except Exception as error:
                await policy.recover(error, group.members)

    async def _watch_links(self, group: ReplicaGroup[Client]) -> NoReturn:
        """Note links' troubles. A link's silence counts only while both its ends are heard."""
        known: dict[tuple[str, str], str] = {}
        unanswered_s: dict[tuple[str, str], float] = {}
        while True:
            await asyncio.sleep(_LINK_POLL_S)
            silent = {member.name for member in group.members if member.state == "silent"}
            limit_s = max(GIVE_UP_S, group.patience_s)
            for sender, links in group.links().items():
                for link in links:
                    ends = sender, link.peer
                    more_s = _LINK_POLL_S * silent.isdisjoint(ends)
                    unanswered_s[ends] = min(unanswered_s.get(ends, 0.0) + more_s, link.silent_s)
                    if unanswered_s[ends] > limit_s:
                        raise RetryableError(
                            f"the link {sender} > {link.peer} failed: no answer for {limit_s:.0f} "
                            "s. `hecopipe doctor` checks whether it can be reached",
                            sender if link.peer == SCHEDULER else link.peer,
                        )
                    if known.get(ends, "") != link.trouble:
                        known[ends] = link.trouble
                        news = link.trouble or f"working again, on {link.carrier}"
                        self._note(f"link {sender} > {link.peer}: {news}")


def failed_too_often(last: Exception) -> HecopipeError:
    hint = ". Is it out of memory?" * isinstance(last, NodeLostError)
    return HecopipeError(
        f"{last}: that is {MAX_FAILURES} times since the job last gained a step{hint}"
    )
