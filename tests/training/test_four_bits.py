"""Frozen weights in 4 bits: ours, and those of bitsandbytes' checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hecopipe.core.errors import InputError
from hecopipe.data.rows import TokenSequence
from hecopipe.model.compact import Compact, stored_bytes
from hecopipe.model.config import parse_config
from hecopipe.model.layers import LayerFiles
from hecopipe.model.loading import load_segments
from hecopipe.model.quantization import quantize
from hecopipe.model.structure import find_structure, tiny_model
from hecopipe.schema.plan import Plan, Segment
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import link_folder
from hecopipe.storage.weight_files import stored_tensors, write_index
from support.models import assert_same_weights, load, write_model
from support.reference import train_reference
from support.wired import WiredPipeline

CPU = torch.device("cpu")
SAMPLES = Path(__file__).with_name("bitsandbytes")
TOKENS = torch.randint(256, (2, 4, 11), generator=torch.Generator().manual_seed(0))
BATCHES = [[TokenSequence(row[:-1], row[1:]) for row in batch] for batch in TOKENS.tolist()]


def parts(folder):
    config = parse_config((folder / "config.json").read_text())
    return config, find_structure(tiny_model(config))


def widened(model):
    named = model.state_dict().items()
    return {name: each.widened() if isinstance(each, Compact) else each for name, each in named}


def write_widened(folder, frozen, out):
    """Write a plain model that has the values that the stages compute with."""
    config, structure = parts(folder)
    whole = Plan.whole(structure.blocks).segments
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    values = widened(load_segments(folder, config, structure, whole, CPU, frozen))
    model.load_state_dict(values)
    model.save_pretrained(out)
    return out


def test_a_weight_takes_under_point_six_bytes_and_less_error_than_nf4(device):
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    weight[3], weight[5, 7] = 0, -300
    compact = Compact(quantize(weight, "int4", device))
    error = compact.widened().cpu() - weight
    assert stored_bytes(compact) < 0.6 * weight.numel()
    assert error[6:].std() < 0.085  # NF4 in blocks of 64 has 0.092
    assert not error[3].any()
    assert error[5, 7] == 0


@pytest.mark.parametrize(
    "architecture", ["gpt2", "llama", "mixtral", pytest.param("qwen3_5", marks=pytest.mark.slow)]
)
def test_stages_train_as_one_process_does_on_the_rounded_weights(architecture, tmp_path, device):
    folder = write_model(tmp_path / "base", architecture, torch.bfloat16)
    spec = TrainSpec(frozen="int4", codec="fp32", lr=1e-2)
    if architecture == "qwen3_5":  # the reference would lack its vision weights
        exact = WiredPipeline(folder, TrainSpec(codec="fp32", lr=1e-2), [2, 2]).train(BATCHES)
        expected = pytest.approx(exact, abs=0.01)
    else:
        rounded = write_widened(folder, "int4", tmp_path / "rounded")
        expected = pytest.approx(train_reference(rounded, spec, BATCHES)[0], abs=2e-5)
    assert WiredPipeline(folder, spec, [2, 2], device=device).train(BATCHES) == expected


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["int8", "int4"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2_moe", "gemma3", "qwen3_5"])
def test_layers_cross_the_network_quantized_and_arrive_the_same(architecture, frozen, tmp_path):
    folder = write_model(tmp_path / "base", architecture)
    config, structure = parts(folder)
    layers, sent_bytes = LayerFiles(folder, config, structure, tmp_path / "layers"), {}
    for segment in (Segment("a", 0, 2, embeds=True), Segment("b", 2, 4, head=True)):
        files = layers.of([segment], frozen)
        own = link_folder(tmp_path / segment.node, {f.name: layers.folder / f.name for f in files})
        write_index(own)
        sent_bytes |= {each.name: each.size for each in stored_tensors(own)}
        got, expected = (
            widened(load_segments(each, config, structure, [segment], CPU, frozen))
            for each in (own, folder)
        )
        torch.testing.assert_close(got, expected, atol=0, rtol=0)
    text = (each for each in stored_tensors(folder) if structure.is_text(each.name))
    assert sum(sent_bytes.values()) < {"int8": 0.35, "int4": 0.25}[frozen] * sum(
        t.size for t in text
    )


@pytest.mark.parametrize("name", ["nf4-nested", "fp4"])
def test_a_bitsandbytes_checkpoint_trains_and_is_exported_unquantized(name, tmp_path, device):
    rounded = write_widened(SAMPLES / name, "int4", tmp_path / "rounded")
    ours, theirs = load(rounded).state_dict(), load_file(SAMPLES / name / "expected.safetensors")
    assert len(theirs) == 7
    torch.testing.assert_close({key: ours[key].bfloat16() for key in theirs}, theirs)

    spec = TrainSpec(frozen="int4", codec="fp32", lr=1e-3)
    pipeline = WiredPipeline(SAMPLES / name, spec, [1, 1], device=device)
    losses, expected = train_reference(rounded, spec, BATCHES)
    assert pipeline.train(BATCHES) == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(pipeline.export(tmp_path)), expected, tolerance=1e-4)


def test_a_damaged_bitsandbytes_weight_is_named(tmp_path):
    folder = shutil.copytree(SAMPLES / "fp4", tmp_path / "model")
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight.absmax"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"4-bit model\.layers\.1\.mlp\.up_proj\.weight cannot"):
        WiredPipeline(folder, TrainSpec(), [1, 1])


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
    ],
)
def test_another_quantized_form_is_refused_with_the_way_out(settings, method):
    with pytest.raises(InputError, match=f"quantized by {method}: .* --frozen int4"):
        parse_config(json.dumps({"model_type": "llama", "quantization_config": settings}))
