"""A job's running totals. They are stored with each step, so every field needs a default."""

from __future__ import annotations

from dataclasses import dataclass, field

from hecopipe.data.recipe import Recipe
from hecopipe.pipeline.messages import CodecStats


@dataclass
class FlowTotal:
    coded: CodecStats
    damage: float = 0.0


@dataclass
class Totals:
    # These count each step once.
    steps: int = 0
    tokens: int = 0
    most_tokens: int = 0  # the peak of `tokens`, which falls when a resumed job goes back
    first_tokens: int = 0  # these are left out of the speed, with those whose time is not known
    first_seconds: float = 0.0
    # What a run had done before this job lengthened it. Of the totals, only the above count that.
    earlier_steps: int = 0
    earlier_s: float = 0.0
    # These count steps that were done again too.
    steps_run: int = 0
    seconds: float = 0.0
    wire_bytes: int = 0
    queue_byte_s: float = 0.0
    queue_message_s: float = 0.0
    compute_s: dict[str, float] = field(default_factory=dict)
    coding_s: dict[str, float] = field(default_factory=dict)
    link_wait_s: dict[str, float] = field(default_factory=dict)
    flows: dict[str, FlowTotal] = field(default_factory=dict)
    straggled_steps: dict[str, int] = field(default_factory=dict)
    staleness_sum: int = 0
    staleness_max: int = 0

    evaluations: list[dict[str, int | float]] = field(default_factory=list)
    eval_tokens: int = 0
    loss_name: str = ""
    best_step: int = 0  # with the lowest held-out loss before the last; its checkpoint is kept
    exported_step: int = 0
    recoveries: int = 0
    replans: int = 0
    recipe: Recipe | None = None
    # A lossless run keeps its first plan's counts, since they decide how sums are rounded.
    microbatches: int | None = None
    slices: int = 1
    frozen: str = ""  # the form that `--frozen auto` took, if the stored one did not fit
    # What was added to the spec of a job that named neither stages nor workers.
    layout: dict[str, bool | int | str] = field(default_factory=dict)
    # The nodes that the layout was chosen for.
    favourites: list[str] = field(default_factory=list)
    # By the wall clock, which alone outlives the process; 0 once the job has ended.
    last_step_at: float = 0.0
    ended_at: float = 0.0
    # Times that the scheduler has died since the job last gained a step or a checkpoint.
    crashes: int = 0
    # For a takeover: see docs/design/takeover.md.
    cluster: str = ""
    submissions: int = 0  # how often it was submitted or resumed
    mirrored: list[str] = field(default_factory=list)  # checkpoints that outlive this device
    keepers: list[str] = field(default_factory=list)  # the nodes that have had its copies
    devices: list[str] = field(default_factory=list)  # of which a majority must be heard

    @property
    def tokens_per_s(self) -> float:
        """Leave out the first step, which pays for warming up, unless it is the only one."""
        tokens, seconds = self.tokens, self.seconds
        if self.steps > 1:
            tokens, seconds = tokens - self.first_tokens, seconds - self.first_seconds
        return tokens / seconds if seconds else 0.0
