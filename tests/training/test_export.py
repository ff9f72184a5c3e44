"""An export is the same model in transformers 4.57, which most other tools still read it as."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig

from hecopipe.core.errors import InputError
from hecopipe.model import hub
from hecopipe.model.config import parse_config
from hecopipe.model.lora import adapter_skeleton
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.schema.plan import Plan
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.model_files import read_config
from hecopipe.storage.weight_files import stored_tensors
from support import observe_model, wired
from support.chat import write_chat_model
from support.models import LIVELY, load, write_model

pytestmark = pytest.mark.slow

OLDER = Path(sys.prefix, "lib/transformers-4")
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
THETA = {"rope_type": "default", "rope_theta": 500.0}
LLAMA_3 = THETA | {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# As transformers 5 saves them, with rotary settings that are not the defaults.
TINY = {
    "llama": {"rope_parameters": LLAMA_3, "adds_start": True},
    "qwen2": {"rope_parameters": THETA, "template": None},
    "qwen3": {"rope_parameters": THETA | {"rope_type": "yarn", "factor": 2.0}},
    "mixtral": {"rope_parameters": THETA},
    "phi3": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "gpt_neox": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {
            "sliding_attention": THETA | {"rope_theta": 50.0},
            "full_attention": THETA | {"rope_type": "linear", "factor": 8.0},
        },
    },
    "gpt2": {},
}


def export(base, out):
    """Export the base with a random adapter, as a job does."""
    config, spec = parse_config(read_config(base, "m")), TrainSpec(codec="fp32")
    structure = find_structure(tiny_model(config))
    torch.manual_seed(0)
    adapters = adapter_skeleton(config, structure, spec).named_parameters()
    trained = {name: torch.randn(p.shape) / 100 for name, p in adapters if p.requires_grad}
    save_file(trained, path := out.with_suffix(".safetensors"))
    plan = Plan.whole(structure.blocks)
    wired.export(base, spec, plan, {plan.nodes[0]: path}, out.with_suffix(".run")).rename(out)
    tokenizer = Tokenizer(base, config.vocab_size)
    tokenizer.save(out, with_template=True)
    return tokenizer


def assert_alike_in_both(bases, folder):
    tokenizers = {folder / name: export(base, folder / name) for name, base in bases.items()}
    command = [sys.executable, observe_model.__file__, *map(str, tokenizers)]
    older = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(OLDER)}, capture_output=True, text=True
    )
    assert older.returncode == 0, older.stderr
    version, *seen = json.loads(older.stdout)
    assert version.startswith("4.57.")
    for (out, trained_with), then in zip(tokenizers.items(), seen, strict=True):
        now = observe_model.observe(out)
        logits = torch.tensor(then.pop("logits")), torch.tensor(now.pop("logits"))
        assert then == now, out.name
        assert (logits[0] - logits[1]).abs().max() < 1e-3, out.name
        taught = trained_with.start + trained_with.encode(observe_model.TEXT) + trained_with.end
        assert now["tokens"] == taught, out.name
        assert "chat_template" in json.loads((out / "tokenizer_config.json").read_text())


def test_tiny_models_of_many_families(tmp_path):
    bases = {
        name: write_chat_model(tmp_path / f"base-{name}", architecture=name, **LIVELY, **changes)
        for name, changes in TINY.items()
    }
    assert_alike_in_both(bases, tmp_path)


def test_published_models_keep_their_own_files(tmp_path):
    try:
        bases = {name.partition("/")[2]: hub.download(name, weights=True) for name in PUBLISHED}
    except InputError as error:
        if os.environ.get("CI") or not isinstance(error.__context__, LocalEntryNotFoundError):
            raise
        pytest.skip(str(error))
    assert_alike_in_both(bases, tmp_path)
    for name, base in bases.items():
        for file in ("tokenizer.json", "merges.txt", "generation_config.json"):
            assert (tmp_path / name / file).read_bytes() == (base / file).read_bytes()
        before, after = (json.loads(read_config(each, "m")) for each in (base, tmp_path / name))
        assert after == before | {"dtype": "float32", "torch_dtype": "float32"}


@pytest.mark.parametrize(("size", "dtype"), [(1e-4, "F32"), (3e-2, "BF16")])
def test_the_bases_dtype_is_kept_unless_it_would_round_the_change_away(tmp_path, size, dtype):
    base = write_model(tmp_path / "base", "llama", torch.bfloat16, "20KB")
    config, spec = parse_config(read_config(base, "m")), TrainSpec()
    adapters = adapter_skeleton(config, find_structure(tiny_model(config)), spec).named_parameters()
    trained = {name: size * torch.randn(p.shape) for name, p in adapters if p.requires_grad}
    save_file(trained, path := tmp_path / "trained.safetensors")
    out = wired.export(base, spec, Plan.whole(4), {"": path}, tmp_path)
    dtypes = {each.name: each.dtype for each in stored_tensors(out)}
    assert dtypes["model.layers.0.mlp.up_proj.weight"] == dtype
    assert dtypes["model.embed_tokens.weight"] == "BF16"
    assert AutoConfig.from_pretrained(out).dtype == {"F32": torch.float32}.get(
        dtype, torch.bfloat16
    )
    expected = PeftModel.from_pretrained(load(base), tmp_path / "adapter").merge_and_unload()
    if dtype == "BF16":
        expected = expected.bfloat16().float()
    torch.testing.assert_close(load(out).state_dict(), expected.state_dict(), atol=0, rtol=2**-7)
