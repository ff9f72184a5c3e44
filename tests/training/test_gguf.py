"""Exported GGUF files in llama.cpp, beside the same models in transformers."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hecopipe.core.errors import InputError
from hecopipe.export.exporting import export_gguf
from hecopipe.export.vocabulary import _pre_tokenizers
from support.chat import TEMPLATE, write_chat_model
from support.daemons import needs
from support.llama_cpp import Server, llama_server
from support.models import LLAMA_LIKE, load, write_model

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
PROMPT = list(range(5, 290, 11))


def write_tokenizer(folder, kind):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    # Its merges cross words, so that any other way to split them gives other tokens.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([Server.SAMPLE], trainer)
    inner.pre_tokenizer = _pre_tokenizers()[kind]
    inner.add_special_tokens(["<|end|>"])
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>").save_pretrained(folder)


@needs("llama-server")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "words", "kind", "changes"),
    [
        ("gpt2", "gpt-2", "stored", {}),
        ("llama", "llama-bpe", "f16", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("llama", "smollm", "q8_0", {}),
        ("qwen2", "qwen2", "stored", {"dtype": torch.bfloat16}),
        ("qwen3", "qwen2", "f32", {"head_dim": 32}),
        ("smollm3", "llama-bpe", "stored", LLAMA_LIKE),
    ],
)
def test_llama_cpp_has_the_same_tokens_and_probabilities(family, words, kind, changes, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 64, "eos_token_id": 300, "initializer_range": 0.1}
    folder = write_model(tmp_path / "model", family, **sizes, **changes)
    write_tokenizer(folder, words)
    export_gguf(str(folder), tmp_path / "model.gguf", kind, overwrite=False)
    with llama_server(tmp_path / "model.gguf") as server:
        assert server.tokenize(server.SAMPLE) == AutoTokenizer.from_pretrained(folder).encode(
            server.SAMPLE
        )
        # A token that is only part of a character would be held back.
        letters = [[AutoTokenizer.from_pretrained(folder).encode("a")[0], 100]]
        found = server.call(
            "completion", prompt=PROMPT, n_predict=1, n_probs=20, logit_bias=letters
        )
    likeliest = found["completion_probabilities"][0]["top_logprobs"]
    expected = load(folder)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0)
    assert expected.std() > 0.5
    assert [each["logprob"] for each in likeliest] == pytest.approx(
        [expected[each["id"]].item() for each in likeliest], abs=0.1 if kind == "q8_0" else 0.04
    )


def test_the_modelfile_has_the_template_the_stops_and_the_models_sampling(tmp_path):
    template = "{% if messages[0].role != 'system' %}Say \"{ok}\".{% endif %}" + TEMPLATE
    folder = write_chat_model(tmp_path / "model", template)
    settings = {"eos_token_id": [2, 1], "do_sample": True, "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    text = export_gguf(str(folder), tmp_path / "out/a.gguf", "stored", overwrite=False).read_text()
    assert text.startswith(
        'FROM ./a.gguf\nTEMPLATE """{{ if .System }}<|start|>system\n{{ .System }}<|end|>\n'
        '<|start|>user\n{{ else }}{{ "Say \\"{ok}\\".<|start|>user\\n" }}{{ end }}'
    )
    for line in ('stop "<|end|>"', 'stop "<|start|>"', "temperature 0.6", "repeat_penalty 1"):
        assert f"\nPARAMETER {line}\n" in text
    with pytest.raises(InputError, match="Modelfile exists"):
        export_gguf(str(folder), tmp_path / "out/b.gguf", "stored", overwrite=False)
    export_gguf(str(folder), tmp_path / "out/a.gguf", "f16", overwrite=True)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("gemma2", {}, "the family 'gemma2'"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rotary scaling"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(family, changes, words, tmp_path):
    folder = write_model(tmp_path / "model", family, **changes)
    with pytest.raises(InputError, match=f"{words}.*convert_hf_to_gguf"):
        export_gguf(str(folder), tmp_path / "out/a.gguf", "stored", overwrite=False)
    assert not (tmp_path / "out").exists()
