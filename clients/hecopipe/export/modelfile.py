"""Ollama's Modelfile, whose template is in Go's language and not in Jinja.

The template is put together from what the model's own writes between the turns of a chat.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from hecopipe.core.errors import TemplateError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.escaping import NONCE
from hecopipe.data.samples import Turn
from hecopipe.export.vocabulary import Vocabulary
from hecopipe.model.tokenizer import Tokenizer


def modelfile(gguf_name: str, vocabulary: Vocabulary, defaults: Mapping[str, Any]) -> str:
    """`defaults` are the model's generation settings."""
    tokenizer = vocabulary.tokenizer
    template = go_template(tokenizer) if tokenizer.has_template else "{{ .Prompt }}"
    # Ollama's own defaults sample and penalize repeats, whatever the model's are.
    settings = {"temperature": 0, "repeat_penalty": defaults.get("repetition_penalty") or 1}
    if defaults.get("do_sample"):
        settings |= {name: defaults.get(name) or 1 for name in ("temperature", "top_p")}
        settings |= {"top_k": defaults.get("top_k") or 0}
    numbers = ((name, value) for name, value in settings.items() if isinstance(value, int | float))
    stops = (tokenizer.decode([token]) for token in vocabulary.end_ids)
    lines = [
        f'FROM "./{gguf_name}"' if " " in gguf_name else f"FROM ./{gguf_name}",
        f'TEMPLATE """{template}"""',
        *(f'PARAMETER stop "{each}"' for each in stops if each.isprintable() and '"' not in each),
        *(f"PARAMETER {name} {value}" for name, value in numbers),
    ]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Tokenizer) -> str:
    chat = ChatFormat(tokenizer)

    def around(*roles: str) -> list[str]:
        text = chat.prompt([Turn(role, f"{NONCE}_") for role in roles]).prompt
        # Ollama adds the start token itself, where the tokenizer does.
        pieces = text.removeprefix(tokenizer.start_text * bool(tokenizer.start)).split(f"{NONCE}_")
        if len(pieces) != len(roles) + 1:
            raise TemplateError("the model's chat template repeats a turn, which Ollama's cannot")
        return list(map(_literal, pieces))

    to_user, to_reply, to_next_user, to_new_reply = around("user", "assistant", "user")
    to_system, from_system, _ = around("system", "user")
    return (
        f"{{{{ if .System }}}}{to_system}{{{{ .System }}}}{from_system}"
        f"{{{{ else }}}}{to_user}{{{{ end }}}}"
        '{{ $previous := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
        f'{{{{ if eq .Role "assistant" }}}}{to_reply}'
        f'{{{{ else if eq $previous "assistant" }}}}{to_next_user}'
        '{{ else if $previous }}{{ "\\n\\n" }}{{ end }}'
        "{{ .Content }}{{ $previous = .Role }}{{ end }}{{ end }}"
        f'{{{{ if ne $previous "assistant" }}}}{to_new_reply}{{{{ end }}}}'
    )


def _literal(text: str) -> str:
    """Quote text that Go's templates or the Modelfile would take for their own syntax."""
    is_plain = not any(each in text for each in '{"\r')
    return text if is_plain else f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
