"""Checking an export's inputs, and writing its two files."""

from __future__ import annotations

import os
from pathlib import Path

from hecopipe.client.model_names import model_folder, short_name
from hecopipe.client.run_folder import RunRecord
from hecopipe.core.errors import InputError
from hecopipe.export.gguf_file import check_covered, write_gguf
from hecopipe.export.modelfile import modelfile
from hecopipe.export.vocabulary import Vocabulary
from hecopipe.model.config import generation_settings, parse_any_config
from hecopipe.storage.files import replacing
from hecopipe.storage.model_files import read_config

TYPES = "stored", "f32", "bf16", "f16", "q8_0"


def export_gguf(run: str, out: Path, kind: str, *, overwrite: bool) -> Path:
    """Write a run's or a folder's model to `out`, and return the path of the Modelfile."""
    if kind not in TYPES:
        raise InputError(f"--type {kind!r} is not one of {', '.join(TYPES)}")
    if not (folder := model_folder(run)):
        raise InputError(f"there is no run or model folder {run}")
    if (record := RunRecord.read(Path(run).expanduser())) and not record.has_results:
        raise InputError(f"the run in {run} is not finished: give its model/ for the earlier model")
    beside = out.parent / "Modelfile"
    if out.is_dir() or out == beside or not out.name.isprintable() or '"' in out.name:
        raise InputError(f"--gguf {out} is not a name for the file: give one such as model.gguf")
    for path in (each for each in (out, beside) if os.path.lexists(each) and not overwrite):
        raise InputError(f"{path} exists: choose another folder for --gguf, or add --overwrite")
    check_covered(config := parse_any_config(read_config(folder, run)))
    vocabulary = Vocabulary(folder, config.vocab_size)
    text = modelfile(out.name, vocabulary, generation_settings(folder))
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial:
        write_gguf(
            folder, config, vocabulary, short_name(run), kind.removeprefix("stored"), partial
        )
    with replacing(beside) as partial:
        partial.write_text(text, "utf-8")
    return beside
