import json

import peft
import pytest
import torch
from packaging.version import Version
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from hecopipe.core.errors import InputError
from hecopipe.data.rows import TokenSequence
from hecopipe.model.config import parse_config
from hecopipe.model.cost import measure_costs
from hecopipe.model.parity import can_slice, checked_structure
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.schema.spec import TrainSpec
from support.models import (
    ARCHITECTURES,
    EXPERTS,
    LLAMA_LIKE,
    MULTIMODAL,
    assert_same_weights,
    load,
    write_model,
)
from support.reference import train_reference
from support.wired import WiredPipeline

pytestmark = pytest.mark.slow

TOKENS = torch.randint(256, (2, 4, 11), generator=torch.Generator().manual_seed(0))
BATCHES = [[TokenSequence(row[:-1], row[1:]) for row in batch] for batch in TOKENS.tolist()]


@pytest.fixture(scope="module", params=[*ARCHITECTURES, *MULTIMODAL])
def folder(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp(request.param), request.param)


def test_it_passes_the_parity_check_and_can_be_measured(folder):
    config = parse_config((folder / "config.json").read_text())
    structure = checked_structure(config)
    assert structure.blocks == 4
    costs = measure_costs(config, structure, TrainSpec(seq_len=8), torch.device("cpu"))
    assert min(costs.embedding_s, costs.block_s, costs.head_s, costs.kept_bytes) > 0


def test_its_rows_can_be_trained_in_slices(folder):
    spec = TrainSpec(codec="fp32", lr=1e-2)
    pipeline = WiredPipeline(folder, spec, [1, 2, 1], slices=3)
    if not can_slice(pipeline.config, pipeline.structure):
        pytest.skip("the planner never slices this architecture")
    losses, _ = train_reference(folder, spec, BATCHES)
    assert pipeline.train(BATCHES) == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_its_stages_train_and_export_as_one_process_does(folder, tmp_path, full):
    spec = TrainSpec(full=full, codec="fp32", lr=1e-3)
    pipeline = WiredPipeline(folder, spec, [1, 2, 1, 0])
    torch.testing.assert_close(pipeline.logits(TOKENS[0]), load(folder)(TOKENS[0]).logits)

    losses, expected = train_reference(folder, spec, BATCHES)
    assert pipeline.train(BATCHES) == pytest.approx(losses, abs=1e-5)
    assert_same_weights(load(pipeline.export(tmp_path)), expected, tolerance=1e-4)
    if not full:
        adapted = PeftModel.from_pretrained(load(folder), tmp_path / "adapter")
        stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
        assert get_peft_model_state_dict(adapted).keys() == stored.keys()
        assert (adapted(TOKENS[0]).logits - pipeline.logits(TOKENS[0])).abs().max() < 1e-5


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "gpt_oss"])
def test_a_full_size_configuration_is_checked_on_a_tiny_copy(name):
    settings = AutoConfig.for_model(name, num_hidden_layers=4).to_json_string(use_diff=False)
    assert checked_structure(parse_config(settings)).blocks == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]},
        {"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]},
    ],
)
def test_a_configuration_is_read_as_transformers_reads_it(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    expected = AutoConfig.from_pretrained(tmp_path).to_dict() | {"_name_or_path": ""}
    assert parse_config(json.dumps(settings)).to_dict() == expected


def test_lora_leaves_out_the_layer_that_mamba_does_not_call(tmp_path):
    folder = write_model(tmp_path, "mamba", state_size=4)
    pipeline = WiredPipeline(folder, TrainSpec(codec="fp32", lr=1e-2), [2, 2])
    first, second = pipeline.train([BATCHES[0]] * 2)
    assert second < first


def test_lora_on_a_mixture_with_a_plain_block_is_right_or_refused(tmp_path):
    folder = write_model(tmp_path, "qwen3_moe", **LLAMA_LIKE, **EXPERTS, mlp_only_layers=[0])
    spec = TrainSpec(codec="fp32", lr=1e-2)
    if Version(peft.__version__) < Version("0.22"):  # all that Python 3.10 can have
        with pytest.raises(InputError, match=r"'qwen3_moe' needs PEFT 0\.22"):
            WiredPipeline(folder, spec, [2, 2])
    else:
        losses, _ = train_reference(folder, spec, BATCHES)
        assert WiredPipeline(folder, spec, [2, 2]).train(BATCHES) == pytest.approx(losses, abs=1e-5)


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path):
    """As those of DeepSeek's coder and distilled Llama models do."""
    folder = write_model(tmp_path, "llama")
    expected = Tokenizer(folder, 257).encode("a b\n")
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert Tokenizer(folder, 257).encode("a b\n") == expected


def test_an_architecture_that_looks_ahead_is_refused_by_name():
    with pytest.raises(InputError, match=r"'bert' cannot be split .* later tokens"):
        checked_structure(parse_config('{"model_type": "bert", "num_hidden_layers": 2}'))


def test_an_architecture_whose_blocks_share_more_than_a_hidden_state_is_refused_by_name():
    settings = {"model_type": "rwkv", "hidden_size": 16, "num_hidden_layers": 3, "rescale_every": 1}
    with pytest.raises(InputError, match="'rwkv' cannot be split"):
        checked_structure(parse_config(json.dumps(settings)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid"),
        ('{"model_type": "homemade"}', "'homemade'"),
        ('{"model_type": "t5"}', "'t5' is not a causal language model"),
        ('{"model_type": "llama", "quantization_config": {}}', "quantized"),
    ],
)
def test_an_unusable_configuration_is_named(text, message):
    with pytest.raises(InputError, match=message):
        parse_config(text)


def test_a_stage_holds_only_its_own_weights(tiny_gpt2):
    stage = WiredPipeline(tiny_gpt2, TrainSpec(full=True), [1, 2, 1]).stages["n1"]
    names = stage.executor.model.state_dict()
    assert {".".join(name.split(".")[:3]) for name in names} == {
        "transformer.h.1",
        "transformer.h.2",
    }
    block = load(tiny_gpt2).transformer.h[0]
    assert stage.executor.weight_bytes == 2 * 4 * sum(p.numel() for p in block.parameters())


def test_sharded_bf16_weights_load(tmp_path):
    folder = write_model(tmp_path, "llama", torch.bfloat16, shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    logits = WiredPipeline(folder, TrainSpec(), [2, 2]).logits(TOKENS[0])
    torch.testing.assert_close(logits, load(folder)(TOKENS[0]).logits)


def test_a_missing_weight_is_never_made_up(tmp_path):
    path = write_model(tmp_path, "llama") / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(path).items()}
    del weights["model.layers.2.mlp.up_proj.weight"]
    save_file(weights, path, metadata={"format": "pt"})
    with pytest.raises(InputError, match=r"lack the weight model\.layers\.2\.mlp\.up_proj"):
        WiredPipeline(tmp_path, TrainSpec(), [2, 2])


def test_text_that_spells_a_special_token_stays_text(tiny_gpt2):
    assert len(Tokenizer(tiny_gpt2, 257).encode("<|endoftext|>")) == 13


def test_mistral_3_keeps_a_head_of_its_own_where_its_config_does_not_say(tmp_path):
    folder = write_model(tmp_path, "mistral3", tie_word_embeddings=False)
    settings = json.loads((folder / "config.json").read_text())
    del settings["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(settings))
    logits = WiredPipeline(folder, TrainSpec(), [2, 2]).logits(TOKENS[0])
    torch.testing.assert_close(logits, load(folder)(TOKENS[0]).logits)


def test_a_processors_template_that_takes_only_parts_is_used(tmp_path):
    template = (
        "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    )
    folder = write_model(tmp_path, "smolvlm")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert Tokenizer(folder, 257).render([{"role": "user", "content": "Hi"}]) == "user: Hi;"
