"""The models, targets, seeds and search grids of the coding benchmark's workloads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from hecopipe.bench.coding.stragglers import KINDS
from hecopipe.schema.spec import SchemeName

WORKERS = 12
SCHEMES: tuple[SchemeName, ...] = get_args(SchemeName)


@dataclass(frozen=True)
class Setting:
    lr: float
    momentum: float | None  # AdamW's momentum, as in HeCoPipe, or None for plain SGD


@dataclass(frozen=True)
class Trial:
    model: str  # a name on the hub, or "" for a small new one
    rows_per_partition: int
    target_loss: float  # A negative target is that far below the loss before training.
    most_steps: int
    first_lr: float  # the learning rate at which the search starts
    common_lr: float | None  # the learning rate of plain SGD, or None to skip those runs
    tuning_seeds: tuple[int, ...]
    seeds: tuple[int, ...]
    kinds: tuple[str, ...] = ("exponential",)
    straggler_counts: tuple[int, ...] = (3,)
    schemes: tuple[SchemeName, ...] = SCHEMES
    revision: str = ""
    reads_text: bool = False
    steps_per_evaluation: int = 1
    lr_factor: float = 2.0  # the ratio of neighbouring learning rates in the search
    momenta: tuple[float, ...] = (0.0, 0.3, 0.6, 0.9)


_FOR_REAL_MODELS = tuple(scheme for scheme in SCHEMES if scheme != "is-gc")

TRIALS = {
    "coding": Trial(
        model="",
        rows_per_partition=8,
        target_loss=0.3,
        most_steps=400,
        first_lr=0.005,
        common_lr=0.05,
        tuning_seeds=(0, 1, 2),
        seeds=(3, 4, 5, 6, 7),
        kinds=tuple(KINDS),
        straggler_counts=(3, 2, 1),
        lr_factor=2**0.5,
        momenta=(0.0, 0.3, 0.6, 0.8, 0.9),
    ),
    "coding-resnet": Trial(
        model="microsoft/resnet-18",
        revision="65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
        rows_per_partition=8,
        target_loss=0.3,
        most_steps=50,
        first_lr=0.0005,
        common_lr=None,
        tuning_seeds=(0,),
        seeds=(0,),
        schemes=_FOR_REAL_MODELS,
        steps_per_evaluation=2,
    ),
    "coding-distilgpt2": Trial(
        model="distilbert/distilgpt2",
        rows_per_partition=1,
        target_loss=-0.9,
        most_steps=50,
        first_lr=0.003,
        common_lr=None,
        tuning_seeds=(0,),
        seeds=(0,),
        schemes=_FOR_REAL_MODELS,
        reads_text=True,
        steps_per_evaluation=2,
    ),
}
