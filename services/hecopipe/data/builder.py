"""A user's data, as one language model reads it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from transformers import PreTrainedConfig

from hecopipe.core.errors import InputError
from hecopipe.data.cache import cached_corpus
from hecopipe.data.corpus import CUT, SKIPPED, Corpus
from hecopipe.data.reading import Reading
from hecopipe.data.tokenizing import tokenize
from hecopipe.model.config import context_length
from hecopipe.model.tokenizer import Tokenizer
from hecopipe.schema.spec import DEFAULT_SEQ_LEN, DataSpec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import SETTINGS_PATTERNS

# Without --seq-len. Rows are padded only to the longest beside them, so this costs nothing.
_MAX_DIALOGUE_TOKENS = 1024
_NAMED_PLACES = 3


class DatasetBuilder:
    def __init__(
        self, folder: Path, config: PreTrainedConfig, model: str, spec: DataSpec, cache: Path
    ) -> None:
        context = context_length(config)
        if context and spec.seq_len and spec.seq_len > context:
            raise InputError(
                f"--seq-len {spec.seq_len} is longer than the context of {model}: "
                f"use {context} or less"
            )
        self._spec, self._cache = spec, cache
        self.seq_len, self.most_tokens = (
            spec.seq_len or min(usual, context or usual)
            for usual in (DEFAULT_SEQ_LEN, _MAX_DIALOGUE_TOKENS)
        )
        self.tokenizer = Tokenizer(folder, config.vocab_size)
        paths = {path for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern)}
        self._settings = [FileRef.of(path) for path in sorted(paths)]

    def read(self, path: Path, file: FileRef, *, as_chats: bool = False) -> Corpus:
        """With `as_chats`, prompts go in a template even if the model has none of its own."""
        spec, most = self._spec, self.most_tokens
        reading = Reading(path, file.name, spec)
        write = partial(
            tokenize, reading, file.name, self.tokenizer, most, raw=spec.raw, as_chats=as_chats
        )
        key = file, self._settings, spec.reading_flags(), most, as_chats
        return Corpus(cached_corpus(self._cache, key, write), file.name, self.seq_len)

    def remarks(self, corpus: Corpus) -> Iterator[str]:
        """What a user should know of it before a run. Plain UTF-8 text needs no words."""
        counts = corpus.counts
        if counts.kinds != {"plain text": 1}:
            kinds = "; ".join(f"{kind} ({count:,})" for kind, count in counts.kinds.items())
            yield f"read {corpus.name} as {kinds}"
        for note, count in counts.notes.items():
            yield f"in {corpus.name}, {note} ({count:,})"
        if counts.uses_template and not self.tokenizer.has_template:
            yield "the model has no chat template, and gets a plain one"
        for file, count, fate in ((SKIPPED, counts.skipped, "skipped"), (CUT, counts.cut, "cut")):
            for each in islice(corpus.remarks(file), _NAMED_PLACES):
                yield f"{fate} {each['place']}: {each['reason']}"
            if count > _NAMED_PLACES:
                yield f"{count:,} are {fate} in all: `hecopipe data` lists them"
