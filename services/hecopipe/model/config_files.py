"""An export's config.json and generation_config.json: the base's own, with what training changed.

transformers 5 would write the rotary settings only as `rope_parameters`. Version 4, llama.cpp and
Ollama do not know that key, and fall back to their defaults silently.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.model.config import end_tokens, generation_settings, model_class, parse_config
from hecopipe.model.multimodal import is_multimodal
from hecopipe.model.sanitizing import sanitized, sanitized_folder
from hecopipe.storage.model_files import matching_files, read_config

_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")


def write_config(base: Path, config: PreTrainedConfig, out: Path, *, widens: bool) -> None:
    """Write the settings files. With `widens`, the trained weights are in fp32."""
    settings = sanitized(json.loads(read_config(base, "the model")))
    settings.pop("quantization_config", None)
    if widens:
        settings |= {"dtype": "float32", "torch_dtype": "float32"}
        for part in (settings[name] for name in config.sub_configs if settings.get(name)):
            part |= {key: "float32" for key in ("dtype", "torch_dtype") if key in part}
    settings["architectures"] = [model_class(config).__name__]
    if settings.get("rope_parameters"):
        older = settings | _older_rope_keys(config)
        with suppress(InputError):
            if _rope_of(parse_config(json.dumps(older))) == _rope_of(config):
                settings = older
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    if (base / "generation_config.json").exists():
        shutil.copyfile(base / "generation_config.json", out / "generation_config.json")
    with sanitized_folder(base) as safe:
        for path in matching_files(safe, _PROCESSOR_FILES) if is_multimodal(config) else ():
            shutil.copyfile(path, out / path.name)


def add_end_tokens(model: Path, tokens: Sequence[int]) -> None:
    """Make `generate` stop at the tokens that the model was trained to end its replies with."""
    known = end_tokens(model)
    if new := [token for token in tokens if token not in known]:
        settings = generation_settings(model) | {"eos_token_id": known + new}
        settings.pop("_from_model_config", None)  # with it, config.json's end token may win
        (model / "generation_config.json").write_text(json.dumps(settings, indent=2))


def _rope_of(config: PreTrainedConfig) -> dict[str, Any]:
    return {key: each for key, each in dict(config.rope_parameters or {}).items() if key != "type"}


def _older_rope_keys(config: PreTrainedConfig) -> dict[str, Any]:
    given = _rope_of(config)
    rope = dict(given.get("full_attention") or given)  # some have settings for each kind of layer
    if "rope_theta" not in rope:
        return {}
    keys = {"rope_theta": rope.pop("rope_theta")}
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if config.model_type.startswith("gpt_neox"):
        keys["rotary_emb_base"] = keys["rope_theta"]
        keys["rotary_pct"] = keys.get("partial_rotary_factor", 1.0)
    if config.model_type.startswith("gemma3"):
        keys["rope_local_base_freq"] = given["sliding_attention"]["rope_theta"]
    if rope.get("rope_type") == "longrope" and config.model_type == "phi3":
        rope = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    return keys | {"rope_scaling": None if rope.get("rope_type") == "default" else rope}
