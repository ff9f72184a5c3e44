"""The jobs that the pipeline benchmark trains, and the files that every system trains on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hecopipe.bench import mini
from hecopipe.bench.runs import IN_FP32
from hecopipe.bench.text import pack_text, read_text
from hecopipe.core.errors import InputError
from hecopipe.data.rows import PackedRows
from hecopipe.emulator.scenario import SCENARIOS, Scenario
from hecopipe.schema.spec import TrainSpec

if TYPE_CHECKING:
    import torch

STAGES = 4
MIN_STEPS = 3  # A speed is measured over at least this many steps.
_MIN_CHARACTERS = 200_000
_HELD_OUT_CHARACTERS = 32_000


@dataclass(frozen=True)
class Workload:
    model: str  # a name on the hub, or "" for mini
    spec: TrainSpec
    width: int
    # Multiplies a scenario's rate, so that two cores load the link as edge GPUs would.
    rate_scale: float
    allowed_nats: float  # how far a fixed precision's held-out loss may be above fp32's
    free_steps: int  # the steps that are timed on an unconstrained link, or in any edge run
    baseline_bytes: int  # the memory that one baseline's ranks take
    only_timed_under: tuple[str, ...]  # scenarios in which a run is stopped once it is timed
    has_curves: bool  # whether to evaluate 11 times, which for GPT-2 takes longer than training
    # For an edge workload: the time added to each block for each token, and the model's blocks.
    pace_ms: float = 0.0
    blocks: int = 0
    unpaced_tokens_per_s: float = 250.0

    @property
    def seq_len(self) -> int:
        return self.spec.seq_len or mini.SEQ_LEN

    @property
    def tokens_per_step(self) -> int:
        return self.spec.batch_size * self.seq_len

    @property
    def steps(self) -> int:
        return self.spec.steps or 0

    @property
    def options(self) -> list[str]:
        spec = self.spec
        common = f"--batch-size={spec.batch_size}", f"--seq-len={spec.seq_len}", f"--lr={spec.lr}"
        return [*common, IN_FP32, f"--stages={STAGES}", *(["--full"] if spec.full else [])]

    def scenario(self, name: str) -> Scenario:
        return replace(SCENARIOS[name], rate=SCENARIOS[name].rate.scaled(self.rate_scale))

    def bits_per_token(self, activation_bits: float, gradient_bits: float) -> float:
        return (STAGES - 1) * self.width * (activation_bits + gradient_bits)


WORKLOADS = {
    "mini": Workload(
        model="",
        spec=TrainSpec(steps=100, batch_size=16, seq_len=128, lr=1e-3, full=True),
        width=256,
        rate_scale=1,
        allowed_nats=0.04,
        free_steps=20,
        baseline_bytes=1 << 30,
        only_timed_under=(),
        has_curves=True,
    ),
    "gpt2": Workload(
        model="openai-community/gpt2",
        spec=TrainSpec(steps=30, batch_size=8, seq_len=128, lr=1e-3),
        width=768,
        rate_scale=1 / 8,
        allowed_nats=0.02,
        free_steps=8,
        baseline_bytes=3 << 30,
        only_timed_under=("stable", "mobility", "loss"),
        has_curves=False,
    ),
}
WORKLOADS["edge"] = replace(
    WORKLOADS["gpt2"],
    spec=TrainSpec(steps=100, batch_size=8, seq_len=64, lr=1e-3),
    free_steps=20,
    pace_ms=2.0,
    blocks=12,
)
WORKLOADS["edge-smollm2"] = replace(
    WORKLOADS["edge"], model="HuggingFaceTB/SmolLM2-135M-Instruct", width=576, blocks=30
)


@dataclass(frozen=True)
class Materials:
    """The model and the text, laid out in one folder."""

    folder: Path
    seq_len: int = mini.SEQ_LEN

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def text(self, part: str) -> Path:
        """Return the path of the "train", "held-out" or "glimpse" text.

        The glimpse is held-out text so short that evaluating on it does not delay a timed run.
        """
        return self.folder / f"{part}.txt"

    def options(self, steps: int, held_out: str = "glimpse") -> tuple[str, ...]:
        data = self.text("train"), self.text(held_out)
        return f"--steps={steps}", f"--data={data[0]}", f"--eval-data={data[1]}"

    def rows(self, part: str) -> PackedRows:
        import numpy as np

        return PackedRows(np.memmap(self.folder / f"{part}.tokens", np.uint32, "r"), self.seq_len)

    def prepare(self, workload: Workload, data: Path) -> None:
        text = "".join(read_text(data, str(data)))
        if len(text) < _MIN_CHARACTERS:
            raise InputError(f"{data} is too short: give {_MIN_CHARACTERS:,} characters or more")
        from hecopipe.model import hub
        from hecopipe.model.tokenizer import Tokenizer

        if workload.model:
            self.model.symlink_to(hub.download(workload.model, "", weights=True))
        else:
            mini.write_mini(self.model)
        encode, cut = Tokenizer(self.model, 2**31).encode, -_HELD_OUT_CHARACTERS
        for part, content in {
            "train": text[:cut],
            "held-out": text[cut:],
            "glimpse": text[-200:],
        }.items():
            self.text(part).write_text(content, encoding="utf-8")
            pack_text(self.text(part), part, encode, self.seq_len, self.folder / f"{part}.tokens")

    def held_out_batches(self) -> list[torch.Tensor]:
        """Return batches of full held-out rows, each with one extra token as its last target."""
        import torch

        tokens = torch.tensor(self.rows("held-out").tokens.tolist())
        return list(tokens.unfold(0, self.seq_len + 1, self.seq_len).split(8))

    def held_out_loss(self, model: Path) -> float:
        """Return a saved model's held-out loss in nats, computed with transformers alone."""
        import torch
        from transformers import AutoModelForCausalLM

        loaded, batches = (
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            self.held_out_batches(),
        )
        total = 0.0
        with torch.no_grad():
            for rows in batches:
                logits = loaded(rows[:, :-1]).logits.transpose(1, 2)
                total += float(torch.nn.functional.cross_entropy(logits, rows[:, 1:])) * len(rows)
        return total / sum(map(len, batches))
