"""Tiny models of real architectures, saved as a user's would be."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hecopipe.bench.mini import VOCABULARY, byte_tokenizer

LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2}
GEMMA_LIKE = LLAMA_LIKE | {"head_dim": 8}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
# With the usual small weights, a random model says one token over and over.
LIVELY = {"initializer_range": 0.5, "init_std": 0.5, "tie_word_embeddings": False}
ARCHITECTURES = {
    "gpt2": {},
    "llama": LLAMA_LIKE,
    "mistral": LLAMA_LIKE | {"sliding_window": 4},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 3},
    "qwen2": LLAMA_LIKE,
    "qwen3": GEMMA_LIKE,
    "gemma": GEMMA_LIKE,
    "gemma2": GEMMA_LIKE | {"sliding_window": 4, "final_logit_softcapping": 0.5},
    "gemma3_text": GEMMA_LIKE | {"sliding_window": 4},
    "granite": LLAMA_LIKE | {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "phi": LLAMA_LIKE,
    "phi3": LLAMA_LIKE,
    "olmo2": LLAMA_LIKE,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "falcon": {},
    "bloom": {},
    "qwen2_moe": LLAMA_LIKE | EXPERTS,
}


TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 2}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# The settings of each one's language model, and its other ones.
MULTIMODAL = {
    "qwen3_5": (
        GEMMA_LIKE | LINEAR | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}},
        {"vision_config": QWEN_TOWER},
    ),
    "qwen3_vl": (
        GEMMA_LIKE | {"rope_parameters": MROPE},
        {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    ),
    "gemma3": (
        ARCHITECTURES["gemma3_text"],
        {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
    ),
    "mistral3": (
        GEMMA_LIKE | {"model_type": "mistral"},
        {"vision_config": SIGLIP | {"head_dim": 8}},
    ),
    "smolvlm": (LLAMA_LIKE, {"vision_config": SIGLIP, "pad_token_id": None}),
}


def _auto_class(config):
    is_multimodal = config.get_text_config() is not config
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def write_model(folder, architecture, dtype=torch.float32, shard_size="1GB", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "num_hidden_layers": 4,
        "max_position_embeddings": 64,
        "pad_token_id": None,
        "bos_token_id": VOCABULARY - 1,
        "eos_token_id": VOCABULARY - 1,
    }
    settings |= ARCHITECTURES.get(architecture, {}) | changes
    if architecture in MULTIMODAL:
        text, others = copy.deepcopy(MULTIMODAL[architecture])
        tied = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
        settings = others | tied | {"text_config": settings | text | changes}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **settings)
    model = _auto_class(config).from_config(config)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    model, report = _auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model.eval()


def greedy(folder, prompt, count):
    tokens = torch.tensor([prompt])
    settings = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count}
    return load(folder).generate(tokens, do_sample=False, **settings)[0, len(prompt) :].tolist()


def assert_same_weights(got, expected, tolerance=2e-5):
    got, expected = got.state_dict(), expected.state_dict()
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)
