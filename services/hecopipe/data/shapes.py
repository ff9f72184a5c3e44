"""Which of a record's fields hold what, and the sample that they make."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hecopipe.data.samples import (
    MOST_RECORD_CHARACTERS,
    Dialogue,
    Document,
    Place,
    Sample,
    Skipped,
    Turn,
)
from hecopipe.data.turns import Unusable, checked_text, is_turn, read_history, read_turns
from hecopipe.errors import InputError
from hecopipe.spec import DataSpec

# A field is known by any of these names. The first wins over the rest.
_NAMES = {
    "messages": ("messages", "conversations"),
    "chat": ("conversation", "chat", "dialogue"),
    "prompt": ("prompt", "instruction", "question", "questions", "query", "input", "user", "q"),
    "completion": ("completion", "output", "response", "answer", "answers", "reply", "assistant"),
    "text": ("text", "content", "document", "body"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
}
# The first that a record has is its shape: what it needs, and what it may have as well.
_SHAPES = (
    (("messages",), ("system",)),
    (("prompt", "completion"), ("context", "system", "history")),
    (("chat",), ("system",)),
    (("text",), ()),
)
_SHOWN_NAMES = 12


@dataclass(frozen=True)
class Shape:
    fields: Mapping[str, str]  # for each part, its name in the file

    def __str__(self) -> str:
        return ", ".join(
            part if _plain(name) == part else f"{part} from {name.strip()!r}"
            for part, name in self.fields.items()
        )

    def sample(self, place: Place, record: Mapping[str, Any]) -> Sample:
        try:
            return self._sample(place, record)
        except Unusable as reason:
            return Skipped(place, str(reason))

    def _sample(self, place: Place, record: Mapping[str, Any]) -> Sample:
        def text(part: str, *, is_needed: bool = True) -> str:
            name = self.fields.get(part)
            found = checked_text(record[name], repr(name.strip()), place) if name else ""
            if name and is_needed and not found.strip():
                raise Unusable(f"{name.strip()!r} is empty")
            return found if found.strip() else ""

        if "text" in self.fields:
            if is_turn(record):
                raise place.error('it is one turn: put each conversation in a list, as "messages"')
            if len(whole := text("text")) > MOST_RECORD_CHARACTERS:
                raise place.too_long()
            return Document(place, [whole])
        turns = [Turn("system", system)] if (system := text("system", is_needed=False)) else []
        if name := self.fields.get("messages") or self.fields.get("chat"):
            said = read_turns(record[name], name.strip(), place)
            dialogue = Dialogue(place, (*(turns if said[0].role != "system" else ()), *said))
        else:
            question = "\n\n".join(filter(None, (text("prompt"), text("context", is_needed=False))))
            earlier = read_history(record.get(self.fields.get("history", "")), place)
            turns += (
                *earlier,
                Turn("user", question),
                Turn("assistant", text("completion"), is_taught=True),
            )
            is_verbatim = _plain(self.fields["prompt"]) == "prompt" or question[-1].isspace()
            dialogue = Dialogue(
                place, tuple(turns), None if earlier else "" if is_verbatim else "\n"
            )
        if sum(len(turn.content) for turn in dialogue.turns) > MOST_RECORD_CHARACTERS:
            raise place.too_long()
        return dialogue


def known_fields(names: Sequence[str], spec: DataSpec) -> int:
    """How many make a shape; 0 if there is none."""
    return len(_candidates(names, spec) or ())


def find_shape(names: Sequence[str], spec: DataSpec, place: Place) -> Shape:
    if (candidates := _candidates(names, spec)) is None:
        raise no_shape(names, spec, place)
    for part, found in candidates.items():
        if len(found) > 1:
            way_out = f"--{part}-column" if part in _flags(spec) else "another name for one"
            raise place.error(
                f"both {found[0]!r} and {found[1]!r} could be the {part}: give {way_out}"
            )
    return Shape({part: found[0] for part, found in candidates.items()})


def no_shape(names: Sequence[str], spec: DataSpec, place: Place) -> InputError:
    shown = ", ".join(repr(name.strip()[:40]) for name in names[:_SHOWN_NAMES]) or "nothing"
    for part, wanted in _flags(spec).items():
        if wanted and _plain(wanted) not in map(_plain, names):
            return place.error(f"--{part}-column {wanted!r} is not among {shown}")
    return place.error(
        f"it has {shown}, and not text, prompt and completion, or messages: name the columns with "
        "--text-column, --prompt-column and --completion-column, or --messages-column"
    )


def _flags(spec: DataSpec) -> dict[str, str | None]:
    parts = "text", "prompt", "completion", "messages"
    return {part: getattr(spec, f"{part}_column") for part in parts}


def _candidates(names: Sequence[str], spec: DataSpec) -> dict[str, list[str]] | None:
    given = {part: name for part, name in _flags(spec).items() if name}

    def named(part: str, free: Sequence[str]) -> list[str]:
        if given.get(part) in free:
            return [name for name in free if name == given[part]]
        first, *others = [_plain(given[part])] if part in given else _NAMES[part]
        if part == "prompt" and "input" in others and len({*map(_plain, free)} & {*others}) > 1:
            others.remove("input")  # it is then Alpaca's
        if part == "completion" and "q" in map(_plain, names) and part not in given:
            others.append("a")  # which is otherwise one of several choices
        exact = [name for name in free if _plain(name) == first]
        return exact or [name for name in free if _plain(name) in others]

    for needed, optional in _SHAPES:
        if given.keys() <= set(needed):
            found: dict[str, list[str]] = {}
            # Columns that are named by flag get nothing added to them.
            for part in sorted(needed + optional * (not given), key=lambda each: each not in given):
                taken = {name for each in found.values() for name in each}
                found[part] = named(part, [name for name in names if name not in taken])
            if all(found[part] for part in needed):
                return {part: found[part] for part in needed + optional if found.get(part)}
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip(":").casefold())
