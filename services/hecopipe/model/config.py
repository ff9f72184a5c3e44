"""Reading a model's configuration, and making small copies of it for probing."""

from __future__ import annotations

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from hecopipe.core.errors import InputError, describe
from hecopipe.model.multimodal import is_multimodal, text_only_class
from hecopipe.model.sanitizing import sanitized
from hecopipe.storage.bitsandbytes import check_quantization

TINY_VOCABULARY = 97

_WIDTHS = (
    "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff", "moe_intermediate_size",
    "shared_expert_intermediate_size", "shared_intermediate_size", "intermediate_size_mlp",
    "block_ff_dim", "vocab_size_per_layer_input",
)  # fmt: skip
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERT_CHOICES = ("num_experts_per_tok", "n_group", "topk_group")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads")


def parse_any_config(text: str | bytes) -> PreTrainedConfig:
    """Parse a config.json whose architecture ships with transformers; remote code never runs."""
    try:
        settings = sanitized(json.loads(text, object_hook=_untag_float))
        architecture = str(settings["model_type"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"the model's config.json is not valid: {describe(error)}") from None
    if architecture == "mistral" and "layer_types" in settings:  # as AutoConfig has it
        architecture = settings["model_type"] = "ministral"
    if architecture not in CONFIG_MAPPING:
        raise InputError(f"transformers does not know the architecture {architecture!r}: update it")
    if (quantization := settings.pop("quantization_config", None)) is not None:
        check_quantization(quantization)
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[architecture].from_dict(settings)
    except Exception as error:
        raise InputError(f"the model's config.json is not valid: {describe(error)}") from None
    if is_multimodal(config) and "tie_word_embeddings" not in settings:
        # Mistral 3's own default is to tie, also for the releases that store a head.
        config.tie_word_embeddings = getattr(config.get_text_config(), "tie_word_embeddings", False)
    return config


def parse_config(text: str | bytes) -> PreTrainedConfig:
    """Parse the config.json of a causal language model that can be split into stages."""
    config = parse_any_config(text)
    architecture = config.model_type
    if type(config) not in _classes_for(config) or config.is_encoder_decoder:
        raise InputError(f"{architecture!r} is not a causal language model, such as GPT-2 or Llama")
    if not getattr(config.get_text_config(), "num_hidden_layers", None):
        raise InputError(f"the architecture {architecture!r} has no list of blocks to split")
    return config


def is_classifier(config_json: str) -> bool:
    """Return whether a config.json describes an image classifier."""
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(config_json)["model_type"] in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return False


def model_class(config: PreTrainedConfig) -> Any:
    whole = _classes_for(config)[type(config)]
    return text_only_class(whole) if is_multimodal(config) else whole


def _classes_for(config: PreTrainedConfig) -> Any:
    if is_multimodal(config):
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return MODEL_FOR_CAUSAL_LM_MAPPING


def context_length(config: PreTrainedConfig) -> int | None:
    text = config.get_text_config()
    lengths = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((each for each in lengths if isinstance(each, int) and each > 0), None)


def generation_settings(folder: Path) -> dict[str, Any]:
    return _settings_in(folder / "generation_config.json")


def end_tokens(folder: Path) -> list[int]:
    """Return the tokens at which a model stops, by its generation settings or else its config."""
    config = _settings_in(folder / "config.json")
    for settings in (generation_settings(folder), config, config.get("text_config") or {}):
        if (ends := settings.get("eos_token_id")) is not None:
            listed = ends if isinstance(ends, list) else [ends]
            return [each for each in listed if isinstance(each, int)]
    return []


def _settings_in(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def with_vocabulary(config: PreTrainedConfig, limit: int) -> PreTrainedConfig:
    small = copy.deepcopy(config)
    for each in (small, small.get_text_config()):
        _cap(each, ("vocab_size",), limit)
        _cap(each, ("pad_token_id", "bos_token_id", "eos_token_id"), 1)
    return small


def tiny_copy(config: PreTrainedConfig, *, fewer_heads: bool = True) -> PreTrainedConfig:
    """Return a config with the same layers under the same names, only narrow.

    Attention heads become fewer but keep their size, on which rotary settings depend.
    """
    whole = with_vocabulary(config, TINY_VOCABULARY)
    tiny, config = whole.get_text_config(), config.get_text_config()
    heads = getattr(tiny, "num_attention_heads", None)
    if fewer_heads and isinstance(heads, int) and heads > 2:
        for name in _KEY_VALUE_HEADS:
            _cap(tiny, (name,), 2 if getattr(tiny, name, None) == heads else 1)
        tiny.hidden_size = tiny.hidden_size // heads * 2
        if vars(tiny).get("head_dim"):
            tiny.hidden_size += -tiny.hidden_size % 4  # the experts' kernels want aligned rows
        tiny.num_attention_heads = 2
        _cap(tiny, ("linear_num_key_heads", "linear_num_value_heads"), 1)
    if hasattr(config, "word_embed_proj_dim"):  # OPT has more layers where the two differ
        is_projected = config.word_embed_proj_dim != config.hidden_size
        tiny.word_embed_proj_dim = tiny.hidden_size - (4 if is_projected else 0)
    _cap(tiny, _WIDTHS, 64)
    _cap(tiny, _EXPERT_COUNTS, 4)
    _cap(tiny, _EXPERT_CHOICES, 2)
    return whole


def _untag_float(found: dict[str, Any]) -> Any:
    """Decode a non-finite float, which transformers writes as {"__float__": "Infinity"}."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def _cap(config: PreTrainedConfig, names: tuple[str, ...], limit: int) -> None:
    for name in names:
        value = vars(config).get(config.attribute_map.get(name, name))
        if isinstance(value, int) and value > limit:
            setattr(config, name, limit)
