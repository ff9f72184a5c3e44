"""The scheduler's jobs in SQLite. A thread of its own does all reading and writing, in order."""

from __future__ import annotations

import asyncio
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.data.recipe import Recipe
from hecopipe.scheduler.state.totals import Totals
from hecopipe.schema.request import JobRequest
from hecopipe.schema.status import JobStatus, StepMetrics
from hecopipe.storage.stored import NewerFormatError, from_json, to_json

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]

FORMAT_VERSION = 3
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, turn INTEGER NOT NULL,
    request TEXT NOT NULL, status TEXT NOT NULL, totals TEXT NOT NULL
);
CREATE TABLE steps (
    job TEXT, step INTEGER, tokens INTEGER NOT NULL, metrics TEXT NOT NULL, PRIMARY KEY (job, step)
) WITHOUT ROWID;
CREATE TABLE notes (
    job TEXT, number INTEGER, text TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (job, number)
);
CREATE TABLE deleted (job TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_LOCK_WAIT_S = 6.0  # for a scheduler that is on its way out
_CACHE_KIB = 256


class Note(NamedTuple):
    text: str
    time: float  # by the wall clock; 0 if it is not known


class StepRow(NamedTuple):
    step: int
    tokens: int
    metrics: str  # as JSON, or empty


@dataclass
class StoredJob:
    request: JobRequest
    status: JobStatus
    totals: Totals
    notes: list[Note]


class JobStore:
    def __init__(self, state: Path) -> None:
        self._path = state / "scheduler.db"
        _lock(state)
        self._thread = ThreadPoolExecutor(1, "store")
        try:
            self._db = sqlite3.connect(self._path, check_same_thread=False)
            self._prepare()
            self.found = self._read_jobs()
            self.deleted = {job for (job,) in self._db.execute("SELECT job FROM deleted")}
        except (sqlite3.Error, ValueError) as error:
            raise InputError(f"cannot read {self._path}: {describe(error)}") from None

    def enqueue(self, job: StoredJob) -> asyncio.Future[None]:
        """Store a job durably, at the end of the queue."""
        return self._write([_enqueue_statement(job)], True)

    def save(
        self, job: StoredJob, step: StepMetrics | None = None, *, durably: bool = False
    ) -> asyncio.Future[None]:
        """Store a job's state, and a step's metrics. Unless `durably`, a power cut may lose it."""
        job_id = job.status.id
        fields = *map(to_json, (job.status, job.totals)), job_id
        statements = [("UPDATE jobs SET status = ?, totals = ? WHERE id = ?", list[Any](fields))]
        if durably:
            request = [to_json(job.request), job_id]
            statements.append(("UPDATE jobs SET request = ? WHERE id = ?", request))
        if step:  # never after a gap, which a full disk could leave
            previous = "SELECT 1 FROM steps WHERE job = ?1 AND step = ?2 - 1"
            insert = f"REPLACE INTO steps SELECT ?1, ?2, ?3, ?4 WHERE ?2 = 1 OR EXISTS ({previous})"
            statements.append((insert, [job_id, step.step, step.tokens, to_json(step)]))
        return self._write(statements, durably)

    def add_unrecorded(
        self, job_id: str, first_step: int, tokens: Sequence[int]
    ) -> asyncio.Future[None]:
        """Add steps that have no metrics."""
        insert = "REPLACE INTO steps VALUES (?, ?, ?, '')"
        return self._write([(insert, (job_id, *each)) for each in enumerate(tokens, first_step)])

    def add_note(self, job_id: str, number: int, note: Note) -> asyncio.Future[None]:
        return self._write([_note_statement(job_id, number, note)])

    async def steps(self, job_id: str, after: int, limit: int) -> list[StepMetrics]:
        query = (
            "SELECT metrics FROM steps WHERE job = ? AND step > ? AND metrics != '' "
            "ORDER BY step LIMIT ?"
        )

        def read() -> list[StepMetrics]:
            rows = self._db.execute(query, (job_id, after, limit))
            return [from_json(StepMetrics, text) for (text,) in rows]

        return await self._post(read)

    async def step_rows(self, job_id: str, after: int, until: int) -> list[StepRow]:
        query = (
            "SELECT step, tokens, metrics FROM steps WHERE job = ? AND step > ? AND step <= ? "
            "ORDER BY step"
        )
        found = partial(self._db.execute, query, (job_id, after, until))
        return await self._post(lambda: list(map(StepRow._make, found())))

    async def replace(self, job: StoredJob, steps: Sequence[StepRow]) -> None:
        """Store a whole job durably, in place of what is known of it."""
        job_id = job.status.id
        statements: list[Statement] = [
            *((f"DELETE FROM {table} WHERE job = ?", (job_id,)) for table in ("steps", "notes")),
            *(("REPLACE INTO steps VALUES (?, ?, ?, ?)", (job_id, *row)) for row in steps),
            *(_note_statement(job_id, *each) for each in enumerate(job.notes)),
        ]
        await self._write([*statements, _enqueue_statement(job)], True)

    async def rewind(self, job_id: str, step: int) -> tuple[int, int]:
        """Delete the notes, and the steps after `step`. Return the steps and tokens left."""
        steps = "DELETE FROM steps WHERE job = ? AND step > ?", (job_id, step)
        notes = "DELETE FROM notes WHERE job = ?", (job_id,)
        await self._write([steps, notes])
        return await self._post(lambda: self._count(job_id))

    async def delete(self, job_id: str, forgotten: Iterable[str]) -> None:
        """Mark a job as deleted, and drop the records of the `forgotten` ones.

        Every ID is kept, so that absent nodes can later delete that job's checkpoints.
        """
        self.deleted.add(job_id)
        drops = (
            "DELETE FROM jobs WHERE id = ?",
            "DELETE FROM steps WHERE job = ?",
            "DELETE FROM notes WHERE job = ?",
        )
        statements: list[Statement] = [(drop, (each,)) for each in forgotten for drop in drops]
        await self._write([*statements, ("REPLACE INTO deleted VALUES (?)", (job_id,))], True)

    async def close(self) -> None:
        await self._post(self._db.close)

    def _prepare(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise NewerFormatError(self._path, version)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        if not version:
            self._db.executescript(_SCHEMA)
        if version == 1:
            self._migrate_from_1()
        if version in (1, 2):
            add_time = "ALTER TABLE notes ADD COLUMN time REAL NOT NULL DEFAULT 0"
            self._db.executescript(f"BEGIN; {add_time}; PRAGMA user_version = 3; COMMIT;")

    def _migrate_from_1(self) -> None:
        """Give started jobs version 1's defaults: held-out rows, one epoch, an unscaled rate."""
        with self._db as db:
            for job_id, text in db.execute("SELECT id, totals FROM jobs").fetchall():
                if (totals := from_json(Totals, text)).steps_run:
                    totals.recipe = Recipe(holds_out=True, epochs=1, rate_factor=1)
                    db.execute("UPDATE jobs SET totals = ? WHERE id = ?", (to_json(totals), job_id))
            db.execute("PRAGMA user_version = 2")

    def _read_jobs(self) -> list[StoredJob]:
        jobs, db = [], self._db
        for job_id, request, status, text in db.execute(
            "SELECT id, request, status, totals FROM jobs ORDER BY turn"
        ):
            totals = from_json(Totals, text)
            totals.steps, totals.tokens = self._count(job_id)
            rows = db.execute(
                "SELECT text, time FROM notes WHERE job = ? ORDER BY number", (job_id,)
            )
            parsed = from_json(JobRequest, request), from_json(JobStatus, status)
            jobs.append(StoredJob(*parsed, totals, list(map(Note._make, rows))))
        return jobs

    def _count(self, job_id: str) -> tuple[int, int]:
        query = "SELECT COUNT(*), COALESCE(SUM(tokens), 0) FROM steps WHERE job = ?"
        steps, tokens = self._db.execute(query, (job_id,)).fetchone()
        return steps, tokens

    def _write(
        self, statements: Sequence[Statement], durably: bool = False
    ) -> asyncio.Future[None]:
        def write() -> None:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
            with self._db:
                for statement in statements:
                    self._db.execute(*statement)

        return self._post(write)

    def _post(self, work: Callable[[], T]) -> asyncio.Future[T]:
        def explained() -> T:
            try:
                return work()
            except sqlite3.Error as error:
                raise HecopipeError(f"cannot use {self._path}: {describe(error)}") from None

        return asyncio.get_running_loop().run_in_executor(self._thread, explained)


def _enqueue_statement(job: StoredJob) -> Statement:
    fields = job.status.id, *map(to_json, (job.request, job.status, job.totals))
    last = "(SELECT 1 + COALESCE(MAX(turn), 0) FROM jobs)"
    return f"REPLACE INTO jobs VALUES (?, {last}, ?, ?, ?)", fields


def _note_statement(job_id: str, number: int, note: Note) -> Statement:
    fields = job_id, number, note.text.encode(errors="replace").decode(), note.time
    return "REPLACE INTO notes VALUES (?, ?, ?, ?)", fields


def _lock(state: Path) -> None:
    """Lock the state folder against other schedulers until this process ends."""
    descriptor, give_up_at = os.open(state, os.O_RDONLY), time.monotonic() + _LOCK_WAIT_S
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > give_up_at:
                raise InputError(f"another scheduler uses {state}: give another --state") from None
            time.sleep(0.1)
