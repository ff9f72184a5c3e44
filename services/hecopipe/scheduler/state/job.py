"""A job's request, status and progress, and the updates that its watchers get."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hecopipe.checkpoint.store import CheckpointStore
from hecopipe.core.errors import InputError
from hecopipe.core.tasks import FailureSignal
from hecopipe.data.image_files import is_packed_images
from hecopipe.scheduler.state.cadence import CheckpointCadence
from hecopipe.scheduler.state.catalog import CheckpointCatalog
from hecopipe.scheduler.state.pace import PaceWindow
from hecopipe.scheduler.state.record import Chunk, Head
from hecopipe.scheduler.state.store import JobStore, Note, StoredJob
from hecopipe.schema.request import EarlierPart, Evaluated, JobRequest
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import History, JobState, JobStatus, JobUpdate, StepMetrics, WorkAtRisk

log = logging.getLogger(__name__)

_STEPS_PER_UPDATE, _NOTES_PER_UPDATE = 2000, 500


class StopRequested(Exception):
    """The job has saved what it could, and has stopped as it was asked to."""


def check_length(steps: int | None, done: int) -> None:
    if steps and steps < done:
        cause = f"{done:,} steps are done, more than the {steps:,} asked for"
        raise InputError(f"cannot resume: {cause}")


class Job:
    """One job's state, which is stored on every change."""

    def __init__(
        self, stored: StoredJob, store: JobStore, checkpoint_store: CheckpointStore, folder: Path
    ) -> None:
        self._stored, self._store, self.totals = stored, store, stored.totals
        self.folder, self.results_folder = folder, folder / "results"
        self.catalog = CheckpointCatalog(
            stored.status.id, checkpoint_store, self.totals.best_step, self.totals.mirrored
        )
        self.cadence = CheckpointCadence(self.spec, stored.status.exposure)
        self.last_step: StepMetrics | None = None
        self.recent = PaceWindow(self.totals)
        self.should_stop = asyncio.Event()
        self.store_failure = FailureSignal()
        self.has_majority: Callable[[], bool] = lambda: True  # without which no step counts
        self.recorded_step = 0  # of the furthest checkpoint that another device has a record of
        self.is_replaced = False  # by a later record from a node
        self._changed = asyncio.Event()

    @property
    def request(self) -> JobRequest:
        return self._stored.request

    @property
    def spec(self) -> TrainSpec:
        asked = self.request.spec
        return asked if asked.has_layout else asked.model_copy(update=self.totals.layout)

    @property
    def status(self) -> JobStatus:
        return self._stored.status

    @property
    def has_trained(self) -> bool:
        return self.totals.steps_run > 0

    @property
    def notes(self) -> Sequence[Note]:
        return self._stored.notes

    def head(self) -> Head:
        return Head(self.request, self.status, self.totals, self.catalog.manifests)

    async def read_log(self, after_step: int, until_step: int, after_note: int) -> Chunk:
        """Return the next of these steps and of the notes, as many as make one message."""
        until_step = min(until_step, after_step + _STEPS_PER_UPDATE)
        steps = await self._store.step_rows(self.status.id, after_step, until_step)
        return Chunk(tuple(steps), tuple(self.notes[after_note:][:_NOTES_PER_UPDATE]))

    def on_replaced(self) -> None:
        """End the watchers' streams, so that they turn to the job that takes this one's place."""
        self.is_replaced = True
        self._changed.set()

    async def enqueue(self, request: JobRequest) -> None:
        """Queue a new job, or queue an ended one again from its furthest checkpoint."""
        stored, totals = self._stored, self.totals
        step = self.catalog.furthest_step
        totals.most_tokens = max(totals.most_tokens, totals.tokens)
        totals.steps, totals.tokens = await self._store.rewind(self.status.id, step)
        totals.evaluations = [each for each in totals.evaluations if each["step"] <= step]
        totals.crashes, totals.submissions, totals.devices = 0, totals.submissions + 1, []
        if not self.has_trained:
            totals.layout, totals.favourites, totals.recipe = {}, [], None
            totals.frozen = ""
        exposure = WorkAtRisk(step, self.catalog.backup_step(step))
        status = JobStatus(self.status.id, request.model.name, step=step, exposure=exposure)
        status = replace(
            status, steps=request.spec.steps or self.status.steps, data=request.data.name
        )
        await self._store.enqueue(StoredJob(request, status, totals, []))
        stored.request, stored.status, stored.notes = request, status, []
        self.cadence, self.store_failure = CheckpointCadence(self.spec, exposure), FailureSignal()
        self.recent = PaceWindow(totals)
        self.should_stop.clear()

    async def pin_revision(self, revision: str) -> None:
        """Store the model's commit, so that the job never resumes with another one."""
        model = replace(self.request.model, revision=revision)
        self._stored.request = replace(self.request, model=model)
        await self.flush()

    def set_layout(self, layout: dict[str, bool | int | str], nodes: Iterable[str]) -> None:
        self.totals.layout, self.totals.favourites = layout, list(nodes)
        self.cadence = CheckpointCadence(self.spec, self.status.exposure)
        self.update()

    def enter(self, state: JobState, detail: str = "", **changes: Any) -> None:
        """Set the job's state and the detail that explains it, and log them if they are new."""
        if changes or (state, detail) != (self.status.state, self.status.detail):
            self._log(detail or state.name.lower())
            self.update(state=state, detail=detail, **changes)

    def note(self, text: str) -> None:
        """Add a line to the job's notes, which its watchers print."""
        self._log(text)
        notes, note = self._stored.notes, Note(text, time.time())
        self._publish(self._store.add_note(self.status.id, len(notes), note))
        notes.append(note)

    def record(self, step: StepMetrics) -> None:
        """Count a finished step. A repeated step keeps the metrics that were first recorded."""
        totals, is_new = self.totals, step.step > self.totals.steps
        self.last_step = step
        self.recent.on_step(step.tokens, comes_in_bursts=bool(self.spec.local_steps))
        totals.steps_run, totals.last_step_at = totals.steps_run + 1, time.time()
        if is_new:
            totals.steps, totals.tokens, totals.crashes = step.step, totals.tokens + step.tokens, 0
        if is_new and step.step == 1:
            totals.first_tokens, totals.first_seconds = step.tokens, step.seconds
        self.update(step if is_new else None, step=step.step)

    async def add_unrecorded(self, tokens: Sequence[int]) -> None:
        """Count steps that a checkpoint holds and the record lacks, given each one's tokens."""
        totals, first = self.totals, self.totals.steps + 1
        await self._count_unrecorded(tokens)
        totals.steps_run += len(tokens)
        self.note(
            f"the scheduler's state is older than the job's checkpoints: steps {first:,} to "
            f"{totals.steps:,} are done, though it has no metrics of them"
        )

    async def add_earlier(self, earlier: EarlierPart, tokens: Sequence[int]) -> None:
        """Count the steps of the run that this job lengthens, given each one's tokens."""
        await self._count_unrecorded(tokens)
        totals = self.totals
        totals.evaluations = [
            {name: value for name, value in asdict(each).items() if value is not None}
            for each in earlier.evaluations
        ]
        # The new steps have to do better than the weights that they start from.
        totals.earlier_steps = totals.best_step = self.catalog.kept_step = earlier.step
        totals.earlier_s = max((each.seconds for each in earlier.evaluations), default=0.0)

    def restore_step(self, step: int) -> None:
        """Set the job's step to that of the checkpoint which is being loaded."""
        if (lost := self.totals.steps - step) > 0:
            origin = f"the checkpoint of step {step}" if step else "the start"
            self.note(f"going on from {origin}: {lost:,} step{'s' * (lost > 1)} to do again")
        elif step == self.totals.earlier_steps > 0:
            self.note(f"going on from the result of step {step}")
        elif step > self.status.step or (step and not self.status.plan):
            self.note(f"going on from the checkpoint of step {step}")
        self.recent.skip_step()
        self.cadence.checkpoint_step = step
        self.cadence.backup_step = self.catalog.backup_step(step)
        self.update(step=step)

    async def flush(self) -> None:
        await self._store.save(self._stored, durably=True)
        self.store_failure.check()

    async def watch(
        self, known_steps: int, known_notes: int, *, with_history: bool = False
    ) -> AsyncIterator[JobUpdate]:
        known_notes = min(known_notes, len(self.notes))  # a takeover loses the last few
        while not self.is_replaced:
            changed, status = self._changed, self.status
            notes = self._stored.notes[known_notes : known_notes + _NOTES_PER_UPDATE]
            steps = await self._store.steps(status.id, known_steps, _STEPS_PER_UPDATE)
            known_steps = steps[-1].step if steps else known_steps
            known_notes += len(notes)
            caught_up = len(steps) < _STEPS_PER_UPDATE and len(notes) < _NOTES_PER_UPDATE
            history = self._history(notes) if with_history else None
            yield JobUpdate(status, tuple(steps), tuple(note.text for note in notes), history)
            if caught_up and status.state.is_final:
                return
            if caught_up:
                await changed.wait()

    def update(self, metrics: StepMetrics | None = None, /, **changes: Any) -> None:
        exposure = self.cadence.work_at_risk(changes.get("step", self.status.step))
        self._stored.status = replace(self.status, exposure=exposure, **changes)
        self._publish(self._store.save(self._stored, metrics))

    def _history(self, notes: Sequence[Note]) -> History:
        totals = self.totals
        return History(
            tuple(note.time for note in notes),
            tuple(Evaluated(int(e["step"]), e["seconds"], e["loss"]) for e in totals.evaluations),
            totals.loss_name,
            totals.exported_step,
            totals.earlier_s + totals.seconds,
            totals.tokens_per_s,
            is_packed_images(self.request.data.name),
            totals.ended_at,
        )

    async def _count_unrecorded(self, tokens: Sequence[int]) -> None:
        totals = self.totals
        await self._store.add_unrecorded(self.status.id, totals.steps + 1, tokens)
        totals.steps, totals.tokens = totals.steps + len(tokens), totals.tokens + sum(tokens)
        totals.first_tokens += sum(tokens)

    def _log(self, text: str) -> None:
        log.info("job %s: %s", self.status.id, text, extra={"job": self.status.id})

    def _publish(self, written: asyncio.Future[None]) -> None:
        """Wake the watchers, and fail the job if storing this change fails."""
        written.add_done_callback(self.store_failure.set_if_failed)
        self._changed.set()
        self._changed = asyncio.Event()
