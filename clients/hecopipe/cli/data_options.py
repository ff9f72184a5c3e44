"""How data is read: the options that `train` and `data` share."""

from __future__ import annotations

from typing import Annotated

from hecopipe.cli.options import flag, unset_option

SeqLen = Annotated[
    int | None, unset_option("Tokens per row.", "N", "128; for prompts and chats, up to 1,024")
]
TextColumn = Annotated[str | None, unset_option("The field with text to train on.", "NAME")]
PromptColumn = Annotated[str | None, unset_option("The field with the prompt.", "NAME")]
CompletionColumn = Annotated[str | None, unset_option("The field with its answer.", "NAME")]
MessagesColumn = Annotated[str | None, unset_option("The field with a chat's turns.", "NAME")]
DataFormat = Annotated[
    str | None, unset_option("What the data's files are.", "text|json|csv", "by their content")
]
Encoding = Annotated[str | None, unset_option("Such as cp1251.", "NAME", "by the content")]
Raw = Annotated[bool | None, flag("raw", "Put no chat template around prompts.")]
