"""Past a limit comes a refusal, and the service lives on."""

import os
import subprocess
import sys
from contextlib import closing

import grpc
import pytest

from hecopipe.client.scheduler import SchedulerClient
from hecopipe.core.errors import InputError, LimitError
from hecopipe.scheduler.server.job_queue import MAX_UNFINISHED
from hecopipe.scheduler.server.service import MAX_STREAMS
from hecopipe.schema.request import JobRequest, new_job_id
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef, list_model_files
from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc, stage_pb2, stage_pb2_grpc
from support.cluster import Cluster, is_serving, wait_until


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name, caught.value.details()


def test_jobs_streams_messages_and_uploads(tiny_gpt2, text_file, tmp_path):
    data = FileRef.of(text_file)
    request = JobRequest(ModelRef("tiny", files=list_model_files(tiny_gpt2, "tiny")), data)
    with Cluster(tmp_path) as cluster, grpc.insecure_channel(cluster.scheduler) as channel:
        cluster.start_scheduler(f"--model-dir={tiny_gpt2}", f"--model-dir={text_file.parent}")
        with closing(SchedulerClient(cluster.addresses["scheduler"])) as client:
            for _ in range(MAX_UNFINISHED):
                client.submit(job := new_job_id(), request)
            client.submit(job, request)  # a repeat is no further job
            with pytest.raises(LimitError, match="64 jobs are waiting"):
                client.submit(new_job_id(), request)

        stub = scheduler_pb2_grpc.SchedulerStub(channel)
        watch = scheduler_pb2.WatchJobRequest(job_id=job)
        streams = [stub.WatchJob(watch) for _ in range(MAX_STREAMS)]
        assert all(next(stream).job.id == job for stream in streams)
        assert refusal(lambda: next(stub.WatchJob(watch)))[0] == "RESOURCE_EXHAUSTED"
        for stream in streams:
            stream.cancel()

        def upload(size, content):
            file = {"name": "x", "sha256": "0" * 64, "size": size}
            piece = scheduler_pb2.UploadFileRequest(file=file, data=content)
            return refusal(lambda: stub.UploadFile(iter([piece])))

        wait_until(lambda: "the disk is full" in upload(1 << 60, b"")[1], "the streams to end")
        assert upload(5 << 20, bytes(5 << 20))[0] == "RESOURCE_EXHAUSTED"
        assert next(stub.WatchJob(watch)).job.id == job
        assert is_serving(cluster.scheduler)


def test_an_old_epoch_changes_nothing(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_node("a")  # with no scheduler, which would end these epochs
        wait_until(lambda: "waiting for it" in (tmp_path / "a.log").read_text(), "the node")
        with grpc.insecure_channel(str(cluster.addresses["a"])) as channel:
            stub = stage_pb2_grpc.StageStub(channel)
            stub.Open(stage_pb2.OpenRequest(epoch=8))
            assert refusal(lambda: stub.Open(stage_pb2.OpenRequest(epoch=7)))[0] == "ABORTED"
            assert refusal(lambda: stub.Load(stage_pb2.LoadRequest(epoch=7)))[0] == "ABORTED"
            stub.Close(stage_pb2.CloseRequest(epoch=7))
            stub.SendParts(stage_pb2.SendPartsRequest(epoch=8))  # it is still open


def test_a_service_keeps_downloads_in_its_state(tmp_path):
    report = "from hecopipe.model.library import keep_downloads_in as keep; import os, pathlib; "
    report += "keep(pathlib.Path('state')); print(os.environ.get('HF_HUB_CACHE'))"
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGINGFACE_"))}
    for environment, expected in ((plain, "state/models"), (plain | {"HF_HOME": "given"}, "None")):
        printed = subprocess.check_output(
            [sys.executable, "-c", report], env=environment, text=True
        )
        assert printed.strip() == expected


def test_an_upload_names_the_file_that_it_cannot_read(cluster, tmp_path):
    (path := tmp_path / "gone.txt").write_text("soon")
    files = {FileRef.of(path): path}
    path.unlink()
    with (
        closing(SchedulerClient(cluster.addresses["scheduler"])) as client,
        pytest.raises(InputError, match=r"No such file .*gone\.txt"),
    ):
        client.upload(files, lambda *_: None)


def test_a_long_error_keeps_its_kind_and_its_first_words(cluster):
    with grpc.insecure_channel(cluster.scheduler) as channel:
        stub = scheduler_pb2_grpc.SchedulerStub(channel)
        request = scheduler_pb2.HeartbeatRequest(node={"name": "x", "address": "я" * 20_000})
        code, details = refusal(lambda: stub.Heartbeat(request))
    assert (code, details[:4]) == ("INVALID_ARGUMENT", "'яяя")
