"""What a job is asked to do, and how much of that may change when it is resumed."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from hecopipe.core.errors import InputError
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef

JOB_ID_PATTERN = r"[0-9a-f]{8}"
SAMPLES_FILE = "samples.json"  # among a job's results: some prompts of its data
ROWS_FILE = "rows.digests"  # among the results of a small file: which rows were taught
MERGE_FILE = "merge.json.gz"  # among the results, if the client is to merge the adapter


def has_merged_weights(results: Iterable[str]) -> bool:
    return any(name.startswith("model/") and name.endswith(".safetensors") for name in results)


def new_job_id() -> str:
    return secrets.token_hex(4)


@dataclass(frozen=True)
class Evaluated:
    step: int
    seconds: float
    loss: float
    accuracy: float | None = None


@dataclass(frozen=True)
class EarlierPart:
    """What a run that is being lengthened has done so far."""

    step: int  # of the weights that it exported
    steps: int
    lr: float
    holds_out: bool
    evaluations: tuple[Evaluated, ...]
    model: str = ""


@dataclass(frozen=True)
class Start:
    """The result that a job goes on from. scheduler.proto explains each field."""

    adapter: FileRef | None = None
    rank: int = 0
    trained_tokens: tuple[int, ...] = ()
    taught_rows: FileRef | None = None
    earlier: EarlierPart | None = None
    settings: tuple[FileRef, ...] = ()

    @property
    def step(self) -> int:
        return self.earlier.step if self.earlier else 0


@dataclass(frozen=True)
class JobRequest:
    model: ModelRef
    data: FileRef
    eval_data: FileRef | None = None
    spec: TrainSpec = TrainSpec()  # noqa: RUF009 (it is frozen)
    defers_merge: bool = False  # whether the client merges a LoRA run's adapter into the base
    start: Start | None = None

    @property
    def files(self) -> list[FileRef]:
        start = self.start or Start()
        own = self.data, self.eval_data, start.adapter, start.taught_rows
        return list(filter(None, (*self.model.files, *own, *start.settings)))

    def check_resumes(self, earlier: JobRequest) -> None:
        """Raise `InputError` unless this can resume `earlier`. Files may move or be renamed."""
        if change := self._change_from(earlier):
            raise InputError(f"cannot resume: {change}. Put that back, or start a new run")

    def check_asks_no_more(self, complete: JobRequest) -> None:
        if (self.spec.steps, self.spec.epochs) != (complete.spec.steps, complete.spec.epochs):
            raise InputError(
                "that job is done already: fetch its results with --resume alone, and then "
                "lengthen the run"
            )

    def _change_from(self, earlier: JobRequest) -> str:
        if change := _model_change(self.model, earlier.model):
            return change
        if self.start != earlier.start:
            return "the run that --model names has changed"
        for flag, now, then in (
            ("--data", self.data, earlier.data),
            ("--eval-data", self.eval_data, earlier.eval_data),
        ):
            if (now and now.sha256) != (then and then.sha256):
                was = f"what {then.name} was" if then else "empty, as it was"
                return f"the data has changed: {flag} {now.name + ' ' if now else ''}is not {was}"
        if bool(self.spec.workers) != bool(earlier.spec.workers):
            return f"the run was on {'--workers' if earlier.spec.workers else '--stages'}"
        old, new = _fixed_settings(earlier.spec), _fixed_settings(self.spec)
        if not earlier.spec.names_columns and self.spec.text_column:
            # A stored run may have data that is refused today until its text column is named.
            new["--text-column"] = old["--text-column"]
        return " and ".join(f"{flag} was {old[flag]}" for flag in old if old[flag] != new[flag])


def _fixed_settings(spec: TrainSpec) -> dict[str, object]:
    """Return, by flag, the settings that decide a step's rows or which tensors there are."""
    return {
        "--seed": spec.seed,
        "--batch-size": spec.batch_size,
        **{flag: value or "not given" for flag, value in spec.reading_flags().items()},
        "--full": "given" if spec.full else "not given",
        "--lora-rank": spec.rank,
        "--local-steps": f"for {spec.workers} workers" if spec.local_steps else "not given",
        "--image-size": spec.image_size or "not given",
    }


def _model_change(now: ModelRef, then: ModelRef) -> str:
    if not (now.files and then.files):
        is_same = (now.name, now.files) == (then.name, then.files)
        return "" if is_same else f"the model has changed: it was {then.name}, not {now.name}"
    changed = sorted({file.name for file in set(now.files) ^ set(then.files)})
    return f"the model has changed: {changed[0]} in {now.name} differs" if changed else ""
