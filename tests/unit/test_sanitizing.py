"""A model's settings cannot reach beyond its folder."""

import json
import shutil

import pytest

from hecopipe.core.errors import InputError
from hecopipe.model.config import parse_config
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import ModelRef, list_model_files, usable


@pytest.fixture
def model(tiny_gpt2, tmp_path):
    return shutil.copytree(tiny_gpt2, tmp_path / "model")


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("tokenizer_config.json", "vocab"),
        ("tokenizer_config.json", "init_inputs"),
        ("special_tokens_map.json", "vocab_file"),
    ],
)
def test_a_tokenizer_reads_no_other_file(model, tmp_path, file, key):
    (private := tmp_path / "private.txt").write_text("[UNK]\n" + "\n".join("abcdefghij"))
    (model / "tokenizer.json").unlink()
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    change(model / file, **{key: [str(private)] if key == "init_inputs" else str(private)})
    with pytest.raises(InputError, match="no tokenizer"):
        Tokenizer(model, 257)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
def test_a_tokenizer_is_no_other_class(model, file):
    change(model / file, tokenizer_class="AutoModel")
    with pytest.raises(InputError, match="tokenizer_class cannot be 'AutoModel'"):
        Tokenizer(model, 257)


def test_a_configuration_names_no_kernel_and_no_weights(model):
    change(
        model / "config.json", attn_implementation="a/b", transformers_weights="adapter_model.bin"
    )
    config = parse_config((model / "config.json").read_text())
    assert config._attn_implementation is None
    assert not hasattr(config, "transformers_weights")


@pytest.mark.parametrize("shard", ["../other.safetensors", "weights.model"])
def test_an_index_names_only_the_models_own_safetensors(model, shard):
    change(model / "model.safetensors.index.json", weight_map={"w": shard})
    with pytest.raises(InputError, match="not the model's"):
        list_model_files(model, "model")


def test_only_a_models_kinds_of_file_are_used():
    names = "config.json", "adapter_config.json", "model.bin", "model.py", "a/b.json", ".c.json"
    assert [f.name for f in usable(FileRef(name, "0" * 64, 0) for name in names)] == ["config.json"]
    with pytest.raises(InputError, match="not a commit"):
        ModelRef("gpt2", "../../elsewhere")
