"""A node's copy of its scheduler's job records, in SQLite. Every method blocks on the disk."""

from __future__ import annotations

import json
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from hecopipe.core.errors import HecopipeError, RetryableError, describe
from hecopipe.storage.files import PIECE_BYTES, FileRef
from hecopipe.storage.stored import from_fields, to_json

log = logging.getLogger(__name__)

_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    job TEXT PRIMARY KEY, cluster TEXT NOT NULL, head BLOB NOT NULL, inputs TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS chunks (
    job TEXT, number INTEGER, chunk BLOB NOT NULL, PRIMARY KEY (job, number)
);
"""
_MAX_DELETED = 1024


class RecordStore:
    def __init__(self, state: Path, scope: str) -> None:
        """Each `scope` has its own records, so that none reaches a cluster with other keys."""
        self._path = state / "records" / f"{scope}.db"

    def read(self) -> list[tuple[str, str, bytes]]:
        """Return each record's job, cluster and head, oldest first."""
        with self._transaction() as db:
            return db.execute("SELECT job, cluster, head FROM records ORDER BY rowid").fetchall()

    def read_log(self, job: str, first: int) -> list[bytes]:
        query = "SELECT chunk FROM chunks WHERE job = ? AND number >= ? ORDER BY number"
        chunks, size = [], 0
        with self._transaction() as db:
            for (chunk,) in db.execute(query, (job, first)):
                chunks.append(chunk)
                if (size := size + len(chunk)) > PIECE_BYTES:
                    break
        return chunks

    def inputs(self) -> list[FileRef]:
        with self._transaction() as db:
            texts = db.execute("SELECT inputs FROM records").fetchall()
        return [file for (text,) in texts for file in from_fields(list[FileRef], json.loads(text))]

    def write(
        self,
        job: str,
        cluster: str,
        head: bytes,
        inputs: Sequence[FileRef],
        number: int,
        chunk: bytes,
    ) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM chunks WHERE job = ? AND number >= ?", (job, number))
            (count,) = db.execute("SELECT COUNT(*) FROM chunks WHERE job = ?", (job,)).fetchone()
            if count != number:
                raise RetryableError(f"this node has {count} chunks of job {job}, not {number}")
            db.execute("INSERT INTO chunks VALUES (?, ?, ?)", (job, number, chunk))
            db.execute(
                "INSERT INTO records VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT (job) DO UPDATE SET cluster = ?2, head = ?3, inputs = ?4",
                (job, cluster, head, f"[{', '.join(map(to_json, inputs))}]"),
            )

    def delete(self, job: str) -> None:
        newest = (
            f"SELECT rowid FROM records WHERE head = x'' ORDER BY rowid DESC LIMIT {_MAX_DELETED}"
        )
        with self._transaction() as db:
            db.execute("DELETE FROM chunks WHERE job = ?", (job,))
            db.execute("UPDATE records SET head = x'', inputs = '[]' WHERE job = ?", (job,))
            db.execute(f"DELETE FROM records WHERE head = x'' AND rowid NOT IN ({newest})")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path)) as db:
                db.executescript(_SCHEMA)
                with db:
                    yield db
        except sqlite3.OperationalError as error:
            raise HecopipeError(f"cannot use {self._path}: {describe(error)}") from None
        except sqlite3.DatabaseError as error:  # it is only a copy, which the scheduler sends again
            log.warning("%s is damaged (%s), and is set aside", self._path, error)
            self._path.replace(self._path.with_suffix(".damaged"))
            raise RetryableError("this node's job records were damaged") from None
