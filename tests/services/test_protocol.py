"""The services as another program sees them, through the generated stubs alone."""

import hashlib
import json
import signal

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from hecopipe.v1 import common_pb2, scheduler_pb2, scheduler_pb2_grpc
from support.cluster import Cluster, hecopipe, is_serving, wait_until


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.scheduler) as channel:
        yield scheduler_pb2_grpc.SchedulerStub(channel)


def upload(stub, name, content, sha256=None):
    sha256 = sha256 or hashlib.sha256(content).hexdigest()
    file = common_pb2.FileRef(name=name, sha256=sha256, size=len(content))
    stub.UploadFile(iter([scheduler_pb2.UploadFileRequest(file=file, data=content)]))
    return file


def status_code(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name


@pytest.mark.parametrize(
    ("name", "service"), [("scheduler", "Scheduler"), ("node-0", "Stage"), ("node-0", "Worker")]
)
def test_health_and_reflection(cluster, name, service):
    address, service = cluster.addresses[name], f"hecopipe.v1.{service}"
    assert is_serving(address)
    assert is_serving(address, service)
    with grpc.insecure_channel(str(address)) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {service, "hecopipe.v1.Link", "grpc.health.v1.Health"} <= set(
            database.get_services()
        )
        assert database.FindFileContainingSymbol(service).service[0].method


def test_a_node_is_ready_only_while_it_has_a_scheduler(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_node("early")
        node = cluster.addresses["early"]
        wait_until(lambda: "waiting for it" in (tmp_path / "early.log").read_text(), "a complaint")
        for _ in range(2):
            wait_until(lambda: not is_serving(node), "the node to miss its scheduler")
            assert is_serving(node, "liveness")
            scheduler = cluster.start_scheduler()
            wait_until(lambda: is_serving(node), "the node to register")
            assert [each.info.name for each in cluster.status().nodes] == ["early"]
            scheduler.send_signal(signal.SIGTERM)
            assert scheduler.wait() == 0


def test_a_job_from_upload_to_download(stub, tiny_gpt2, text_file):
    files = [upload(stub, path.name, path.read_bytes()) for path in tiny_gpt2.iterdir()]
    request = scheduler_pb2.SubmitJobRequest(
        model={"name": "tiny", "files": files},
        data=upload(stub, "text", text_file.read_bytes()),
        spec={"steps": 3},
    )
    job_id = stub.SubmitJob(request).job_id
    updates = list(stub.WatchJob(scheduler_pb2.WatchJobRequest(job_id=job_id)))
    assert updates[-1].job.state == scheduler_pb2.JOB_STATE_DONE
    assert [step.step for update in updates for step in update.steps] == [1, 2, 3]
    (again,) = stub.WatchJob(scheduler_pb2.WatchJobRequest(job_id=job_id, known_steps=2))
    assert [step.step for step in again.steps] == [3]

    def download(name, offset=0):
        request = scheduler_pb2.DownloadFileRequest(job_id=job_id, name=name, offset=offset)
        return b"".join(piece.data for piece in stub.DownloadFile(request))

    assert json.loads(download("summary.json"))["steps"] == 3
    assert download("summary.json", 10) == download("summary.json")[10:]
    assert status_code(lambda: download("../train.tokens")) == "NOT_FOUND"
    stub.DeleteJob(scheduler_pb2.DeleteJobRequest(job_id=job_id))
    assert status_code(lambda: download("summary.json")) == "NOT_FOUND"


def test_bad_requests_get_the_documented_codes(stub):
    assert status_code(lambda: upload(stub, "x", b"content", "0" * 64)) == "DATA_LOSS"
    assert status_code(lambda: upload(stub, "x", b"content", "../x")) == "INVALID_ARGUMENT"
    absent = {"name": "x", "sha256": "0" * 64, "size": 7}
    for request in ({}, {"model": {"name": "m"}, "data": absent}):
        submit = scheduler_pb2.SubmitJobRequest(**request)
        assert status_code(lambda submit=submit: stub.SubmitJob(submit)) == "INVALID_ARGUMENT"


def test_a_second_live_node_cannot_take_a_name(stub):
    request = scheduler_pb2.HeartbeatRequest(node={"name": "node-0", "address": "127.0.0.1:1"})
    assert status_code(lambda: stub.Heartbeat(request)) == "INVALID_ARGUMENT"


def test_status(cluster):
    table = hecopipe("status", "--scheduler", cluster.scheduler).stdout.splitlines()
    assert table[1].split()[:2] == ["node-0", str(cluster.addresses["node-0"])]
    nodes = json.loads(hecopipe("status", "--scheduler", cluster.scheduler, "--json").stdout)[
        "nodes"
    ]
    assert [(node["name"], node["state"]) for node in nodes] == [
        (f"node-{i}", "idle") for i in range(4)
    ]
