"""The models that the coding benchmark trains, with their training and held-out data."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hecopipe.bench.coding.trials import WORKERS, Trial
from hecopipe.bench.text import pack_text
from hecopipe.core.errors import InputError
from hecopipe.data.batches import Partitioning, shuffled
from hecopipe.data.examples import TextExamples, read_labelled_image
from hecopipe.data.pictures import as_png
from hecopipe.model import classifier, hub
from hecopipe.model.config import parse_any_config, parse_config
from hecopipe.model.executor import StageExecutor
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.training.coded.images import ImageLearner
from hecopipe.training.coded.learner import Gradient, Learner, Score
from hecopipe.training.coded.text import TextLearner

DIGITS = list("0123456789")
# With this many digits held out, the rest divide into whole batches.
_HELD_OUT_DIGITS, _HELD_OUT_ROWS, _ROW_TOKENS = 357, 24, 16
_CPU = torch.device("cpu")


Rows = Callable[[int, int], Sequence[bytes]]  # gives the rows of a partition in a step
Wanted = Sequence[tuple[torch.Tensor, Sequence[bytes]]]  # weights and rows, for each gradient


class Task:
    def __init__(
        self,
        learner: Learner,
        train: Sequence[bytes],
        held_out: Sequence[bytes],
        rows_per_partition: int,
        targets_per_row: int = 1,
    ) -> None:
        """Take `train` in order: each skewed partition is a consecutive run of its rows."""
        self.learner, self.rows_per_partition = learner, rows_per_partition
        self._train, self._held_out = train, held_out
        self._targets = rows_per_partition * targets_per_row
        self._first = learner.weights.clone(), learner.statistics.clone()
        self.first_loss = self.held_out_loss()

    def reset(self) -> None:
        self.learner.weights.copy_(self._first[0])
        self.learner.statistics.copy_(self._first[1])

    def gradients(self, wanted: Wanted) -> list[Gradient]:
        gradients = []
        for weights, rows in wanted:
            self.learner.weights.copy_(weights)
            gradients.append(self.learner.gradient(rows, self._targets, 0, lambda: True))
        return gradients

    def rows(self, seed: int, *, skewed: bool) -> Rows:
        train, size = self._train, self.rows_per_partition
        if skewed:
            each = len(train) // WORKERS
            own = Partitioning(each, size, seed)
            return lambda partition, step: [train[partition * each + i] for i in own.batch(step)]
        mixed = Partitioning(len(train), size * WORKERS, seed, WORKERS)
        return lambda partition, step: [train[i] for i in mixed.rows(partition, step)]

    def held_out_loss(self) -> float:
        score = self.learner.evaluate(self._held_out, lambda: True)
        return score.loss_sum / score.targets


class _RememberingLearner(ImageLearner):
    """An image learner that preprocesses each image only once, since thousands of runs use it."""

    @cache  # noqa: B019 (the one instance lives as long as the process)
    def _pixels_of(self, file: bytes) -> torch.Tensor:
        return super()._pixels([file])

    def _pixels(self, files: Sequence[bytes]) -> torch.Tensor:
        return torch.cat([self._pixels_of(file) for file in files])

    def _rows_per_pass(self) -> int:
        return _HELD_OUT_DIGITS


class _SmallTask(Task):
    """A task so small that torch's overhead dominates, so one call computes a step's gradients."""

    learner: _RememberingLearner

    def gradients(self, wanted: Wanted) -> list[Gradient]:
        learner = self.learner
        if not wanted:
            return []

        def loss(weights: torch.Tensor, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            tensors = dict(zip(learner.trainable, learner.split(weights), strict=True))
            logits = torch.func.functional_call(learner.model, tensors, (pixels,)).logits
            return torch.nn.functional.cross_entropy(logits, labels)

        labels, files = zip(
            *(read_labelled_image(r) for _, rows in wanted for r in rows), strict=True
        )
        values = torch.vmap(torch.func.grad(loss))(
            torch.stack([weights for weights, _ in wanted]),
            learner._pixels(files).unflatten(0, (len(wanted), -1)),
            torch.tensor(labels).view(len(wanted), -1),
        )
        return [Gradient(each, torch.zeros(1), Score()) for each in values]


def load_task(trial: Trial, data: Path | None, scratch: Path) -> Task:
    size = trial.rows_per_partition
    if not trial.model:
        task = _digits_task(_SmallTask, write_vit(scratch), None, size)
        task.learner.model.set_attn_implementation("eager")  # vmap cannot batch the default one.
        return task
    folder = hub.download(trial.model, trial.revision, weights=True)
    if trial.reads_text:
        assert data is not None
        config = parse_config((folder / "config.json").read_text())
        encode = Tokenizer(folder, config.vocab_size).encode
        packed = pack_text(data, str(data), encode, _ROW_TOKENS, scratch / "tokens")
        rows = [TextExamples(packed).record(i) for i in shuffled(len(packed) - 1, 0).tolist()]
        if len(rows) < _HELD_OUT_ROWS + trial.most_steps * WORKERS * size:
            raise InputError(f"{data} is too short: give 200,000 characters or more")
        spec = TrainSpec(seq_len=_ROW_TOKENS, compute="fp32")
        structure = find_structure(tiny_model(config))
        whole = Plan.whole(structure.blocks).segments
        text = TextLearner(StageExecutor.load(folder, config, structure, whole, spec, _CPU))
        return Task(text, rows[_HELD_OUT_ROWS:], rows[:_HELD_OUT_ROWS], size, _ROW_TOKENS)
    return _digits_task(Task, folder, 32, size)


def _digits_task(kind: type[Task], folder: Path, side: int | None, size: int) -> Task:
    settings = parse_any_config((folder / "config.json").read_text())
    processor = classifier.choose_processor(folder, settings, side)
    model = classifier.load_classifier(folder, DIGITS, 0)
    learner = _RememberingLearner(model, processor, TrainSpec(full=True, compute="fp32"), _CPU)
    train, held_out = ([struct.pack("<I", c) + png for c, png in part] for part in digits())
    return kind(learner, train, held_out, size)


def digits() -> tuple[list[tuple[int, bytes]], list[tuple[int, bytes]]]:
    """Return the training and the held-out digits, as pairs of a label and an 8 by 8 PNG.

    They are scikit-learn's copy of Alpaydin and Kaynak's handwritten digits.
    """
    from sklearn.datasets import load_digits

    found: Any = load_digits()
    images = (Image.fromarray((each * 255 / 16).astype(np.uint8)) for each in found.images)
    pairs = list(zip(found.target.tolist(), map(as_png, images), strict=True))
    pairs = [pairs[index] for index in shuffled(len(pairs), 0).tolist()]
    return sorted(pairs[_HELD_OUT_DIGITS:], key=lambda pair: pair[0]), pairs[:_HELD_OUT_DIGITS]


def write_vit(folder: Path) -> Path:
    """Write a vision transformer of one block, and return its folder.

    A ResNet would not do, because batch norm would give a skewed partition's class away.
    """
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        image_size=8, patch_size=4, num_channels=1, hidden_size=32, num_hidden_layers=1,
        num_attention_heads=2, intermediate_size=64, initializer_range=0.1,
        id2label=dict(enumerate(DIGITS)),
    )  # fmt: skip
    torch.manual_seed(0)
    ViTForImageClassification(config).save_pretrained(folder / "vit")
    return folder / "vit"
