"""Turning a user's data into a tokenized corpus for one language model."""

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

# The default for --seq-len. Short rows pay nothing, being padded only to their microbatch.
_MAX_DIALOGUE_TOKENS = 1024
_MAX_LISTED = 3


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
        self.seq_len, self._max_tokens = (
            spec.seq_len or min(default, context or default)
            for default in (DEFAULT_SEQ_LEN, _MAX_DIALOGUE_TOKENS)
        )
        self.tokenizer = Tokenizer(folder, config.get_text_config().vocab_size)
        paths = {path for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern)}
        self._settings = [FileRef.of(path) for path in sorted(paths)]

    def read(self, path: Path, file: FileRef, *, as_chats: bool = False) -> Corpus:
        """Tokenize a file. With `as_chats`, a model without a chat template gets a plain one."""
        reading, max_tokens = Reading(path, file.name, self._spec), self._max_tokens
        key = file, self._settings, self._spec.reading_flags(), max_tokens, as_chats
        write = partial(tokenize, reading, self.tokenizer, max_tokens, as_chats=as_chats)
        return Corpus(cached_corpus(self._cache, key, write), file.name, self.seq_len)

    def remarks(self, corpus: Corpus) -> Iterator[str]:
        """Yield messages on how the data was read and what was left out, if that is not obvious."""
        counts = corpus.counts
        if counts.kinds != {"plain text": 1}:
            kinds = "; ".join(f"{kind} ({count:,})" for kind, count in counts.kinds.items())
            yield f"read {corpus.name} as {kinds}"
        for note, count in counts.notes.items():
            yield f"in {corpus.name}, {note} ({count:,})"
        if counts.uses_template and not self.tokenizer.has_template:
            yield "the model has no chat template, and gets a plain one"
        for file, count, verb in ((SKIPPED, counts.skipped, "skipped"), (CUT, counts.cut, "cut")):
            for each in islice(corpus.remarks(file), _MAX_LISTED):
                yield f"{verb} {each['place']}: {each['reason']}"
            if count > _MAX_LISTED:
                yield f"{count:,} are {verb} in all: `hecopipe data` lists them"
