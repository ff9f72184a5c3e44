"""How long and how fast to train, and whether to hold rows out, where the user has not said.

A small file is there to be learned by heart, which takes many passes at a high rate. A large one
gets one pass. docs/benchmarks/resources.md has the runs that the constants rest on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hecopipe.schema.spec import TrainSpec

SMALL_ROWS, SMALL_TOKENS = 1000, 65_536
_LARGE = 2.0  # times the size of the largest small file
_SMALL_EPOCHS, _MIN_STEPS = 16, 100
# For a small file and a model of this width. Wider ones learn more from a step of the same size.
_RATE_FACTOR, _WIDTH = 4.0, 576
# At the full rate, a run on added rows lost some of the old answers.
_MIN_ADDED_STEPS, _ADDED_RATE_SHARE = 25, 0.5


@dataclass(frozen=True)
class Recipe:
    """Holds the defaults chosen before a job's first step. It is stored, for resuming."""

    holds_out: bool = True
    epochs: float = 1.0  # without --steps and --epochs
    rate_factor: float = 1.0  # times the usual rate, without --lr
    trained_tokens: tuple[int, ...] = ()  # whose embeddings are trained beside a LoRA adapter
    trains_experts: bool = False  # as in a stored run that does not say
    new_row_repeats: int = 1  # in each pass, for the rows that an earlier run was not taught


def choose_recipe(
    spec: TrainSpec, *, rows: int, taught_tokens: int, has_dialogues: bool, width: int
) -> Recipe:
    size = max(rows / SMALL_ROWS, taught_tokens / SMALL_TOKENS)
    if spec.steps or spec.epochs:
        # A record that is held out is an answer that is never learned. The end of a text is not.
        return Recipe(holds_out=size > 1 or not has_dialogues, trains_experts=True)
    smallness = min(max(1 - math.log(size, _LARGE), 0.0), 1.0)
    min_epochs = math.ceil(_MIN_STEPS / math.ceil(rows / spec.batch_size)) if size <= 1 else 1
    factor = min(max(_RATE_FACTOR * math.sqrt(_WIDTH / width), 1.0), _RATE_FACTOR)
    return Recipe(
        holds_out=size > 1,
        epochs=max(round(_SMALL_EPOCHS**smallness), min_epochs),
        rate_factor=factor**smallness,
        trains_experts=True,
    )


def for_added_rows(recipe: Recipe, *, rows: int, new_rows: int, batch_size: int) -> Recipe:
    """Adapt the recipe of a small file of which an earlier run has learned most.

    The new rows fill half of each batch. The others fill the rest, so that they are not forgotten.
    """
    if (repeats := (rows - new_rows) // new_rows if new_rows else 0) < 2:
        return recipe
    steps = max(_MIN_ADDED_STEPS, 2 * _SMALL_EPOCHS * new_rows / batch_size)
    steps_per_pass = math.ceil((rows + (repeats - 1) * new_rows) / batch_size)
    epochs, factor = steps / steps_per_pass, recipe.rate_factor * _ADDED_RATE_SHARE
    return replace(recipe, epochs=epochs, rate_factor=factor, new_row_repeats=repeats)
