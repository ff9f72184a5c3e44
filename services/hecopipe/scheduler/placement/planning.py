"""Measuring a job's nodes and links, and asking the planner for plans."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, pairwise
from typing import TYPE_CHECKING

from hecopipe.core.tasks import gather_or_cancel
from hecopipe.link.probe import USELESS
from hecopipe.scheduler.cluster.registry import Member
from hecopipe.scheduler.cluster.stage_client import StageClient
from hecopipe.scheduler.planner.cuts import inherited_split, make_plan, wants_ring
from hecopipe.scheduler.planner.problem import Paths, Problem, even_nodes, even_paths
from hecopipe.scheduler.planner.revision import MoveDecision, judge_move
from hecopipe.scheduler.planner.search import NoRoomError, best_plan
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.plan import FROZEN_BYTES, Capacity, PathSpeed, Plan, coder_bytes
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import SCHEDULER, NodeInfo

if TYPE_CHECKING:
    from hecopipe.scheduler.workloads.language_model import LanguageModel

# With more nodes only neighbours are measured: links may share a channel, so are timed in turn.
_ALL_PAIRS_UP_TO = 6
_IN_TURN_UP_TO = 4
# The rest of a node's memory is for messages and the allocator's slack, which are not modelled.
_USABLE_MEMORY = 0.85
# On a slow link the adaptive codec settles at about this fraction of its first bits per value.
_ADAPTED_SIZE = 0.55
# A smaller part of a checkpoint crosses any link in seconds.
_WORTH_MEASURING_BYTES, _UNMEASURED_MBIT = 100_000, 10.0
_MIN_STALE_STEPS, _MAX_STALE_LR = 20, 2e-3
_MIN_SLICE_TOKENS, _MAX_SLICES_PER_STAGE = 32, 4


class Planning:
    """Plans one job. It caches its measurements, so replanning after a failure is quick."""

    def __init__(
        self,
        model: LanguageModel,
        spec: TrainSpec,
        totals: Totals,
        fill: float = 1.0,
        cache_bytes: int = 0,
        steps: int | None = None,
        narrower: Sequence[str] = (),
        takes_local_steps: bool = False,
    ) -> None:
        """Take a `spec` with its defaults filled in, and the run's length if that is known.

        `Problem` explains `fill` and `cache_bytes`. `narrower` are frozen forms to fall back on.
        """
        self.model, self.spec, self._totals, self.steps = model, spec, totals, steps
        self._narrower, self._takes_local_steps = narrower, takes_local_steps
        self._may_lag = not cache_bytes and _lagging_pays(spec, steps)
        self._staleness = int(spec.staleness == "1")
        self._seq_len, self._fill, self._cache_bytes = spec.seq_len or 1, fill, cache_bytes
        self._ring, self._has_budgets = wants_ring(spec, model.weights, self._seq_len), False
        self._stages: Mapping[str, StageClient] = {}
        self._machines: Mapping[str, str] = {}
        self._split: Mapping[str, int] | None = None
        self._microbatches = self.spec.microbatches
        self._capacities: dict[str, Capacity] = {}
        self._settings: dict[str, object] = {}
        self._memory_bytes: dict[str, int] = {}
        self._paths: dict[frozenset[str], PathSpeed] = {}
        self.measured: Problem | None = None  # the latest, of the nodes in use

    def use(self, stages: Mapping[str, StageClient], members: Sequence[Member]) -> None:
        """Set the nodes to plan for. A --split applies only while it has as many parts as nodes."""
        spec, totals, self._stages = self.spec, self._totals, stages
        self._machines = {member.name: member.info.machine for member in members}
        if self.measured and set(self.measured.nodes) != set(stages):
            self.measured = None
        self._has_budgets = any(member.info.budget_bytes for member in members)
        for info in (member.info for member in members):
            settings = info.budget_bytes, info.device, info.threads
            if self._settings.setdefault(info.name, settings) != settings:  # after a restart
                self._settings[info.name] = settings
                self._capacities.pop(info.name, None)
                self._memory_bytes.pop(info.name, None)
        fits = len(spec.split) == len(stages)
        self._split = dict(zip(stages, spec.split, strict=True)) if fits else None
        if spec.codec == "fp32" and not spec.microbatches:
            if not totals.microbatches:
                wanted = _untimed_microbatches([each.info for each in members])
                totals.microbatches = min(spec.batch_size, wanted)
                enough = (n for n in self._possible_slices() if n * spec.batch_size <= wanted)
                totals.slices = max(enough, default=1)
            self._microbatches = totals.microbatches

    @property
    def can_revise(self) -> bool:
        return len(self._stages) > 1 and not (self._split and self._microbatches)

    async def plan(self, last: Plan | None, steps_left: int, *, may_leave_out: bool) -> Plan:
        """Return a plan that is near the `last` one, unless moving more of the checkpoint pays."""
        for _ in self.frozen_forms():
            try:
                plan = await self._plan(last, steps_left, may_leave_out)
            except NoRoomError as error:
                no_room = error
            else:
                self._narrower = ()  # a node that is lost later is waited for, not made up for
                return plan
        raise no_room

    def frozen_forms(self) -> Iterator[None]:
        """Yield for the frozen form, and then for each narrower one. If none is taken, go back.

        A form on which steps have been taken is kept, since the adapter has learned its rounding.
        """
        yield
        if self._totals.steps or not self._narrower:
            return
        first, chosen = self.spec.frozen, self._totals.frozen
        for form in (each for each in self._narrower if FROZEN_BYTES[each] < FROZEN_BYTES[first]):
            self._use_form(form, form)
            yield
        self._use_form(first, chosen)

    def _use_form(self, form: str, chosen: str) -> None:
        if "fp32" in (form, self.spec.frozen):  # compact forms cost about the same as each other
            self._capacities.clear()
        self.spec, self._totals.frozen = self.spec.model_copy(update={"frozen": form}), chosen

    async def _plan(self, last: Plan | None, steps_left: int, may_leave_out: bool) -> Plan:
        if self._split and self._microbatches and not self._has_budgets:
            return make_plan(
                self._split,
                ring=self._ring,
                microbatches=self._microbatches,
                recompute=self.spec.recompute,
                staleness=int(self._staleness or (self._may_lag and len(self._split) > 1)),
                slices=self._totals.slices,
            )
        problem = await self.measure()
        try:
            best = await self._best(problem)
        except NoRoomError:
            is_free = may_leave_out and not self._split
            if is_free and (plan := await self._without_the_smallest(problem)):
                return plan
            raise
        if self._split or not (split := last and inherited_split(last, list(self._stages))):
            return best
        try:
            near = await asyncio.to_thread(best_plan, problem, split, self._microbatches)
        except NoRoomError:
            return best
        moves = problem.memory_short(near) or self._judge(problem, near, best, steps_left, 0).moves
        return best if moves else near

    async def revise(self, plan: Plan, steps_left: int, load_s: float) -> tuple[Plan, MoveDecision]:
        """Measure everything again. Return the best plan, and whether to move to it."""
        self._capacities.clear()
        self._paths.clear()
        problem = await self.measure()
        best = await self._best(problem)
        return best, self._judge(problem, plan, best, steps_left, load_s)

    def forget_paths(self, node: str) -> None:
        """Drop the measurements of a node's links, so that the next plan repeats them."""
        self._paths = {pair: path for pair, path in self._paths.items() if node not in pair}

    def forget_capacities(self) -> None:
        self._capacities.clear()
        self._memory_bytes.clear()

    async def uplinks_mbit(self, state_bytes: Mapping[str, int]) -> dict[str, float]:
        """Return each node's rate to the scheduler in Mbit/s, which its checkpoint backups use."""
        rates = dict.fromkeys(state_bytes, _UNMEASURED_MBIT)
        for node, size in state_bytes.items():
            if size > _WORTH_MEASURING_BYTES and (path := await self.path(node, None)) != USELESS:
                rates[node] = path.rate_mbit
        return rates

    async def _without_the_smallest(self, problem: Problem) -> Plan | None:
        """Plan without the smallest nodes, since every node gets layers and may not fit them."""
        by_room = sorted(problem.nodes, key=lambda name: problem.nodes[name].room_bytes)
        for count in range(1, len(by_room)):
            rest = {name: node for name, node in problem.nodes.items() if name in by_room[count:]}
            with suppress(NoRoomError):
                plan = await self._best(replace(problem, nodes=rest))
                self._stages = {name: self._stages[name] for name in rest}
                return plan
        return None

    def _judge(
        self, problem: Problem, now: Plan, then: Plan, steps: int, load_s: float
    ) -> MoveDecision:
        # LoRA's two thin matrices, on layers that are about square.
        trained_share = 1.0 if self.spec.full else 2 * self.spec.rank / problem.weights.width
        return judge_move(problem, now, then, steps, load_s, trained_share)

    async def _best(self, problem: Problem) -> Plan:
        return await asyncio.to_thread(best_plan, problem, self._split, self._microbatches)

    async def measure(self) -> Problem:
        nodes = even_nodes(await self._measure_nodes())
        self.measured = self.problem(nodes, await self._measure_paths())
        return self.measured

    def problem(self, nodes: Mapping[str, Capacity], paths: Paths) -> Problem:
        spec, size = self.spec, _ADAPTED_SIZE if self.spec.codec == "adaptive" else 1
        weights, trains = self.model.weights, not self._cache_bytes
        is_head_frozen = not (spec.full or spec.trained_tokens)
        is_coded, recipe = trains and spec.codec == "adaptive", self._totals.recipe
        return Problem(
            weights=weights,
            rows=spec.batch_size,
            seq_len=self._seq_len,
            full=spec.full,
            ring=self._ring,
            activation_bits=size * spec.target_bits(backward=False),
            gradient_bits=size * spec.target_bits(backward=True),
            nodes=nodes,
            paths=paths,
            frozen_bytes=self.model.frozen_bytes(spec.frozen),
            rank=spec.rank,
            recompute=spec.recompute,
            fill=self._fill,
            cache_bytes=self._cache_bytes,
            coder_bytes=coder_bytes(weights.width) if is_coded else 0,
            staleness=self._staleness,
            takes_local_steps=self._takes_local_steps,
            may_lag=self._may_lag,
            # They have not been measured at teaching a small file by heart.
            may_take_local_steps=self._may_lag and not (recipe and recipe.epochs > 1),
            # The first node holds a tied head's weight anyway.
            may_share_head=is_coded and is_head_frozen and bool(weights.tied) and not self._split,
            slice_counts=(self._totals.slices,) if self._microbatches else self._possible_slices(),
        )

    def _possible_slices(self) -> tuple[int, ...]:
        """Return the counts of slices worth trying: none once there are many rows for a stage."""
        spec, stages = self.spec, len(self._stages)
        if stages == 1 or spec.recompute or not self.model.can_slice:
            return (1,)
        by_length = int(self._seq_len * self._fill) // _MIN_SLICE_TOKENS
        most = min(by_length, _MAX_SLICES_PER_STAGE * stages // spec.batch_size)
        return tuple(1 << power for power in range(max(most, 1).bit_length()))

    async def _measure_nodes(self) -> dict[str, Capacity]:
        """Measure a few nodes in turn, since virtual machines may share a host unawares.

        Of many nodes, only those that are known to share a machine take turns.
        """
        is_few = len(self._stages) <= _IN_TURN_UP_TO
        turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

        async def in_turn(name: str) -> tuple[str, Capacity]:
            async with turns["" if is_few else self._machines[name]]:
                return name, await self._capacity(name)

        return dict(await gather_or_cancel(map(in_turn, self._stages)))

    async def _capacity(self, name: str) -> Capacity:
        if name not in self._capacities:
            capacity = await self._stages[name].measure(self.model.config_json, self.spec)
            # The first figure stays: later, the job's own stage takes up part of the free memory.
            self._memory_bytes.setdefault(name, int(_USABLE_MEMORY * capacity.memory_bytes))
            self._capacities[name] = replace(capacity, memory_bytes=self._memory_bytes[name])
        return self._capacities[name]

    async def _measure_paths(self) -> Paths:
        pairs = list(combinations(self._stages, 2))
        few = self._split or len(self._stages) > _ALL_PAIRS_UP_TO
        measured = {
            frozenset((a, b)): await self.path(a, b)
            for a, b in (pairwise(self._stages) if few else pairs)
        }
        return even_paths(measured, map(frozenset, pairs)) if pairs else {}

    async def path(self, node: str, peer: str | None) -> PathSpeed:
        pair = frozenset((node, peer or SCHEDULER))
        if pair in self._paths:
            return self._paths[pair]
        other = self._stages[peer] if peer else None
        path = await self._stages[node].measure_link(other, self.spec.carrier)
        if path != USELESS:  # an outage may be over by the next time
            self._paths[pair] = path
        return path


def _lagging_pays(spec: TrainSpec, steps: int | None) -> bool:
    """Return whether `auto` may overlap steps. docs/benchmarks/pipelines.md has the evidence."""
    is_long = steps is None or steps >= _MIN_STALE_STEPS
    is_gentle = not spec.full and spec.peak_lr <= _MAX_STALE_LR
    return spec.staleness == "auto" and spec.codec != "fp32" and is_gentle and is_long


def _untimed_microbatches(nodes: Sequence[NodeInfo]) -> int:
    """Choose a lossless run's microbatch count without timing anything, since it affects rounding.

    Two for each stage that can compute at once keep all busy; more would only cost overhead.
    """
    cores = sum({node.machine: node.cores for node in nodes}.values())
    return max(len(nodes), 2 * min(len(nodes), cores))
