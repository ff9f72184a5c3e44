"""Loading `--scenario`: a built-in name, a TOML file, or a bandwidth trace."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hecopipe.client.toml import read_toml
from hecopipe.core.errors import InputError
from hecopipe.data.text import decode_text
from hecopipe.emulator.rate import Rate, parse_trace
from hecopipe.emulator.scenario import SCENARIOS, Bursts, Scenario

_MAX_FILE_BYTES = 64 << 20

Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Bursts(_Table):
    loss: Share
    length_ms: Annotated[float, Field(ge=0.1)]
    apart_ms: Annotated[float, Field(ge=0.1)]


class _ScenarioFile(_Table):
    base: str = "stable"
    rate_mbit: Positive | None = None
    trace: str | None = None
    scale: Positive = 1.0
    delay_ms: NotNegative | None = None
    jitter_ms: NotNegative | None = None
    queue_ms: Positive | None = None
    loss: Annotated[float, Field(ge=0, lt=1)] | None = None
    bursts: _Bursts | None = None
    outages: tuple[tuple[NotNegative, Positive], ...] | None = None
    shared: bool | None = None

    @model_validator(mode="after")
    def _check(self) -> _ScenarioFile:
        if self.base not in SCENARIOS:
            raise ValueError(f"base must be one of {', '.join(SCENARIOS)}")
        if self.rate_mbit and self.trace:
            raise ValueError("give rate_mbit or trace, not both")
        return self


def load_scenario(name: str) -> Scenario:
    if name in SCENARIOS:
        return SCENARIOS[name]
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"--scenario {name!r} is neither a file nor one of {', '.join(SCENARIOS)}")
    text = _read(path)
    has_settings = any("=" in line.partition("#")[0] for line in text[:100_000].split("\n"))
    if has_settings or (path.suffix.lower() == ".toml" and text.strip()):
        return _from_settings(path)
    return Scenario(_trace(path, text))


def _from_settings(path: Path) -> Scenario:
    try:
        file = _ScenarioFile.model_validate(read_toml(path))
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"{part}: " for part in problem["loc"])
        cause = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise InputError(f"{path}: {where}{cause.removeprefix('Value error, ')}") from None
    base = SCENARIOS[file.base]
    rate = Rate.constant(file.rate_mbit) if file.rate_mbit else base.rate
    if file.trace:
        trace = path.parent / Path(file.trace).expanduser()
        rate = _trace(trace, _read(trace))
    changes = file.model_dump(exclude={"base", "rate_mbit", "trace", "scale"}, exclude_none=True)
    if file.bursts:
        changes["bursts"] = Bursts(**changes["bursts"])
    return replace(base, rate=rate.scaled(file.scale), **changes)


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB: shorten the trace")
        return "".join(decode_text(path, str(path)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _trace(path: Path, text: str) -> Rate:
    try:
        return parse_trace(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
