"""A job's recent speed and bottleneck, from the change in its totals over the last seconds."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.bottleneck import Load, describe_bottleneck
from hecopipe.schema.plan import Flow
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import (
    SCHEDULER,
    FlowPace,
    JobState,
    JobStatus,
    NodePace,
    NodeStatus,
    Pace,
    duration,
)

_WINDOW_S = 10.0
_STALLED_LINK_S, _STALL_STEPS = 3.0, 5


@dataclass(frozen=True)
class _Reading:
    seconds: float
    tokens: int
    queue_message_s: float
    queue_byte_s: float
    compute_s: Mapping[str, float]
    coded: Mapping[Flow, tuple[int, int]]  # bytes and values


class PaceWindow:
    def __init__(self, totals: Totals) -> None:
        self._totals, self._tokens, self._skips = totals, 0, False
        self._readings = deque([self._read()])

    def skip_step(self) -> None:
        """Begin again after the next step, whose time includes a recovery."""
        self._skips = self._totals.steps_run > 0

    def on_step(self, tokens: int, *, comes_in_bursts: bool) -> None:
        """A step that was held up starts a new window, or its wait would be blamed on the links."""
        self._tokens += tokens
        readings, now = self._readings, self._read()
        usual_s = (readings[-1].seconds - readings[0].seconds) / max(1, len(readings) - 1)
        was_stalled = (
            0 < usual_s < (now.seconds - readings[-1].seconds - _STALLED_LINK_S) / _STALL_STEPS
        )
        if self._skips or (was_stalled and not comes_in_bursts):
            readings.clear()
        self._skips = False
        readings.append(now)
        while len(readings) > 2 and now.seconds - readings[1].seconds > _WINDOW_S:
            readings.popleft()

    def pace(self, job: JobStatus, spec: TrainSpec, nodes: Sequence[NodeStatus]) -> Pace:
        names, old, new = job.nodes, self._readings[0], self._readings[-1]
        stages = [node for node in nodes if job.plan and node.info.name in names]
        cause = _explain_stall(job, stages)
        left_s = self._left_s(job)
        if self._skips or not (names and (seconds := new.seconds - old.seconds)):
            is_first = not self._totals.steps_run
            usual = (
                "The first step has not ended yet." if is_first else "It is going on after a pause."
            )
            return Pace(job.id, cause=cause or usual, left_s=left_s)
        busy = {
            name: min(1.0, (new.compute_s.get(name, 0.0) - old.compute_s.get(name, 0.0)) / seconds)
            for name in names
        }
        flows = tuple(self._flows(job))
        messages = (new.queue_message_s - old.queue_message_s) / seconds
        load = Load(busy, len(flows), messages, (new.queue_byte_s - old.queue_byte_s) / seconds)
        straggled = self._totals.straggled_steps
        return Pace(
            job.id,
            (new.tokens - old.tokens) / seconds,
            cause or describe_bottleneck(spec, load),
            tuple(NodePace(name, share, straggled.get(name, 0)) for name, share in busy.items()),
            flows,
            left_s=left_s,
        )

    def _left_s(self, job: JobStatus) -> float:
        totals = self._totals
        steps, seconds = totals.steps_run, totals.seconds
        if steps > 1 and totals.first_seconds:
            steps, seconds = steps - 1, seconds - totals.first_seconds
        return (job.steps - job.step) * seconds / steps if steps else 0.0

    def _flows(self, job: JobStatus) -> Iterator[FlowPace]:
        """Yield each link's recent bits per value. All workers use the same precision."""
        for flow, (size, values) in self._readings[-1].coded.items():
            size_then, values_then = self._readings[0].coded.get(flow, (0, 0))
            bits = 8 * (size - size_then) / max(1, values - values_then)
            if job.plan and flow in job.plan.flows:
                tensors = "gradients" if flow.backward else "activations"
                yield FlowPace(*job.plan.ends_of(flow), tensors, bits)
            for holding in job.holdings:
                if not flow.cut:
                    before, tensors = SCHEDULER, "weights"
                elif holding.replica[flow.cut :][:1] == (holding.node,):
                    before, tensors = holding.replica[flow.cut - 1], "activations"
                else:
                    continue
                if flow.backward:
                    yield FlowPace(holding.node, before, "gradients", bits)
                else:
                    yield FlowPace(before, holding.node, tensors, bits)

    def _read(self) -> _Reading:
        totals = self._totals
        coded = [each.coded for each in totals.flows.values()]
        return _Reading(
            totals.seconds,
            self._tokens,
            totals.queue_message_s,
            totals.queue_byte_s,
            dict(totals.compute_s),
            {each.flow: (each.size, each.values) for each in coded},
        )


def _explain_stall(job: JobStatus, stages: Sequence[NodeStatus]) -> str:
    """Return why the job is stalled, if it is. Its totals cannot tell, since no step ends."""
    if job.state is not JobState.TRAINING or job.detail != "training":
        detail = job.detail or job.state.name.lower()
        return f"{detail[0].upper()}{detail[1:]}."
    for node in stages:
        if node.state == "stopped":
            return f"Node {node.info.name} was stopped."
        if node.state in ("silent", "lost"):
            return f"Node {node.info.name} has been silent for {duration(node.silent_s)}."
    for node in stages:
        for link in (link for link in node.info.links if link.silent_s > _STALLED_LINK_S):
            ends = f"from {node.info.name} to {link.peer}"
            return f"The link {ends} has had no answer for {duration(link.silent_s)}."
    return ""
