"""Splitting the options of `hecopipe train` into the job's spec and the client's settings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError, field_validator

from hecopipe.client.local_cluster import Local
from hecopipe.client.locating import find_scheduler
from hecopipe.client.run_folder import RunRecord
from hecopipe.client.samples import DEFAULT_SAMPLES
from hecopipe.client.scenarios import load_scenario
from hecopipe.core.errors import InputError
from hecopipe.emulator.scenario import SCENARIOS
from hecopipe.rpc.address import Address
from hecopipe.schema.spec import Count, CountOrZero, TrainSpec, explain, parse_spec

T = TypeVar("T", bound=BaseModel)

_NOT_SAVED = ("out", "overwrite", "resume", "detach", "dashboard")
_PATHS = ("model", "data", "eval_data", "certs", "scenario", "state")

_OF_WORKERS = "workers", "stragglers", "scheme", "copies", "local_steps"
# A flag also removes the settings that it contradicts, from --config or from the resumed run.
_DISPLACES = {
    "cluster": ("scheduler", "certs", "insecure"),
    "scheduler": ("cluster",),
    "steps": ("epochs",),
    "epochs": ("steps",),
    "full": ("lora_rank", "lora_dropout", "frozen"),
    "lora_rank": ("full",),
    "stages": ("split", *_OF_WORKERS),
    "split": ("stages", *_OF_WORKERS),
    "workers": ("stages", "split", "pipeline", "staleness"),
    "pipeline": _OF_WORKERS,
    "local_steps": ("stragglers", "scheme", "copies", "staleness"),
    "scheme": ("copies",),
    "codec": ("activation_bits", "gradient_bits", "tolerance"),
}
# Where workers are pipelines, a flag changes only its own side of the layout.
_DISPLACES_IN_REPLICAS = {
    "stages": ("split",),
    "split": ("stages",),
    "workers": ("pipeline", "staleness"),
}
_DISPLACE_NOTHING = "adaptive", "is-gc"  # the codec and the scheme that those settings are for


class LocalOptions(BaseModel):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: Count | None = None
    scenario: str | None = None
    containers: str | None = None

    def local(self) -> Local:
        if self.scenario and self.containers:
            raise InputError("--scenario cannot emulate links between --containers: leave one out")
        scenario = None if self.scenario is None else load_scenario(self.scenario)
        return Local(self.device, self.threads, scenario, self.containers)


class RunOptions(LocalOptions):
    model: str
    data: Path
    out: Path
    eval_data: Path | None = None
    cluster: bool = False
    state: Path | None = None
    scheduler: str | None = None
    certs: Path | None = None
    insecure: bool = False
    dashboard: bool = False
    overwrite: bool = False
    resume: bool = False
    detach: bool = False
    samples: CountOrZero = DEFAULT_SAMPLES

    @field_validator("data", "out", "eval_data", "certs", "state")
    @classmethod
    def _expand_home(cls, path: Path) -> Path:
        return path.expanduser()  # no shell has seen a path from --config

    def where(self) -> Address | Local:
        if self.dashboard and self.detach:
            raise InputError("--dashboard ends with this command: run `hecopipe dashboard`")
        if not (self.scheduler or self.cluster):
            if self.detach:
                raise InputError(
                    "a local run ends with this command: --detach needs --cluster or --scheduler"
                )
            return self.local()
        flag = "--cluster" if self.cluster else "--scheduler"
        for name in self.model_fields_set.intersection(LocalOptions.model_fields):
            raise InputError(f"--{name} is for a local run, and does not go with {flag}")
        given = self.scheduler, self.certs, self.insecure, self.state
        return find_scheduler(*given, needs_membership=self.cluster)


def overlay(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    options, rules = dict(earlier), _DISPLACES
    if any("workers" in each and {"stages", "split"} & each.keys() for each in (earlier, given)):
        rules = _DISPLACES | _DISPLACES_IN_REPLICAS
    for name, value in given.items():
        if options.get(name) != value and value not in _DISPLACE_NOTHING:
            for displaced in rules.get(name, ()):
                options.pop(displaced, None)
    return options | dict(given)


def as_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return Python arguments as the command line gives them: no None, and paths as strings."""
    given = {name: value for name, value in arguments.items() if value is not None}
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}


def as_spec(arguments: Mapping[str, Any]) -> TrainSpec:
    options = as_options(arguments)
    if isinstance(options.get("split"), str):
        options["split"] = options["split"].split(",")
    return parse_spec(options)


def validate(kind: type[T], options: Mapping[str, Any]) -> T:
    try:
        return kind.model_validate(options)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def with_saved_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the saved options of a run that is being resumed, unless they are given again."""
    if options.get("resume") is not True:
        return dict(options)
    if "out" not in options:
        raise InputError("--resume needs the run's --out")
    if options.get("overwrite"):
        raise InputError("give --resume or --overwrite, not both")
    out = Path(str(options["out"])).expanduser()
    if (record := RunRecord.read(out)) is None:
        raise InputError(f"{out} holds no run to resume: correct --out, or leave out --resume")
    if record.request is None and "model" not in options:
        raise InputError(
            f"{out} only followed job {record.job}: resume it in the folder that it was started "
            "from, or give its --model, --data and other options"
        )
    return overlay(record.options, options)


def options_to_save(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options to store for --resume: JSON values, with absolute paths."""
    kept = {name: value for name, value in options.items() if name not in _NOT_SAVED}
    if not (kept.get("cluster") or kept.get("scheduler")):
        kept.pop("state", None)
    for name in filter(kept.get, _PATHS):
        path = Path(str(kept[name])).expanduser()
        is_path = path.exists() and not (name == "scenario" and kept[name] in SCENARIOS)
        kept[name] = str(path.absolute() if is_path else kept[name])
    return kept


def parse_options(options: Mapping[str, Any]) -> tuple[RunOptions, TrainSpec]:
    missing = [f"--{name}" for name in ("model", "data", "out") if name not in options]
    if missing:
        raise InputError(f"missing {' and '.join(missing)}; see `hecopipe train --help`")
    for_job = {k: v for k, v in options.items() if k not in RunOptions.model_fields}
    return validate(RunOptions, options), as_spec(for_job)
