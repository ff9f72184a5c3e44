"""Compare ways to average local steps under LoRA, in one process and with no compression.

Every change is merged one round late, as on a link that is never idle.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import typer

from hecopipe.bench.runs import print_header, print_row
from hecopipe.data.batches import Partitioning
from hecopipe.data.builder import DatasetBuilder
from hecopipe.data.examples import TextExamples
from hecopipe.model import hub
from hecopipe.model.config import parse_config
from hecopipe.model.executor import StageExecutor
from hecopipe.model.library import configure_libraries
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.training.coded.flat import accumulate_into
from hecopipe.training.coded.text import TextLearner
from hecopipe.training.updates.optimizer import Optimizer

_WORKERS, _TRAIN_CHARACTERS, _HELD_OUT_CHARACTERS = 4, 200_000, 8_000


@dataclass(frozen=True)
class Way:
    workers: int = _WORKERS
    shares: int = _WORKERS  # of each batch
    rate_factor: float = math.sqrt(_WORKERS)
    averages_product: bool = False
    mixes_subjects: bool = True


_WAYS = {
    "One device": Way(1, 1, 1),
    "One device, at twice the rate": Way(1, 1, 2),
    "Factors, at the same rate": Way(rate_factor=1),
    "Factors, at √n times the rate": Way(),
    "Products, at √n times the rate": Way(averages_product=True),
    "Factors, at √n times the rate, with one subject for each worker": Way(mixes_subjects=False),
    "Factors, at √n times the rate, with two more workers": Way(workers=6),
}


def main(
    texts: list[Path], model: str = "distilbert/distilgpt2", steps: int = 64, local_steps: int = 8
) -> None:
    """Train on two TEXTS of different subjects, with 8 rows of 32 tokens in a step."""
    spec, folder = TrainSpec(seq_len=32, lr=1e-3), hub.download(model, weights=True)
    config = parse_config((folder / "config.json").read_text())
    structure = find_structure(tiny_model(config))
    whole = folder, config, structure, Plan.whole(structure.blocks).segments
    learner = TextLearner(StageExecutor.load(*whole, spec, torch.device("cpu")))
    with tempfile.TemporaryDirectory() as scratch:
        builder = DatasetBuilder(folder, config, model, spec, Path(scratch, "tokens"))

        def rows_of(text: str) -> list[bytes]:
            (path := Path(scratch, "text.txt")).write_text(text)
            rows = TextExamples(builder.read(path, FileRef.of(path)).rows)
            return [rows.record(index) for index in range(len(rows))]

        subjects = [rows_of(each.read_text()[:_TRAIN_CHARACTERS]) for each in texts]
        unseen = [row for t in texts for row in rows_of(t.read_text()[-_HELD_OUT_CHARACTERS:])]
    initial = learner.weights.clone()
    print_header("Averaged", "Held-out loss")
    for name, way in _WAYS.items():
        learner.weights.copy_(initial)
        _train(learner, spec, way, [_batch(subjects, n + 1) for n in range(steps)], local_steps)
        score = learner.evaluate(unseen, lambda: True)
        print_row(name, f"{score.loss_sum / score.targets:.4f}")


def _batch(subjects: Sequence[Sequence[bytes]], step: int) -> list[bytes]:
    """Return a step's rows, with those of each subject together."""
    count = TrainSpec().batch_size // len(subjects)
    return [rows[i] for rows in subjects for i in Partitioning(len(rows), count, 0).batch(step)]


def _train(
    learner: TextLearner, spec: TrainSpec, way: Way, batches: Sequence[list[bytes]], every: int
) -> None:
    averaged, count, size = learner.weights.clone(), way.workers, len(batches[0]) // way.shares
    optimizers = [Optimizer(learner.trainable, spec) for _ in range(count)]
    starts = [averaged.clone() for _ in range(count)]
    shares = [
        (step, batch[k :: way.shares] if way.mixes_subjects else batch[k * size :][:size])
        for step, batch in enumerate(batches, 1)
        for k in range(way.shares)
    ]
    for first in range(0, len(shares), every * count):
        changes = []
        for rank, optimizer in enumerate(optimizers):
            learner.weights.copy_(starts[rank])
            for step, rows in shares[first + rank : first + every * count : count]:
                gradient = learner.gradient(rows, size * (spec.seq_len or 1), 0, lambda: True)
                accumulate_into(gradient.values, learner.trainable.values())
                lr = learning_rate(step, len(batches), spec.peak_lr * way.rate_factor, None)
                optimizer.step(lr, float(gradient.values.norm()))
            changes.append(learner.weights - starts[rank])
        starts = [averaged + change for change in changes]
        averaged = averaged + torch.stack(changes).sum(dim=0) / way.shares
        if way.averages_product:
            _fit_products(learner, averaged, starts)
    learner.weights.copy_(averaged)


def _fit_products(learner: TextLearner, mean: torch.Tensor, every: Sequence[torch.Tensor]) -> None:
    """Refit each second factor, by least squares, to the mean of the workers' products."""
    own, *others = (
        dict(zip(learner.trainable, learner.split(v), strict=True)) for v in (mean, *every)
    )
    for second in (name for name in own if "lora_B" in name):
        first = second.replace("lora_B", "lora_A")
        inverse = torch.linalg.pinv(own[first])
        own[second].copy_(
            torch.stack([w[second] @ (w[first] @ inverse) for w in others]).mean(dim=0)
        )


if __name__ == "__main__":
    configure_libraries()
    typer.run(main)
