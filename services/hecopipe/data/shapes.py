"""Matching a record's field names to a shape: a text, a chat, or a prompt and its answer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hecopipe.core.errors import InputError
from hecopipe.data.samples import Place
from hecopipe.schema.spec import DataSpec

# A field is known by any of these names. The first wins over the rest.
_NAMES = {
    "messages": ("messages", "conversations"),
    "chat": ("conversation", "chat", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "questions", "query", "input", "user", "q"),
    "completion": ("completion", "output", "response", "answer", "answers", "reply", "assistant"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "text": ("text", "content", "document", "body"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "reasoning": ("reasoning_content",),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
    "pictures": ("images", "image", "videos", "video", "audios", "audio"),
}
_CHAT_EXTRAS = "system", "tools", "label", "pictures"
_PROMPT_EXTRAS = "context", "history", "reasoning", *_CHAT_EXTRAS
# The required and optional parts of each shape. A record has the first shape that fits.
_SHAPES: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = (
    (("messages", "chosen", "rejected"), _CHAT_EXTRAS),
    (("messages",), ("completion", *_CHAT_EXTRAS)),
    (("prompt", "chosen", "rejected"), _PROMPT_EXTRAS),
    (("prompt", "completion"), _PROMPT_EXTRAS),
    (("chosen", "rejected"), _CHAT_EXTRAS),
    (("chat",), _CHAT_EXTRAS),
    (("prompt", "chosen"), _PROMPT_EXTRAS),
    (("text",), ()),
)
_SHOWN_NAMES = 12


@dataclass(frozen=True)
class Shape:
    """Maps the parts of a record, such as its prompt, to the names of their fields."""

    fields: Mapping[str, str]
    unused: tuple[str, ...] = ()

    @cached_property
    def description(self) -> str:
        return ", ".join(
            part if plain_name(name) == part else f"{part} from {name.strip()!r}"
            for part, name in self.fields.items()
        )


def known_fields(names: Sequence[str], spec: DataSpec) -> int:
    """Return how many of these names make a shape, or 0 if they make none."""
    return len(_candidates(names, spec) or ())


def find_shape(names: Sequence[str], spec: DataSpec, place: Place) -> Shape:
    """Return the shape that these names make. Raise if there is none, or more than one."""
    if (candidates := _candidates(names, spec)) is None:
        raise no_shape(names, spec, place)
    candidates.pop("rejected", None)
    if "messages" in candidates and len(candidates.get("completion", ())) > 1:
        del candidates["completion"]
    for part, found in candidates.items():
        if len(found) > 1 and part != "pictures":
            advice = f"give --{part}-column" if part in _flags(spec) else "rename one"
            raise place.error(f"both {found[0]!r} and {found[1]!r} could be the {part}: {advice}")
    fields = {part: found[0] for part, found in candidates.items()}
    unused = tuple(name for name in names if name.strip() and name not in fields.values())
    answers = [name for name in unused if plain_name(name) in _NAMES["completion"]]
    if "text" in fields and answers and not spec.names_columns:
        text, answer = fields["text"].strip(), answers[0].strip()
        raise place.error(
            f"it has {text!r} and {answer!r}. To teach one as the answer to the other, give "
            f"--prompt-column {text} --completion-column {answer}; to teach only the text, "
            f"--text-column {text}"
        )
    return Shape(fields, unused)


def no_shape(names: Sequence[str], spec: DataSpec, place: Place) -> InputError:
    shown = ", ".join(repr(name.strip()[:40]) for name in names[:_SHOWN_NAMES]) or "nothing"
    for part, wanted in _flags(spec).items():
        if wanted and plain_name(wanted) not in map(plain_name, names):
            return place.error(f"--{part}-column {wanted!r} is not among {shown}")
    return place.error(
        f"it has {shown}, and not text, prompt and completion, or messages: name the columns with "
        "--text-column, --prompt-column and --completion-column, or --messages-column"
    )


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip(":").casefold())


def _flags(spec: DataSpec) -> dict[str, str | None]:
    parts = "text", "prompt", "completion", "messages"
    return {part: getattr(spec, f"{part}_column") for part in parts}


def _candidates(names: Sequence[str], spec: DataSpec) -> dict[str, list[str]] | None:
    given = {part: name for part, name in _flags(spec).items() if name}
    plain = {name: plain_name(name) for name in names}

    def named(part: str, free: Sequence[str]) -> list[str]:
        if given.get(part) in free:
            return [name for name in free if name == given[part]]
        first, *others = [plain_name(given[part])] if part in given else _NAMES[part]
        if part == "prompt" and "input" in others and len({*map(plain.get, free)} & {*others}) > 1:
            others.remove("input")  # it is then Alpaca's context field
        if part == "completion" and "q" in plain.values() and part not in given:
            others.append("a")  # which is otherwise one of several choices
        exact = [name for name in free if plain[name] == first]
        return exact or [name for name in free if plain[name] in others]

    for needed, optional in _SHAPES:
        if given.keys() <= set(needed) and not (given and "chosen" in needed):
            found: dict[str, list[str]] = {}
            # Columns that are named by flag get nothing added to them, but for a chat's tools.
            optional = ("tools",) * ("messages" in given) if given else optional
            for part in sorted(needed + optional, key=lambda each: each not in given):
                taken = {name for each in found.values() for name in each}
                found[part] = named(part, [name for name in names if name not in taken])
            if all(found[part] for part in needed):
                return {part: found[part] for part in needed + optional if found.get(part)}
    return None
