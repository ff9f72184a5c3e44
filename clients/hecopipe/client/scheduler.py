"""A blocking client of hecopipe.v1.Scheduler."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain, count, repeat
from pathlib import Path
from typing import TypeVar

import grpc

from hecopipe.core.errors import HecopipeError, InputError, describe
from hecopipe.rpc import retry
from hecopipe.rpc.address import Address
from hecopipe.rpc.channel import hints_at_certs, open_blocking_channel
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.rpc.errors import NotFoundError, error_from_status
from hecopipe.schema.forecast import Forecast, PathCheck
from hecopipe.schema.request import JobRequest
from hecopipe.schema.spec import TrainSpec
from hecopipe.schema.status import ClusterStatus, JobStatus, JobUpdate
from hecopipe.storage.files import PIECE_BYTES, FileRef, ResumableFile
from hecopipe.v1 import scheduler_pb2 as pb
from hecopipe.v1 import scheduler_pb2_grpc

T = TypeVar("T")

_ANSWER_TIMEOUT_S = 5.0
_BRIEFLY_S = 10.0  # for calls that a user waits on
# A scheduler that has started empty knows a job once a node with its record has registered.
_TAKEOVER_S = 600.0
_WARN_AFTER_S = 3.0
# A broken upload holds its file until the scheduler notices, which takes up to 40 s.
_BUSY_TRIES = 60


class SchedulerClient:
    """Call the scheduler. Calls are idempotent, and are retried while the connection is broken.
    Between tries, `check` raises if retrying is hopeless, and `say` informs the user."""

    def __init__(
        self,
        address: Address,
        check: Callable[[], None] = lambda: None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._address, self._check, self._say = address, check, say
        self._channels = [open_blocking_channel(address)]
        self.breaks = 0  # how often a call's connection has broken
        self.patience_s = math.inf  # for a scheduler that does not answer

    @property
    def channel(self) -> grpc.Channel:
        """The channel to where the scheduler is now. Calls on earlier ones end by themselves."""
        if (known := self._address).relocate:
            with suppress(HecopipeError):
                if (now := known.relocate()) != known or now.certs != known.certs:
                    self._address = now
                    self._channels.append(open_blocking_channel(now))
        return self._channels[-1]

    @property
    def _stub(self) -> scheduler_pb2_grpc.SchedulerStub:
        return scheduler_pb2_grpc.SchedulerStub(self.channel)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def status(self) -> ClusterStatus:
        try:
            response = self._stub.GetStatus(pb.GetStatusRequest(), timeout=_ANSWER_TIMEOUT_S)
        except grpc.RpcError as error:
            if self._address.relocate:
                raise InputError(
                    f"the cluster's scheduler does not answer at {self._address}, or does not "
                    "accept this device: see `hecopipe members`. If its device is gone, `hecopipe "
                    "start` takes over"
                ) from None
            if hints_at_certs(error):
                raise InputError(
                    f"{self._address} does not accept this connection: give this command the same "
                    "--certs as the scheduler, or none if it has none"
                ) from None
            raise InputError(
                f"no scheduler answers at {self._address}: start one with `hecopipe scheduler`, "
                "or correct --scheduler"
            ) from None
        return from_message(ClusterStatus, response)

    def job(self, job_id: str) -> JobStatus:
        for job in (job for job in self.status().jobs if job.id == job_id):
            return job
        raise NotFoundError(f"the scheduler knows no job {job_id!r}: see `hecopipe jobs`")

    def upload(self, files: Mapping[FileRef, Path], on_bytes: Callable[[int, int], None]) -> None:
        """Upload the files that the scheduler lacks. `on_bytes` gets the bytes sent and in all."""
        missing = self._call(lambda: self._missing(list(files)))
        total, sent = sum(file.size for file in missing), 0
        unreadable: list[OSError] = []  # gRPC would only say that an iterator failed

        def pieces(file: FileRef, offset: int) -> Iterator[pb.UploadFileRequest]:
            yield pb.UploadFileRequest(file=to_fields(file), offset=offset)
            try:
                with files[file].open("rb") as source:
                    source.seek(offset)
                    while data := source.read(PIECE_BYTES):
                        yield pb.UploadFileRequest(data=data)
                        on_bytes(sent + source.tell(), total)
            except OSError as error:
                unreadable.append(error)

        def send(file: FileRef) -> None:
            for tries in count():
                if (offset := self._missing([file]).get(file)) is None:
                    return
                try:
                    self._stub.UploadFile(pieces(file, offset if tries < _BUSY_TRIES else 0))
                    return
                except grpc.RpcError as error:
                    if unreadable:
                        raise InputError(f"cannot upload: {describe(unreadable[0])}") from None
                    if error.code() != grpc.StatusCode.ABORTED:
                        raise
                time.sleep(1)

        for file in missing:
            self._call(partial(send, file))
            sent += file.size

    def _missing(self, files: list[FileRef]) -> dict[FileRef, int]:
        """Return the files that the scheduler lacks, each with the bytes that it has of it."""
        found = self._stub.FindMissingFiles(pb.FindMissingFilesRequest(files=to_fields(files)))
        missing = (from_message(FileRef, file) for file in found.files)
        return dict(zip(missing, chain(found.received, repeat(0)), strict=False))

    def submit(self, job_id: str, job: JobRequest) -> None:
        request = pb.SubmitJobRequest(job_id=job_id, **to_fields(job))
        self._call(lambda: self._stub.SubmitJob(request))

    def resume(self, job_id: str, job: JobRequest) -> None:
        request = pb.ResumeJobRequest(job_id=job_id, **to_fields(job))
        self._call(lambda: self._stub.ResumeJob(request))

    def watch(
        self, job_id: str, known_steps: int, known_notes: int, *, was_lost: bool = False
    ) -> Iterator[JobUpdate]:
        """Yield each step and note after the known ones exactly once, until the job ends.

        If the connection breaks or `was_lost`, the job may be unknown for a while."""
        request = pb.WatchJobRequest(
            job_id=job_id, known_steps=known_steps, known_notes=known_notes
        )
        for response in self._retrying(
            lambda: self._stub.WatchJob(request), awaits_takeover=True, was_lost=was_lost
        ):
            request.known_steps = response.steps[-1].step if response.steps else request.known_steps
            request.known_notes += len(response.notes)
            yield from_message(JobUpdate, response)

    def poll(self, job_id: str, known_steps: int, known_notes: int) -> JobUpdate:
        """Return the next update with its history, without waiting. The job may be deleted."""
        request = pb.WatchJobRequest(
            job_id=job_id, known_steps=known_steps, known_notes=known_notes, with_history=True
        )
        stream = self._stub.WatchJob(request, timeout=_ANSWER_TIMEOUT_S)
        try:
            return from_message(JobUpdate, next(stream))
        except grpc.RpcError as error:
            raise error_from_status(error) from None
        finally:
            stream.cancel()

    def download(
        self, job_id: str, file: FileRef, path: Path, on_bytes: Callable[[int], None]
    ) -> None:
        """Download a result to `path`, going on from what an earlier try has left beside it."""
        with closing(ResumableFile(file, path)) as arriving:
            request = pb.DownloadFileRequest(
                job_id=job_id, name=file.name, offset=arriving.received
            )
            for response in self._retrying(lambda: self._stub.DownloadFile(request)):
                arriving.write(request.offset, response.data)
                request.offset = arriving.received
                on_bytes(arriving.received)
            arriving.finish()

    def merge(self, job_id: str) -> JobStatus:
        """Have the scheduler merge a job's adapter, and return the job with its new results."""
        self._call(lambda: self._stub.MergeResults(pb.MergeResultsRequest(job_id=job_id)))
        return self.job(job_id)

    def stop(self, job_id: str) -> None:
        """Stop a job, and wait until its checkpoint is saved."""
        self._call(lambda: self._stub.StopJob(pb.StopJobRequest(job_id=job_id)), _BRIEFLY_S)

    def delete(self, job_id: str) -> None:
        self._call(lambda: self._stub.DeleteJob(pb.DeleteJobRequest(job_id=job_id)), _BRIEFLY_S)

    def discard(self, job_id: str) -> None:
        """Stop and delete a job, ignoring errors."""
        with suppress(HecopipeError):
            self.stop(job_id)
            self.delete(job_id)

    def plan(self, model: str, config_json: str, spec: TrainSpec) -> Forecast:
        request = pb.PlanJobRequest(model=model, config_json=config_json, spec=to_fields(spec))
        return from_message(Forecast, self._call(lambda: self._stub.PlanJob(request), _BRIEFLY_S))

    def check_paths(self) -> tuple[list[PathCheck], dict[str, str]]:
        found = self._call(lambda: self._stub.CheckPaths(pb.CheckPathsRequest()), _BRIEFLY_S)
        return [from_message(PathCheck, each) for each in found.checks], dict(found.versions)

    def _call(self, call: Callable[[], T], retry_s: float = math.inf) -> T:
        return next(self._retrying(lambda: iter([call()]), retry_s))

    def _retrying(
        self,
        call: Callable[[], Iterator[T]],
        retry_s: float = math.inf,
        *,
        awaits_takeover: bool = False,
        was_lost: bool = False,
    ) -> Iterator[T]:
        """Yield a stream's messages, repeating the call whenever the connection breaks."""
        budget, has_warned = retry.RetryBudget(min(retry_s, self.patience_s)), False
        broken_at = time.monotonic() if was_lost else -math.inf
        while True:
            try:
                for message in call():
                    budget.on_answer()
                    has_warned, broken_at = False, -math.inf
                    yield message
                return
            except grpc.RpcError as error:
                is_unknown = error.code() == grpc.StatusCode.NOT_FOUND and awaits_takeover
                if retry.is_broken(error):
                    broken_at, self.breaks = time.monotonic(), self.breaks + 1
                elif not (is_unknown and time.monotonic() < broken_at + _TAKEOVER_S):
                    raise error_from_status(error) from None
            if not budget.allows_another_try():
                raise HecopipeError(
                    f"lost the scheduler at {self._address}; it keeps its jobs: see `hecopipe jobs`"
                )
            if budget.broken_s > _WARN_AFTER_S and not has_warned:
                self._say(f"the scheduler at {self._address} does not answer; still trying")
                has_warned = True
            time.sleep(retry.PAUSE_S)
            self._check()
