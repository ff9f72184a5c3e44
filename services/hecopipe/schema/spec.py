"""The settings of a training job, validated once for the client and the services alike."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hecopipe.core.errors import InputError
from hecopipe.storage.stored import from_fields

T = TypeVar("T")

CodecName = Literal["adaptive", "fp32", "bf16", "int8"]
CarrierName = Literal["auto", "grpc", "udp"]
SchemeName = Literal["dgd", "is-sgd", "gc-fr", "gc-cr", "is-gc", "pgc-fr", "pgc-cr", "pgc-fresh"]
Frozen = Literal["auto", "fp32", "bf16", "fp16", "int8", "int4"]
Count = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
MAX_BITS = 8.0
# For links so fast that coding a tensor takes longer than sending it in bf16.
UNCODED_BITS = 16.0
Bits = Annotated[float, Field(ge=0.5, le=MAX_BITS)]

MAX_WORKERS = 64
_MIN_DRIFT_STEPS = 64
_LOCAL_STEPS_PATIENCE_S = 540.0
WORKER_PASS_TOKENS = 512
# With fewer rows, batch statistics are too noisy, so batch norm uses its running ones.
MIN_NORMALISED_ROWS = 4

DEFAULT_BATCH_SIZE = 8
DEFAULT_SCHEME: SchemeName = "pgc-fresh"
DEFAULT_SEQ_LEN = 128
DEFAULT_LORA_RANK = 8
DEFAULT_IMAGE_LR = 3e-4
# Where the adaptive codec starts, before anything is measured.
DEFAULT_ACTIVATION_BITS = 3.6
DEFAULT_GRADIENT_BITS = 2.2
_LORA_SPARED_BITS = 0.7  # a pipeline that only adapts a trained model starts with fewer
DEFAULT_TOLERANCE = 0.02


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataSpec(Spec):
    """How to read the data. None means a default that depends on the job, model or cluster."""

    seq_len: Count | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    messages_column: str | None = None
    data_format: Literal["text", "json", "csv"] | None = None
    encoding: str | None = None
    raw: bool = False

    @model_validator(mode="after")
    def _check_reading(self) -> DataSpec:
        pair = self.prompt_column or self.completion_column
        if sum(map(bool, (self.text_column, pair, self.messages_column))) > 1:
            raise ValueError("name one kind of column: text, prompt and completion, or messages")
        if self.data_format == "text" and self.names_columns:
            raise ValueError("--data-format text has no columns to name")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            problem = f"there is no --encoding {self.encoding!r}"
            raise ValueError(f"{problem}: try cp1251, or gbk") from None
        return self

    @property
    def names_columns(self) -> bool:
        return any(value for flag, value in self.reading_flags().items() if "column" in flag)

    def reading_flags(self) -> dict[str, object]:
        names = DataSpec.model_fields
        return {f"--{name.replace('_', '-')}": getattr(self, name) for name in names}


class TrainSpec(DataSpec):
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    batch_size: Count = DEFAULT_BATCH_SIZE
    microbatches: Count | None = None
    lr: Annotated[float, Field(ge=0)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    full: bool = False
    lora_rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    warmup_steps: CountOrZero | None = None
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    clip_norm: Annotated[float, Field(ge=0)] = 1.0
    stages: Count | None = None
    split: tuple[CountOrZero, ...] = ()
    codec: CodecName = "adaptive"
    activation_bits: Bits | None = None
    gradient_bits: Bits | None = None
    compute: Literal["auto", "fp32"] = "auto"
    carrier: CarrierName = "auto"
    tolerance: Annotated[float, Field(gt=0, le=10)] | None = None
    eval_every: Count | None = None
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    stragglers: CountOrZero | None = None
    scheme: SchemeName | None = None
    copies: Count | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    replica_seconds: Annotated[float, Field(ge=0)] = 600.0  # for checkpoint backups
    frozen: Frozen = "auto"
    recompute: bool = False
    pipeline: bool = False
    trained_tokens: Annotated[tuple[CountOrZero, ...], Field(max_length=4096)] = ()
    staleness: Literal["auto", "0", "1"] = "auto"
    trains_experts: bool = True
    local_steps: str | None = None
    keep_last: bool = False
    wait_seconds: Annotated[float, Field(ge=1)] | None = None

    @field_validator("local_steps")
    @classmethod
    def _check_local_steps(cls, value: str | None) -> str | None:
        is_count = bool(value and re.fullmatch("[1-9][0-9]{0,2}", value))
        if not (is_count or value in (None, "auto")):
            raise ValueError(f"--local-steps {value!r}: give auto, or a number from 1 to 999")
        return value

    @field_validator("staleness", "local_steps", mode="before")
    @classmethod
    def _take_a_number(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @model_validator(mode="before")
    @classmethod
    def _default_to_equal_batches(cls, options: Any) -> Any:
        """Round the default batch size up: a worker with an extra row would always straggle."""
        workers = options.get("workers") if isinstance(options, Mapping) else None
        if isinstance(workers, int) and 0 < workers <= MAX_WORKERS:
            return {"batch_size": DEFAULT_BATCH_SIZE + -DEFAULT_BATCH_SIZE % workers, **options}
        return options

    @model_validator(mode="after")
    def _check_combinations(self) -> TrainSpec:
        if self.steps and self.epochs:
            raise ValueError("give --steps or --epochs, not both")
        if self.full and (self.lora_rank or self.lora_dropout):
            raise ValueError("--full trains no adapter: leave out --lora-rank and --lora-dropout")
        if self.full and self.trained_tokens:
            raise ValueError("--full trains every token's embedding: leave out trained_tokens")
        if self.full and self.frozen not in ("auto", "fp32"):
            raise ValueError("--full freezes no weight: leave out --frozen")
        if self.microbatches and self.microbatches > self.batch_size:
            raise ValueError(
                f"--microbatches {self.microbatches} is more than the {self.batch_size} rows "
                "of a batch: lower it, or raise --batch-size"
            )
        if self.split and self.stages not in (None, len(self.split)):
            raise ValueError(f"--split names {len(self.split)} stages, but --stages {self.stages}")
        if 0 in self.split[1:-1]:
            raise ValueError("in --split only the first and the last stage may have no blocks")
        if self.codec != "adaptive" and (self.activation_bits or self.gradient_bits):
            raise ValueError(f"--codec {self.codec} has a fixed rate: leave out the --*-bits flags")
        if self.tolerance and not self.adapts:
            raise ValueError("--tolerance does nothing when --codec or --*-bits fix the rates")
        if self.local_steps:
            self._check_local_workers()
        if self.workers:
            self._check_workers(self.workers)
        for name in () if self.workers else ("stragglers", "scheme", "copies"):
            if getattr(self, name) is not None:
                raise ValueError(f"--{name} is for coded data parallelism: add --workers")
        return self

    def _check_local_workers(self) -> None:
        if not self.workers:
            raise ValueError("--local-steps is for replicas of the model: add --workers")
        for name in ("stragglers", "scheme", "copies"):
            if getattr(self, name) is not None:
                raise ValueError(
                    f"with --local-steps no worker waits for another: leave out --{name}"
                )
        if self.staleness != "auto":
            raise ValueError(
                "with --local-steps no worker waits for another: leave out --staleness"
            )

    def _check_workers(self, n: int) -> None:
        s, scheme = self.straggler_count, self.scheme_name
        if self.pipeline:
            raise ValueError("for --workers that are pipelines, give --stages and not --pipeline")
        if self.activation_bits and not self.has_pipelined_workers:
            raise ValueError("workers send no activations: leave out --activation-bits")
        if self.staleness == "1" or (self.staleness == "0" and self.has_stale_workers):
            raise ValueError(
                "how stale the workers' gradients are is up to --scheme: leave out --staleness, "
                "and for fresh ones use --scheme dgd"
            )
        if s >= n:
            raise ValueError(
                f"--stragglers {s} leaves none of {n} workers to wait for: "
                f"use --stragglers {n - 1}, or --workers {s + 1}"
            )
        if scheme.endswith("-fr") and n % (s + 1):
            size = min((c for c in range(n, 0, -1) if n % c == 0), key=lambda c: abs(c - s - 1))
            raise ValueError(
                f"{scheme} needs groups of {s + 1}, one more than --stragglers, which {n} workers "
                f"do not divide into: use --stragglers {size - 1}, or --workers "
                f"{round(n / (s + 1)) * (s + 1)}, or --scheme {scheme.replace('-fr', '-cr')}"
            )
        if self.batch_size < n:
            raise ValueError(
                f"--batch-size {self.batch_size} has fewer rows than there are workers: "
                f"use --batch-size {n}, or --workers {self.batch_size}"
            )
        if self.copies and scheme != "is-gc":
            raise ValueError(f"--copies is for --scheme is-gc; {scheme} sets its own")
        if self.copies and self.copies > n:
            raise ValueError(f"--copies {self.copies} is more than --workers: use --copies {n}")
        has_bits = self.activation_bits or self.gradient_bits
        is_lossy = self.codec not in ("adaptive", "fp32") or has_bits or self.tolerance
        if self.must_be_lossless and is_lossy:
            raise ValueError(f"{scheme} recovers exact gradients: it needs --codec fp32")

    @property
    def scheme_name(self) -> SchemeName:
        return self.scheme or DEFAULT_SCHEME

    @property
    def straggler_count(self) -> int:
        usual = 0 if self.local_steps else min(1, (self.workers or 1) - 1)
        return usual if self.stragglers is None else self.stragglers

    @property
    def min_local_steps(self) -> int:
        return int(self.local_steps) if self.local_steps and self.local_steps != "auto" else 1

    @property
    def max_drift_steps(self) -> int:
        """How many of a worker's local steps may be missing from the averaged weights."""
        return max(_MIN_DRIFT_STEPS, 4 * self.min_local_steps)

    @property
    def patience_s(self) -> float:
        """For how long the job outlasts a silent node or link, beyond the usual."""
        return _LOCAL_STEPS_PATIENCE_S if self.local_steps else 0.0

    @property
    def must_be_lossless(self) -> bool:
        """Whether the scheme is exact gradient coding, whose large weights amplify rounding."""
        return self.scheme in ("gc-fr", "gc-cr")

    @property
    def beta(self) -> float:
        """AdamW's first beta. The default is lower with stale gradients, which act as momentum."""
        if self.momentum is not None:
            return self.momentum
        return 0.6 if self.has_stale_workers else 0.9

    @property
    def has_stale_workers(self) -> bool:
        return bool(self.workers and self.straggler_count and self.scheme_name.startswith("pgc"))

    @property
    def adapts(self) -> bool:
        return self.codec == "adaptive" and not (self.activation_bits and self.gradient_bits)

    @property
    def tolerated_nats(self) -> float:
        return self.tolerance or DEFAULT_TOLERANCE

    @property
    def rank(self) -> int:
        return self.lora_rank or DEFAULT_LORA_RANK

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        return 5e-5 if self.full else 5e-4

    @property
    def wanted_stages(self) -> int | None:
        return len(self.split) or self.stages

    @property
    def has_pipelined_workers(self) -> bool:
        return bool(self.workers) and (self.wanted_stages or 1) > 1

    @property
    def wanted_nodes(self) -> int | None:
        return self.workers * (self.wanted_stages or 1) if self.workers else self.wanted_stages

    def of_one_replica(self) -> TrainSpec:
        """Return the spec of a plain pipeline that does what one of the workers does in a step."""
        rows = -(-self.batch_size // (self.workers or 1))
        changes = {
            "batch_size": rows,
            "microbatches": self.microbatches and min(self.microbatches, rows),
            "staleness": "0",
        }
        uncoded = dict.fromkeys(("workers", "stragglers", "scheme", "copies", "local_steps"))
        return self.model_copy(update=changes | uncoded)

    @property
    def has_layout(self) -> bool:
        return bool(self.wanted_stages or self.workers or self.pipeline)

    def fixed_bits(self, *, backward: bool) -> float | None:
        return self.gradient_bits if backward else self.activation_bits

    def target_bits(self, *, backward: bool) -> float:
        """Return the bits per value for gradients, or activations, before any adaptation."""
        if self.codec != "adaptive":
            return {"fp32": 32, "bf16": 16, "int8": 8}[self.codec]
        spared = 0.0 if self.full or self.workers else _LORA_SPARED_BITS
        usual = DEFAULT_GRADIENT_BITS if backward else DEFAULT_ACTIVATION_BITS
        return self.fixed_bits(backward=backward) or round(usual - spared, 1)


def parse_spec(options: Mapping[str, Any]) -> TrainSpec:
    return checked(TrainSpec, options)


def checked(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Build a spec or a dataclass from its fields. Raise `InputError` if they are invalid."""
    try:
        return from_fields(kind, fields)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def explain(error: ValidationError) -> str:
    """Describe the first problem in terms of the command line's flags."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return problem["msg"].removeprefix("Value error, ")
    flag = "--" + str(problem["loc"][0]).replace("_", "-")
    if problem["type"] == "extra_forbidden":
        return f"there is no option {flag}"
    return f"{flag} {problem['input']!r}: {problem['msg'].removeprefix('Input ')}"
