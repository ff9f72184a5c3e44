"""Who gets in, on services of our own."""

import json
import shutil
import stat
from contextlib import ExitStack, closing

import grpc
import psutil
import pytest
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hecopipe.bench.runs import read_metrics, read_summary
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.client.service import Service
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Trust
from hecopipe.rpc.certs import read_certs, write_certs
from support.cluster import Cluster, assert_refused, hecopipe, start_hecopipe, wait_until


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    assert hecopipe("certs", folder / "ours").returncode == 0
    write_certs(folder / "foreign")
    return folder / "ours", folder / "foreign"


@pytest.fixture(scope="module")
def closed(tmp_path_factory, folders):
    with Cluster(tmp_path_factory.mktemp("closed")) as cluster:
        cluster.start_scheduler(f"--certs={folders[0]}")
        for name in ("a", "b"):
            cluster.start_node(
                name, patch=f"import os; os.environ['HECOPIPE_CERTS'] = '{folders[0]}'"
            )
        yield cluster


def answers(address, trusted=None, shown=None):
    """To a client that trusts one folder's authority, and shows another's certificate."""
    if trusted is None:
        channel = grpc.insecure_channel(str(address))
    else:
        own = [(shown / name).read_bytes() for name in ("tls.key", "tls.crt")] if shown else []
        credentials = grpc.ssl_channel_credentials((trusted / "ca.crt").read_bytes(), *own)
        name = ("grpc.ssl_target_name_override", "hecopipe")
        channel = grpc.secure_channel(str(address), credentials, [name])
    with channel:
        try:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False
    return True


@pytest.mark.parametrize("service", ["scheduler", "a"])
def test_only_the_clusters_certificate_gets_in(closed, folders, service):
    address, (ours, foreign) = closed.addresses[service], folders
    assert not answers(address)
    assert not answers(address, ours)
    assert not answers(address, ours, foreign)
    assert not answers(address, foreign, ours)
    assert answers(address, ours, ours)


@pytest.mark.parametrize("options", ["--stages=2 --carrier=udp", "--workers=2 --carrier=grpc"])
def test_training_over_tls(closed, folders, tiny_gpt2, text_file, tmp_path, options):
    common = f"--certs={folders[0]}", "--steps=5", "--lr=1e-2"
    result = closed.train(tiny_gpt2, text_file, tmp_path, *common, *options.split())
    assert result.returncode == 0, result.stderr
    assert read_summary(tmp_path)["eval_loss"] < read_summary(tmp_path)["eval_loss_before"]


def test_the_wrong_certificates_are_named_as_the_cause(closed, cluster, folders):
    ours, foreign = (f"--certs={folder}" for folder in folders)
    result = hecopipe("status", f"--scheduler={closed.scheduler}", ours, "--json")
    assert "jobs" in json.loads(result.stdout)
    for scheduler, *options in ([closed], [closed, foreign], [cluster, ours]):
        assert_refused(
            hecopipe("status", f"--scheduler={scheduler.scheduler}", *options), "--certs"
        )


def test_a_local_run_is_closed_to_other_users(tiny_gpt2, text_file, tmp_path):
    files = f"--model={tiny_gpt2}", f"--data={text_file}", f"--out={tmp_path}"
    run = start_hecopipe("train", *files, "--stages=1", "--steps=1000000")
    try:
        wait_until(lambda: read_metrics(tmp_path), "the first step")
        ports = {
            connection.laddr.port
            for child in psutil.Process(run.pid).children()
            for connection in child.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        }
        assert len(ports) == 2
        assert not any(answers(f"127.0.0.1:{port}") for port in ports)
        for name in (".hecopipe-work", "hecopipe-state"):
            assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o700
    finally:
        run.terminate()
        run.communicate(timeout=60)


def test_certificates_hold_whatever_the_clock_says_and_are_not_replaced(folders):
    for name in ("ca.crt", "tls.crt"):
        certificate = x509.load_pem_x509_certificate((folders[0] / name).read_bytes())
        assert certificate.not_valid_before_utc.year < 1970
        assert certificate.not_valid_after_utc.year == 9999
    assert stat.S_IMODE((folders[0] / "tls.key").stat().st_mode) == 0o600
    assert_refused(hecopipe("certs", folders[0]), "already has")


def test_certificates_that_went_through_windows(closed, folders, tmp_path):
    for path in folders[0].iterdir():
        (tmp_path / path.name).write_bytes(
            b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")
        )
    with closing(
        SchedulerClient(Trust.of(tmp_path, insecure=False).parse(closed.scheduler))
    ) as client:
        assert client.status() is not None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tls.key", "foreign", "not the key"),
        ("ca.crt", b"", "not in PEM"),
        ("tls.crt", None, "cannot read"),
    ],
)
def test_a_bad_folder_is_named(folders, tmp_path, name, content, message):
    folder = shutil.copytree(folders[0], tmp_path / "copy")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes((folders[1] / name).read_bytes() if content else content)
    with pytest.raises(InputError, match=f"{name}.*{message}|{message}.*{name}"):
        read_certs(folder)


def test_any_address_is_allowed_with_certificates(folders):
    assert Trust.of(folders[0], insecure=False).parse("0.0.0.0:7470").certs


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_nodes_whose_clocks_are_wrong_train(folders, tiny_gpt2, text_file, tmp_path):
    certs = f"--certs={folders[0]}"
    with Cluster(tmp_path) as cluster, ExitStack() as stack:
        cluster.start_scheduler(certs)
        for name, clock in (("a", "1970-01-02"), ("b", "1 hour ago")):
            node = "node", certs, f"--scheduler={cluster.scheduler}", f"--state={tmp_path / name}"
            launcher = "faketime", "--exclude-monotonic", clock
            stack.callback(Service(name, node, tmp_path / f"{name}.log", launcher=launcher).stop)
        options = certs, "--stages=2", "--steps=5", "--checkpoint-seconds=0.01"
        result = cluster.train(tiny_gpt2, text_file, tmp_path / "out", *options)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.log").read_text().startswith("00:00:")
