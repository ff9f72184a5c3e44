"""The `hecopipe export` command."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

from hecopipe.cli.options import argument, flag, option
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import printable


def export(
    run: Annotated[str, argument("Export this finished run, or this model folder.", "RUN")],
    gguf: Annotated[Path, option("Write the model here, and a Modelfile beside it.", "FILE")],
    kind: Annotated[
        str, flag("type", "Store the matrices in this type.", metavar="stored|f32|bf16|f16|q8_0")
    ] = "stored",
    overwrite: Annotated[bool, flag("overwrite", "Replace those files if they exist.")] = False,
) -> None:
    """Export a model as a GGUF file, for llama.cpp and Ollama."""
    from hecopipe.model.library import configure_libraries

    configure_libraries()
    from hecopipe.export.exporting import export_gguf
    from hecopipe.schema.status import size

    with interruptible("nothing is written"):
        modelfile = export_gguf(run, gguf := gguf.expanduser(), kind, overwrite=overwrite)
    print(f"model           {printable(str(gguf))} ({size(gguf.stat().st_size)})")
    print(f"for Ollama      ollama create NAME -f {printable(shlex.quote(str(modelfile)))}")
