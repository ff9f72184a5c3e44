import json
import shutil

from hecopipe.client.run_folder import RunFolder, RunRecord
from hecopipe.client.tuned import Tuned
from hecopipe.scheduler.workloads import model_source
from hecopipe.storage.files import FileStore
from hecopipe.storage.model_files import ModelRef

BASE = ModelRef("someone/tiny", "a" * 40)


def test_a_cached_model_is_here_only_with_its_weights(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    store = FileStore(tmp_path / "files")
    assert not model_source.is_here(BASE, store)
    (snapshot := tmp_path / "models--someone--tiny/snapshots" / BASE.revision).mkdir(parents=True)
    shutil.copy(tiny_gpt2 / "config.json", snapshot)
    assert not model_source.is_here(BASE, store)
    shutil.copy(tiny_gpt2 / "model.safetensors", snapshot)
    assert model_source.is_here(BASE, store)


def test_a_run_fetched_from_elsewhere_names_its_base(tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_record(RunRecord("job", is_complete=True))
    folder.close()
    config = {"base_model_name_or_path": BASE.name, "revision": BASE.revision, "r": 8}
    for name in (
        "adapter/adapter_config.json",
        "adapter/adapter_model.safetensors",
        "model/a.json",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
    assert Tuned.find(tmp_path).base == BASE
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config | {"revision": None}))
    assert Tuned.find(tmp_path) is None
