"""The folder that holds a run's results, and from which the run is resumed."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hecopipe.core.errors import InputError
from hecopipe.schema.request import ROWS_FILE, SAMPLES_FILE, JobRequest
from hecopipe.schema.status import StepMetrics, loss_name
from hecopipe.storage.files import sync_folder
from hecopipe.storage.stored import read_versioned, write_versioned

FORMAT_VERSION = 1
_RECORD = "run.json"
# They are published in this order, so a summary implies that the model is complete.
_RESULTS = ("report.html", SAMPLES_FILE, ROWS_FILE, "adapter", "model", "summary.json")


def unit_of(summary: Mapping[str, Any]) -> str:
    """Return what the summary's `tokens` field counts."""
    return "images" if summary.get("labels") else "tokens"


def loss_name_of(summary: Mapping[str, Any]) -> str:
    """Return the name of the summary's `eval_loss`, which is not always on held-out rows."""
    return loss_name(summary.get("eval_rows", 0), summary.get("eval_rows_seen", 0))


@dataclass(frozen=True)
class RunRecord:
    job: str
    options: dict[str, Any] = field(default_factory=dict)  # of `hecopipe train`
    request: JobRequest | None = None  # None if the job was submitted from another folder
    is_complete: bool = False
    replaces: str = ""  # the job of an overwritten run, which is kept until this one has a step
    lengthens: RunRecord | None = None  # the complete run, whose results stay until this job's come

    @property
    def has_results(self) -> bool:
        return self.is_complete or self.lengthens is not None

    @classmethod
    def read(cls, folder: Path) -> RunRecord | None:
        path = folder / _RECORD
        return read_versioned(path, FORMAT_VERSION, cls) if path.is_file() else None


class RunFolder(AbstractContextManager["RunFolder"]):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work, self.logs = path / ".hecopipe-work", path / "logs"
        self._arriving = path / ".hecopipe-incoming"  # outlives a broken download
        self.state = path / "hecopipe-state"  # of a local run's services
        self._metrics, self.last_step = path / "metrics.jsonl", 0
        self._earlier_lines: list[str] = []
        self._is_new = not os.path.lexists(path)
        self.record: RunRecord | None = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(mode=0o700)
        except BlockingIOError:
            raise InputError(f"another run is writing to {path}: choose another --out") from None
        except FileExistsError:
            raise InputError(f"--out {path} is a file, not a folder") from None
        except OSError as error:
            raise InputError(f"cannot write to --out {path}: {error.strerror}") from None
        with suppress(InputError):  # callers that need the record have already reported it
            self.record = RunRecord.read(path)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(refused=isinstance(error, InputError))

    @property
    def is_complete(self) -> bool:
        return self.record is not None and self.record.is_complete

    @property
    def own_jobs(self) -> list[str]:
        """Return the ids of the unfetched jobs that were submitted from here, newest first."""
        if self.record is None or self.record.request is None or self.is_complete:
            return []
        return list(filter(None, (self.record.job, self.record.replaces)))

    def refuse_earlier_run(self) -> None:
        for name in (*_RESULTS, self._metrics.name, _RECORD):
            if os.path.lexists(self.path / name):
                can_resume = self.record and not self.record.is_complete
                flags = "--resume or --overwrite" if can_resume else "--overwrite"
                raise InputError(
                    f"{self.path} already holds a run ({name}): choose another --out, "
                    f"or add {flags}"
                )

    def write_record(self, record: RunRecord | None) -> None:
        if record:
            write_versioned(self.path / _RECORD, FORMAT_VERSION, record)
        else:
            (self.path / _RECORD).unlink(missing_ok=True)
        self.record = record

    def add_steps(self, steps: Iterable[StepMetrics]) -> None:
        """Append new steps to metrics.jsonl. The first call rewrites it, as the scheduler resends
        all steps. Any that it lacks, after a restore from backup, are kept from the old file."""
        if not (new := [step for step in steps if step.step > self.last_step]):
            return
        if not self.last_step:
            if not (self.record and self.record.lengthens):
                (self.path / "summary.json").unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                self._earlier_lines = self._metrics.read_text(errors="replace").split("\n")[:-1]
        lines, last = [], self.last_step
        for step in new:
            kept = self._earlier_lines[last : step.step - 1]
            lines += [*(k for n, k in enumerate(kept, last + 1) if k.startswith(f'{{"step": {n},'))]
            lines.append(json.dumps(asdict(step)))
            last = step.step
        with self._metrics.open("a" if self.last_step else "w") as file:
            self.last_step = last
            file.write("".join(line + "\n" for line in lines))

    def incoming(self) -> Path:
        """Return the folder for the job's results as they arrive, and delete any other job's."""
        assert self.record is not None
        own = self._arriving / self.record.job
        for other in set(self._arriving.glob("*")) - {own}:
            shutil.rmtree(other, ignore_errors=True)
        return own

    def publish(self) -> None:
        """Move the downloaded results into place. An earlier model is removed only now."""
        assert self.record is not None
        sync_folder(incoming := self.incoming())
        for name in _RESULTS:
            if os.path.lexists(self.path / name):
                (self.path / name).rename(self.work / f"replaced-{name}")
            if (incoming / name).exists():
                (incoming / name).rename(self.path / name)
        self.write_record(replace(self.record, is_complete=True, lengthens=None))
        shutil.rmtree(self._arriving, ignore_errors=True)

    def read_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = json.loads((self.path / "summary.json").read_text())
        return summary

    def close(self, *, refused: bool = False) -> None:
        """Clean up and unlock. If the run was `refused` as bad input, remove a new folder too."""
        shutil.rmtree(self.work, ignore_errors=True)
        if not (self.path / _RECORD).exists() or self.is_complete:
            shutil.rmtree(self.state, ignore_errors=True)
        if refused and self._is_new and not self.record:
            shutil.rmtree(self.logs, ignore_errors=True)
            with suppress(OSError):
                self.path.rmdir()
        os.close(self._lock)
