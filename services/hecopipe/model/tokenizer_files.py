"""A tokenizer's files, in a form that gives the same tokens in every program that reads them.

transformers 4 and llama.cpp's converter go by tokenizer.json. transformers 5 rebuilds a tokenizer
from the class that the settings name, and may split text in another way, as it does SmolLM2's
digits. What it saves, the others cannot read.
"""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from hecopipe.storage.model_files import matching_files

_JSON, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_FILES = (
    _JSON, _TEMPLATE, "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt",
    "merges.txt", "tekken.json", "*.model", "*.tiktoken",
)  # fmt: skip
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is, in every version
_ADDS_START_BY_DEFAULT = "Llama", "CodeLlama", "Gemma", "Cohere"  # in transformers 4
_SAMPLE = " It's WE'LL  12345.\n\n1. e\u0301 ﬁ, 世界 🙂\tcamelCase/x\r\n  "


def load_tokenizer(folder: Path) -> Any:
    """Load the tokenizer from a sanitized copy of a model's folder, which this may modify."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template and (template := _processors_template(folder)):
        (folder / _TEMPLATE).write_text(template, "utf-8")
        tokenizer.chat_template = template
    if not (folder / _JSON).exists() or _follows_file(tokenizer, folder, with_ends=False):
        return tokenizer
    settings = _read_settings(folder)
    named = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    _write_settings(folder, named | settings | {"tokenizer_class": _PLAIN_CLASS})
    plain = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if plain.encode("") == tokenizer.encode(""):  # or the start token would be lost
        return plain
    _write_settings(folder, settings)
    return tokenizer


def save_tokenizer(tokenizer: Any, source: Path, out: Path, new_template: str) -> None:
    """Copy the files that the tokenizer was loaded from, and add what other programs need."""
    for path in matching_files(source, _FILES):
        shutil.copyfile(path, out / path.name)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.encode_special_tokens = False
        if not ((out / _JSON).exists() and _follows_file(tokenizer, out, with_ends=True)):
            backend.save(str(out / _JSON))
    settings = _read_settings(source)
    if isinstance(template := new_template or tokenizer.chat_template, str):
        settings["chat_template"] = template
        (out / _TEMPLATE).write_text(template, "utf-8")
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") in ("TokenizersBackend", _PLAIN_CLASS):
        # Without the names, transformers 4 adds token_type_ids, which `generate` refuses.
        settings |= {"tokenizer_class": _PLAIN_CLASS}
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    if adds_start or type(tokenizer).__name__.startswith(_ADDS_START_BY_DEFAULT):
        adds_end = tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        settings |= {"add_bos_token": adds_start, "add_eos_token": adds_end}
    _write_settings(out, settings)


def _processors_template(folder: Path) -> str:
    """Return the chat template of a multimodal model that gives it only to its processor."""
    path = folder / "chat_template.json"
    if not path.exists() or (folder / _TEMPLATE).exists():
        return ""
    return str(json.loads(path.read_bytes())["chat_template"])


def _follows_file(tokenizer: Any, folder: Path, *, with_ends: bool) -> bool:
    written = tokenizers.Tokenizer.from_file(str(folder / _JSON))
    written.no_padding()
    written.no_truncation()
    text = f"{_SAMPLE}{tokenizer.eos_token or ''}a"
    ours = tokenizer.encode(text, add_special_tokens=with_ends, verbose=False)
    return bool(ours == written.encode(text, add_special_tokens=with_ends).ids)


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / _SETTINGS
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _write_settings(folder: Path, settings: dict[str, Any]) -> None:
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
