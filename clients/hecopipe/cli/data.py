"""The `hecopipe data` command."""

from __future__ import annotations

import json
import tempfile
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hecopipe.cli import options as shared
from hecopipe.cli.options import argument, option, select
from hecopipe.cli.outcome import interruptible
from hecopipe.cli.terminal import printable

if TYPE_CHECKING:
    from hecopipe.data.builder import DatasetBuilder
    from hecopipe.data.corpus import Corpus

_MAX_LISTED = 20


def data(
    context: typer.Context,
    path: Annotated[str, argument("Read this data, as `train --data` would.", "PATH")],
    model: Annotated[str, option("Use this model's tokenizer and chat template.", "NAME|DIR")],
    seq_len: shared.SeqLen = None,
    text_column: shared.TextColumn = None,
    prompt_column: shared.PromptColumn = None,
    completion_column: shared.CompletionColumn = None,
    messages_column: shared.MessagesColumn = None,
    data_format: shared.DataFormat = None,
    encoding: shared.Encoding = None,
    raw: shared.Raw = None,
    as_json: shared.Json = False,
) -> None:
    """Show how the data would be read, and which tokens would be trained on."""
    from hecopipe.client.inputs import find_data
    from hecopipe.client.model_names import model_folder
    from hecopipe.model.library import configure_libraries
    from hecopipe.schema.spec import DataSpec, parse_spec

    spec = parse_spec(select(context.params, DataSpec.model_fields))
    with interruptible("nothing is changed"), tempfile.TemporaryDirectory() as scratch:
        file, stored = find_data(Path(path), spec, Path(scratch, "data"), checks=False)
        folder = model_folder(model)
        configure_libraries()
        from hecopipe.data.builder import DatasetBuilder
        from hecopipe.model import hub
        from hecopipe.model.config import parse_config
        from hecopipe.storage.model_files import read_config

        folder = folder or hub.download(model, weights=False)
        config = parse_config(read_config(folder, model))
        builder = DatasetBuilder(folder, config, model, spec, Path(scratch, "tokens"))
        corpus = builder.read(stored, file)
        print(
            json.dumps(_as_json(builder, corpus), indent=2)
            if as_json
            else _as_text(builder, corpus)
        )


def _as_json(builder: DatasetBuilder, corpus: Corpus) -> dict[str, Any]:
    from hecopipe.data.corpus import CUT, SKIPPED

    def listed(file: str) -> list[dict[str, Any]]:
        return sorted(corpus.remarks(file), key=lambda each: (each["file"], each["line"]))

    counts = corpus.counts
    return {
        "examples": counts.documents + counts.dialogues,
        "tokens": corpus.tokens,
        "target_tokens": corpus.target_tokens,
        "skipped": listed(SKIPPED),
        "cut": listed(CUT),
        "rows": len(corpus.rows),
        "longest_row": corpus.longest_row,
        "read_as": counts.kinds,
        "notes": counts.notes,
        "first_row": [
            {"text": text, "trained": trained} for text, trained in _first_row(builder, corpus)
        ],
    }


def _as_text(builder: DatasetBuilder, corpus: Corpus) -> str:
    from hecopipe.data.corpus import CUT, SKIPPED

    counts = corpus.counts
    lines = [f"read as    {kind} ({count:,})" for kind, count in counts.kinds.items()]
    lines += (f"note       {note} ({count:,})" for note, count in counts.notes.items())
    lines.append(f"tokens     {corpus.tokens:,}, of which {corpus.target_tokens:,} are trained on")
    if counts.documents:
        lines.append(f"rows       {len(corpus.packed):,} of {builder.seq_len} tokens, packed")
    if counts.dialogues:
        own = "the model's chat template" if builder.tokenizer.has_template else "a plain template"
        form = f"in {own}" if counts.uses_template else "as they are"
        lines.append(f"rows       {len(corpus.marked):,}, {form}")
        lengths = (
            f"{counts.median_tokens:,} tokens in the median row, {counts.longest_tokens:,} at most"
        )
        lines.append(f"lengths    {lengths}")
    for file, count, title in ((CUT, counts.cut, "cut"), (SKIPPED, counts.skipped, "skipped")):
        lines.append(f"{title:<11}{count:,}" + "; --json lists all" * (count > _MAX_LISTED))
        lines += (
            f"  {each['place']}: {each['reason']}"
            for each in islice(corpus.remarks(file), _MAX_LISTED)
        )
    example = "".join(
        f"⟦{text}⟧" if trained else text for text, trained in _first_row(builder, corpus)
    )
    lines += ["", "The first row, with what is trained on in ⟦ ⟧:", *example.split("\n")]
    return "\n".join(map(printable, lines))


def _first_row(builder: DatasetBuilder, corpus: Corpus) -> list[tuple[str, bool]]:
    """Split the first sequence's text into spans, each with whether it is trained on."""
    tokens, flags = (corpus.marked if len(corpus.marked) else corpus.packed).marked_tokens(0)
    runs, done, shown = [], 0, ""
    for is_trained, run in groupby(flags):
        done += len(list(run))
        text = builder.tokenizer.decode(tokens[:done])
        runs.append((text[len(shown) :], is_trained))
        shown = text
    return runs
