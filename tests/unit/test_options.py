import dataclasses
import inspect
from contextlib import nullcontext
from unittest.mock import ANY, MagicMock

import pytest
from typer.testing import CliRunner

from hecopipe import client
from hecopipe.cli.main import app
from hecopipe.cli.options import merge_config
from hecopipe.cli.terminal import printable
from hecopipe.cli.train import train
from hecopipe.client.options import RunOptions, overlay, parse_options
from hecopipe.core.errors import InputError
from hecopipe.rpc.address import Address
from hecopipe.rpc.convert import from_message, to_fields
from hecopipe.schema.spec import TrainSpec, parse_spec
from hecopipe.schema.status import JobState, LinkStats
from hecopipe.storage.files import FileRef
from hecopipe.v1 import common_pb2, scheduler_pb2

NO_FLAGS = dict.fromkeys(inspect.signature(train).parameters.keys() - {"context", "config"})
FILES = {"model": "m", "data": "d", "out": "o"}


def from_config(tmp_path, raw, **flags):
    (tmp_path / "job.toml").write_bytes(raw)
    return parse_options(merge_config(NO_FLAGS | FILES | flags, tmp_path / "job.toml"))[1]


def test_flags_spec_and_protocol_name_the_same_settings():
    settings = TrainSpec.model_fields.keys() | RunOptions.model_fields.keys()
    assert NO_FLAGS.keys() == settings - {
        "trained_tokens",
        "trains_experts",
    }  # the scheduler chooses those
    assert TrainSpec.model_fields.keys() == set(common_pb2.TrainSpec.DESCRIPTOR.fields_by_name)
    link_fields = {field.name for field in dataclasses.fields(LinkStats)}
    assert link_fields == set(common_pb2.LinkStats.DESCRIPTOR.fields_by_name)
    for state in JobState:
        assert scheduler_pb2.JobState.Value(f"JOB_STATE_{state.name}") == state


def test_zero_and_unset_stay_apart_in_the_protocol():
    spec = TrainSpec(lr=0.0, clip_norm=0.0, split=(2, 0))
    assert from_message(TrainSpec, common_pb2.TrainSpec(**to_fields(spec))) == spec
    assert from_message(TrainSpec, common_pb2.TrainSpec()) == TrainSpec()


def test_flags_win_over_the_file(tmp_path):
    raw = b"steps = 5\nbatch-size = 4\nseq_len = 9\nfull = true\nsplit = [2, 2]"
    spec = from_config(tmp_path, raw, epochs=2.0, batch_size=6, lora_rank=2)
    assert spec == TrainSpec(epochs=2, batch_size=6, seq_len=9, lora_rank=2, split=(2, 2))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_from_windows_reads(tmp_path, encoding):
    assert from_config(tmp_path, "# job\r\nsteps = 5\r\n".encode(encoding)).steps == 5


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"stepz = 5", "no option 'stepz'"),
        (b"steps = ", "not valid TOML"),
        (b"steps = 0", "--steps 0: should be greater"),
        (b"lr = nan", "--lr nan"),
        (b"steps = 1\nepochs = 1", "not both"),
        (b"full = true\nlora_rank = 4", "no adapter"),
        (b"microbatches = 9", "more than the 8 rows"),
        (b"codec = 'fp16'", "'adaptive', 'fp32', 'bf16' or 'int8'"),
        (b"split = '1,x'", "--split 'x'"),
        (b"split = [2, 0, 2]", "only the first and the last"),
        (b"seq-len = 1\nseq_len = 2", "twice"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, raw, message):
    with pytest.raises(InputError, match=message):
        from_config(tmp_path, raw)


@pytest.mark.parametrize("text", ["127.0.0.1:1", "127.8.9.1:0", "localhost:80", "[::1]:7470"])
def test_loopback_needs_no_flag(text):
    assert str(Address.parse(text, insecure=False)) == text


@pytest.mark.parametrize("text", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1"])
def test_other_addresses_need_insecure(text):
    with pytest.raises(InputError, match="--insecure"):
        Address.parse(text, insecure=False)
    assert str(Address.parse(text, insecure=True)) == text


@pytest.mark.parametrize("text", ["", "host", ":1", "host:65536", "http://host:1", "::1:80"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text, insecure=True)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", ""])
def test_a_file_name_cannot_leave_its_folder(name):
    with pytest.raises(InputError, match="relative"):
        FileRef(name, "0" * 64, 1)


def test_names_cannot_steer_the_terminal():
    assert printable("é [red]\x1b[2J\n") == "é [red]\\x1b[2J\\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 4, "stragglers": 4}, "use --stragglers 3, or --workers 5"),
        ({"workers": 9, "stragglers": 3, "scheme": "gc-fr"}, "use --stragglers 2, or --workers 8"),
        (
            {"workers": 5, "scheme": "pgc-fr"},
            "use --stragglers 0, or --workers 4, or --scheme pgc-cr",
        ),
        ({"workers": 6, "batch_size": 4}, "use --batch-size 6, or --workers 4"),
        ({"workers": 2, "pipeline": True}, "give --stages and not --pipeline"),
        ({"workers": 2, "activation_bits": 2}, "send no activations"),
        ({"local_steps": "auto"}, "add --workers"),
        ({"workers": 2, "local_steps": 0}, "give auto, or a number from 1 to 999"),
        ({"workers": 2, "local_steps": 4, "scheme": "dgd"}, "leave out --scheme"),
        ({"workers": 2, "scheme": "gc-cr", "codec": "int8"}, "needs --codec fp32"),
        ({"workers": 2, "scheme": "is-gc", "copies": 3}, "use --copies 2"),
        ({"workers": 2, "scheme": "pgc"}, "'pgc-fresh'"),
        ({"stragglers": 0}, "add --workers"),
    ],
)
def test_bad_coding_parameters_name_the_nearest_valid_choice(options, message):
    with pytest.raises(InputError, match=message):
        parse_spec(options)


def test_staleness_is_a_number_or_a_word_and_belongs_to_pipelines():
    assert [parse_spec({"staleness": each}).staleness for each in (1, "0", "auto")] == [
        "1",
        "0",
        "auto",
    ]
    assert parse_spec({"staleness": 0, "workers": 3, "scheme": "dgd"}).staleness == "0"
    for options in (
        {"staleness": 2},
        {"staleness": 1, "workers": 2},
        {"staleness": 0, "workers": 3},
    ):
        with pytest.raises(InputError, match="--staleness"):
            parse_spec(options)


def test_the_default_batch_divides_among_the_workers():
    assert [parse_spec({"workers": n}).batch_size for n in (3, 4, 6, 12)] == [9, 8, 12, 12]


@pytest.mark.parametrize("name", client.__all__)
def test_every_public_name_imports(name):
    assert getattr(client, name).__name__ == name


@pytest.fixture
def cluster(monkeypatch):
    """Stand in for the cluster that a command starts or connects to."""
    cluster = MagicMock()
    cluster.plan.return_value.ways, cluster.plan.return_value.way.return_value = (), None
    for name in ("local", "connect"):
        getattr(cluster, name).return_value = nullcontext(cluster)
        monkeypatch.setattr(client, name, getattr(cluster, name))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return cluster


def invoke(command):
    CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_generate_sorts_its_flags(cluster):
    invoke(
        "generate --model m --prompt hi --system be --seed 0 --stop a --stop b --stages 2 "
        "--cache-tokens 9 --threads 1"
    )
    cluster.local.assert_called_once_with(2, model="m", threads=1)
    loading = {"stages": 2, "codec": "fp32", "frozen": "auto", "cache_tokens": 9}
    cluster.load.assert_called_once_with("m", on_progress=ANY, **loading)
    (chat,), sampling = cluster.load.return_value.stream.call_args
    assert [turn["content"] for turn in chat] == ["be", "hi"]
    assert list(sampling.pop("stop")) == ["a", "b"]
    assert sampling == {"raw": False, "max_new_tokens": 100, "seed": 0}


def test_plan_sorts_its_flags(cluster):
    invoke("plan --model m --split 1,2 --full --scheduler 127.0.0.1:1")
    cluster.connect.assert_called_once_with(
        "127.0.0.1:1", certs=None, insecure=False, state=None, paired=False
    )
    cluster.plan.assert_called_once_with("m", split="1,2", full=True)


def test_local_flags_do_not_go_with_a_scheduler(cluster):
    with pytest.raises(InputError, match="--device is for a local run"):
        invoke("generate --model m --prompt hi --device cpu --scheduler 127.0.0.1:1")


def test_a_flag_changes_only_its_own_side_of_a_layout_that_has_both():
    both = {"workers": 2, "stages": 2, "local_steps": "auto"}
    assert overlay(both, {"stages": 3}) == both | {"stages": 3}
    assert overlay(both, {"workers": 3}) == both | {"workers": 3}
    assert overlay({"workers": 2, "local_steps": "auto"}, {"workers": 2, "stages": 2}) == both
    assert overlay({"workers": 2, "local_steps": "auto"}, {"stages": 3}) == {"stages": 3}
