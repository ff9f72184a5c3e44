"""How a job's files travel: only the adapter comes home, and broken transfers go on."""

import os
import shutil
import time
from contextlib import closing

import grpc
import pytest
import torch

from hecopipe import client
from hecopipe.client.scheduler import SchedulerClient
from hecopipe.storage.files import PIECE_BYTES, FileRef, FileStore
from hecopipe.v1 import scheduler_pb2, scheduler_pb2_grpc
from support.cluster import wait_until
from support.models import assert_same_weights, greedy, load, write_model


@pytest.fixture
def downloads(monkeypatch):
    """The bytes of each result that this process downloads."""
    sizes, download = {}, SchedulerClient.download

    def counted(self, job_id, file, path, on_bytes):
        sizes[file.name] = file.size
        download(self, job_id, file, path, on_bytes)

    monkeypatch.setattr(SchedulerClient, "download", counted)
    return sizes


def test_a_multimodal_model_is_merged_where_its_base_is(cluster, text_file, tmp_path, downloads):
    base = write_model(tmp_path / "base", "qwen3_5", shard_size="40KB")
    (base / "preprocessor_config.json").write_text('{"patch_size": 4}')
    before = load(base)
    with client.connect(cluster.scheduler) as connected:
        options = {"steps": 3, "seq_len": 16, "stages": 2, "lr": 0.01, "frozen": "int4"}
        job = connected.submit(base, text_file, **options)
        job.fetch(tmp_path / "here")
        assert sum(downloads.values()) < 2 * downloads["adapter/adapter_model.safetensors"]
        assert not any(name.startswith("model/model") for name in downloads)
        model = connected.load(tmp_path / "here", stages=2)
        tokens = [token.id for token in model.stream([5, 6, 7], max_new_tokens=4)]
        model.unload()

        shutil.rmtree(base)  # as on another machine
        job.fetch(tmp_path / "elsewhere")
        job.delete()
    assert any(name.startswith("model/model") for name in downloads)
    tuned = load(tmp_path / "here/model")
    assert_same_weights(load(tmp_path / "elsewhere/model"), tuned, tolerance=0)
    assert_same_weights(tuned.model.visual, before.model.visual, tolerance=0)
    assert not torch.equal(*(m.get_decoder().layers[0].mlp.up_proj.weight for m in (tuned, before)))
    assert (tmp_path / "here/model/preprocessor_config.json").exists()
    assert tokens == greedy(tmp_path / "here/model", [5, 6, 7], 4)


def test_a_broken_download_goes_on_in_the_next_run(cluster, tiny_gpt2, text_file, tmp_path):
    with (
        client.connect(cluster.scheduler) as connected,
        closing(SchedulerClient(cluster.addresses["scheduler"])) as scheduler,
    ):
        job = connected.submit(tiny_gpt2, text_file, steps=1, seq_len=16, stages=1, lora_rank=256)
        list(job.watch())
        file, seen = max(job.status().results, key=lambda each: each.size), []

        def break_off(_):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            scheduler.download(job.id, file, tmp_path / "adapter", break_off)
        scheduler.download(job.id, file, tmp_path / "adapter", seen.append)
        job.delete()
    assert seen[0] == 2 * PIECE_BYTES
    assert [file.matches(path) for path in tmp_path.iterdir()] == [True]


def test_a_broken_upload_goes_on_from_where_it_stopped(cluster, tmp_path):
    (path := tmp_path / "large").write_bytes(content := os.urandom(3 * PIECE_BYTES))
    file, seen = FileRef.of(path), []
    with closing(SchedulerClient(cluster.addresses["scheduler"])) as scheduler:
        first = scheduler_pb2.UploadFileRequest(file=vars(file), data=content[:PIECE_BYTES])

        def breaking():
            yield first
            wait_until(lambda: scheduler._missing([file])[file], "the first piece")
            raise ConnectionError

        with pytest.raises(grpc.RpcError):
            scheduler_pb2_grpc.SchedulerStub(scheduler.channel).UploadFile(breaking())
        scheduler.upload({file: path}, lambda sent, _: seen.append(sent))
    assert min(seen) == 2 * PIECE_BYTES
    assert file.matches(cluster.folder / "scheduler/files" / file.sha256)


def test_files_are_cleared_only_once_they_are_old_and_unwanted(tmp_path):
    store, month_ago = FileStore(tmp_path), time.time() - 30 * 86_400
    unused, wanted, found, new = files = [FileRef("f", digit * 64, 0) for digit in "0123"]
    for file in files:
        store.path(file).touch()
        if file is not new:
            os.utime(store.path(file), (month_ago, month_ago))
    store.find(found)
    store.clear_unused(time.time(), [wanted])
    assert [file for file in files if not store.find(file)] == [unused]
