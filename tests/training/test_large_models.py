"""What keeps a large model's memory down, on small ones of every architecture."""

import pytest
import torch

from hecopipe.data.rows import TokenSequence
from hecopipe.model import compact, export, quantization
from hecopipe.model import device as device_module
from hecopipe.model.config import parse_config
from hecopipe.model.cost import _kept_bytes, measure_costs
from hecopipe.model.cut import CutModel
from hecopipe.model.layers import LayerFiles
from hecopipe.model.loading import load_segments
from hecopipe.model.lora import adapter_skeleton, add_lora
from hecopipe.model.structure import count_weights, find_structure, tiny_model
from hecopipe.schema.plan import Plan, Segment
from hecopipe.schema.spec import TrainSpec
from hecopipe.storage.files import link_folder
from hecopipe.storage.weight_files import stored_form, stored_tensors, write_index
from support.models import ARCHITECTURES, assert_same_weights, load, write_model
from support.reference import train_reference
from support.wired import WiredPipeline

CPU = torch.device("cpu")
TOKENS = torch.randint(256, (2, 4, 11), generator=torch.Generator().manual_seed(0))
BATCHES = [[TokenSequence(row[:-1], row[1:]) for row in batch] for batch in TOKENS.tolist()]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp(request.param), request.param, torch.bfloat16, "30KB"
    )


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(quantization, "_VALUES_AT_ONCE", 700)
    monkeypatch.setattr(export, "_SHARD_VALUES", 10_000)


def parts(folder):
    config = parse_config((folder / "config.json").read_text())
    return config, find_structure(tiny_model(config))


@pytest.mark.slow
def test_frozen_bf16_and_recomputing_change_no_result(folder, tmp_path, device):
    spec = TrainSpec(codec="fp32", lr=1e-3, frozen=stored_form(folder), recompute=True)
    pipeline = WiredPipeline(folder, spec, [1, 3, 0], device=device)
    assert (spec.frozen, pipeline.plan.recompute) == ("bf16", True)
    losses, expected = train_reference(folder, spec, BATCHES)
    assert pipeline.train(BATCHES) == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(pipeline.export(tmp_path)), expected, tolerance=1e-4)


@pytest.mark.slow
def test_a_stage_loads_from_its_own_layers_alone(folder, tmp_path):
    config, structure = parts(folder)
    layers = LayerFiles(folder, config, structure, tmp_path / "layers")
    whole_bytes = sum(each.size for each in stored_tensors(folder))
    for segment in (
        Segment("a", 0, 1, embeds=True),
        Segment("b", 1, 3),
        Segment("c", 3, 4, head=True),
    ):
        files = layers.of([segment])
        own = link_folder(tmp_path / segment.node, {f.name: layers.folder / f.name for f in files})
        link_folder(own, {"config.json": folder / "config.json"})
        write_index(own)
        assert sum(each.size for each in stored_tensors(own)) < 0.7 * whole_bytes
        got, expected = (
            load_segments(each, config, structure, [segment], CPU) for each in (own, folder)
        )
        assert_same_weights(got, expected, tolerance=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral"])
def test_eight_bits_take_a_quarter_and_stay_near(architecture, tmp_path, device):
    folder = write_model(tmp_path, architecture)
    narrow, wide = (
        WiredPipeline(folder, TrainSpec(frozen=f, codec="fp32"), [2, 2], device=device)
        for f in ("int8", "fp32")
    )
    adapters = narrow.stages["n0"].state_bytes // 3
    assert narrow.stages["n0"].executor.weight_bytes - adapters < 0.3 * (
        wide.stages["n0"].executor.weight_bytes - adapters
    )
    got, expected = narrow.logits(TOKENS[0]), wide.logits(TOKENS[0])
    assert 0 < (got - expected).norm() < 0.03 * expected.norm()
    assert narrow.train(BATCHES) == pytest.approx(wide.train(BATCHES), abs=0.01)


@pytest.mark.parametrize("form", ["bf16", "int8", "int4"])
def test_nothing_wide_is_kept_for_the_backward_pass(form):
    weight = compact.Compact(quantization.quantize(torch.randn(300, 192), form, CPU))
    inputs = torch.randn(2, 3, 192, requires_grad=True)
    for is_narrow in (False, True):
        with torch.autocast("cpu", torch.bfloat16, is_narrow):
            assert _kept_bytes(lambda: torch.nn.functional.linear(inputs, weight)) == 0
            output = torch.nn.functional.linear(inputs, weight, torch.ones(300))
        (gradient,) = torch.autograd.grad(output.sum(), inputs)
        torch.testing.assert_close(
            gradient[0, 0], weight.widened().sum(0), atol=0.3 * is_narrow + 1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("options", "bytes_a_weight"),
    [
        ({"lora_rank": 1, "frozen": "fp32"}, 2),
        ({"lora_rank": 1, "frozen": "bf16"}, 0),
        ({"full": True}, 2),
        ({"full": True, "compute": "fp32"}, 0),
    ],
)
def test_copies_of_the_weights_in_bf16_are_measured(
    tiny_gpt2, monkeypatch, options, bytes_a_weight
):
    monkeypatch.setattr(device_module, "has_bf16", lambda _: True)
    config, structure = parts(tiny_gpt2)
    copied = measure_costs(config, structure, TrainSpec(seq_len=8, **options), CPU).copied_bytes
    assert copied / count_weights(config, structure).block == pytest.approx(bytes_a_weight, abs=0.2)


def test_recomputing_keeps_less_and_drops_out_the_same(tiny_gpt2):
    config, structure = parts(tiny_gpt2)
    model = load_segments(tiny_gpt2, config, structure, Plan.whole(4).segments, CPU)
    cut = CutModel(model, structure)
    kept = _kept_bytes(lambda: cut.hidden(TOKENS[0], 0, 4))
    cut._recomputes = True
    assert _kept_bytes(lambda: cut.hidden(TOKENS[0], 0, 4)) < kept / 5

    specs = (
        TrainSpec(codec="fp32", lr=0.01, lora_dropout=0.3, recompute=each) for each in (False, True)
    )
    plain, again = (WiredPipeline(tiny_gpt2, spec, [2, 2]).train(BATCHES * 2) for spec in specs)
    assert again == pytest.approx(plain, abs=1e-6)


def test_the_scheduler_has_a_workers_adapters_and_nothing_else(tiny_gpt2):
    (config, structure), spec = parts(tiny_gpt2), TrainSpec()
    whole = load_segments(tiny_gpt2, config, structure, Plan.whole(4).segments, CPU)
    add_lora(whole, structure, spec)
    got = [
        (n, p)
        for n, p in adapter_skeleton(config, structure, spec).named_parameters()
        if not p.is_meta
    ]
    expected = [(name, each) for name, each in whole.named_parameters() if each.requires_grad]
    assert [name for name, _ in got] == [name for name, _ in expected]
    torch.testing.assert_close(dict(got), dict(expected), atol=0, rtol=0)
