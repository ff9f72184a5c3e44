"""What a job starts from: a model as it is, another run's adapter, or the run's own result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import AliasPath, BaseModel, Field

from hecopipe.client.model_names import find_model
from hecopipe.client.run_folder import RunRecord
from hecopipe.client.tuned import Tuned
from hecopipe.core.errors import InputError
from hecopipe.schema.request import ROWS_FILE, EarlierPart, Evaluated, Start
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef


@dataclass(frozen=True)
class Origin:
    model: ModelRef
    start: Start | None = None
    paths: Mapping[FileRef, Path] = field(default_factory=dict)  # of the start's files
    remark: str = ""
    lengthens: bool = False  # a complete run

    @property
    def folder(self) -> Path | None:
        return Path(self.model.name) if self.model.files else None

    @classmethod
    def of_new_run(cls, model: str, spec: TrainSpec) -> Origin:
        run = Path(model).expanduser()
        if not (tuned := Tuned.find(run)):
            has_adapter = (run / "adapter").is_dir()
            remark = f"starting from the merged model of {model}, since its base is not known"
            return cls(find_model(model)[0], remark=remark * has_adapter)
        if spec.full or (spec.lora_rank or tuned.rank) != tuned.rank:
            cause = "--full is given" if spec.full else f"its adapter has rank {tuned.rank}"
        elif tuned.base_paths() is None:
            cause = f"its base {tuned.base.name} is gone or has changed"
        else:
            origin = cls._of_adapter(tuned, run / ROWS_FILE)
            return replace(
                origin, remark=f"going on with the adapter of {model}, on {tuned.base.name}"
            )
        return cls(
            find_model(model)[0], remark=f"starting from the merged model of {model}, since {cause}"
        )

    @classmethod
    def of_resumed_run(
        cls, out: Path, record: RunRecord, model: str, spec: TrainSpec, *, is_same_model: bool
    ) -> Origin:
        """`is_same_model` says whether --model is what the run was started with."""
        earlier = record.request
        if record.is_complete and (spec.steps or spec.epochs):
            summary = _read_summary(out)
            is_as_before = earlier and (spec.steps, spec.epochs) == (
                earlier.spec.steps,
                earlier.spec.epochs,
            )
            if not is_as_before and spec.steps != summary.steps:
                if earlier and not is_same_model:
                    raise InputError("cannot lengthen a run with another --model: leave that out")
                return cls._of_lengthened(out, spec, summary)
        if earlier and is_same_model and (earlier.start or record.is_complete):
            return cls(earlier.model, earlier.start)  # the scheduler still has those files
        if earlier and not earlier.start:
            return cls(find_model(model)[0])
        return cls.of_new_run(model, spec)

    @classmethod
    def _of_adapter(cls, tuned: Tuned, rows: Path | None) -> Origin:
        adapter = tuned.tuning.adapter
        known = {FileRef.of(rows): rows} if rows and rows.is_file() else {}
        start = Start(
            adapter,
            tuned.rank,
            tuned.tuning.trained_tokens,
            next(iter(known), None),
            settings=tuned.tuning.settings,
        )
        return cls(tuned.base, start, known | tuned.paths)

    @classmethod
    def _of_lengthened(cls, out: Path, spec: TrainSpec, summary: _Summary) -> Origin:
        if spec.steps and spec.steps < summary.steps:
            cause = f"{summary.steps:,} steps are done, more than the {spec.steps:,} asked for"
            raise InputError(f"cannot resume: {cause}")
        if not (out / "adapter").exists():
            origin = cls(find_model(str(out))[0], Start())
        elif (tuned := Tuned.find(out)) and tuned.base_paths() is not None:
            origin = cls._of_adapter(tuned, None)
        else:
            raise InputError(
                "cannot lengthen the run: its base is gone or has changed, or its adapter/ is "
                "damaged. To train on, give its model/ as the --model of a new run"
            )
        step = summary.best_step or summary.steps
        evaluated = tuple(each for each in summary.evaluations if each.step <= step)
        lr, holds_out = summary.lr or 0, summary.eval_rows_seen < summary.eval_rows
        part = EarlierPart(step, summary.steps, lr, holds_out, evaluated, summary.model)
        assert origin.start is not None
        return replace(origin, start=replace(origin.start, earlier=part), lengthens=True)


class _Summary(BaseModel):
    """What lengthening needs of summary.json. The defaults are for runs of release 0.1.0."""

    model: str
    steps: int
    evaluations: list[Evaluated]
    lr: float | None = Field(validation_alias=AliasPath("spec", "lr"))
    best_step: int = 0
    eval_rows: int = 1
    eval_rows_seen: int = 0


def _read_summary(out: Path) -> _Summary:
    try:
        return _Summary.model_validate_json((out / "summary.json").read_text("utf-8-sig"))
    except (OSError, ValueError):
        raise InputError(f"{out / 'summary.json'} is missing or damaged") from None
