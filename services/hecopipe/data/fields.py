"""Conversion of a record's fields into a document or a dialogue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from hecopipe.data.samples import (
    MAX_RECORD_CHARACTERS,
    Dialogue,
    Document,
    Place,
    Sample,
    Skipped,
    Turn,
    Unusable,
)
from hecopipe.data.shapes import Shape, plain_name
from hecopipe.data.tools import read_tools
from hecopipe.data.turns import holds_turns, is_turn, read_history, read_turns, teachable
from hecopipe.data.values import as_text, checked_text, is_missing, is_off, parsed

_BAD_LABELS = {"bad", "rejected", "undesirable"}
_ADVICE = "To teach it anyway, name the columns to use, as with --prompt-column"


def read_sample(shape: Shape, place: Place, record: Mapping[str, Any]) -> tuple[Sample, set[str]]:
    """Return a record's sample, and notes on what in the record is not used."""
    fields = _Fields(shape, place, record)
    try:
        return fields.document() if "text" in shape.fields else fields.dialogue(), fields.notes
    except Unusable as reason:
        return Skipped(place, str(reason)), set()


class _Fields:
    def __init__(self, shape: Shape, place: Place, record: Mapping[str, Any]) -> None:
        self._place, self._record = place, record
        self._names = {part: name.strip() for part, name in shape.fields.items()}
        self._values = {part: record[name] for part, name in shape.fields.items()}
        self.notes: set[str] = set()
        for name in shape.unused:
            if name not in record or not is_missing(record[name]):  # Parquet omits unused columns
                self._note_unused(name.strip())

    def document(self) -> Document:
        if is_turn(self._record):
            raise self._place.error('it is one turn: list the turns of each chat under "messages"')
        text = checked_text(self._values["text"], self._names["text"], self._place)
        if not text.strip():
            raise Unusable(f"{self._names['text']!r} is empty")
        if len(text) > MAX_RECORD_CHARACTERS:
            raise self._place.too_long()
        return Document(self._place, [text])

    def dialogue(self) -> Dialogue:
        self._check_usable()
        turns, joint = self._exchange() if "prompt" in self._names else (self._chat(), None)
        if system := self._text("system", is_needed=False):
            if turns[0].role != "system":
                turns.insert(0, Turn("system", system))
            elif turns[0].content.strip() != system.strip():
                self._note_unused(self._names["system"])
        if sum(len(turn.content + turn.reasoning) for turn in turns) > MAX_RECORD_CHARACTERS:
            raise self._place.too_long()
        tools = read_tools(self._values.get("tools"), self._names.get("tools", ""), self._place)
        if not (tools or is_missing(parsed(self._values.get("tools")))):
            self._note_unused(self._names["tools"])
        return Dialogue(self._place, teachable(turns, self.notes), None if tools else joint, tools)

    def _check_usable(self) -> None:
        label = self._values.get("label")
        if is_off(label) or str(label).strip().lower() in _BAD_LABELS:
            raise Unusable(
                f"its {self._names['label']!r} is {str(label).strip().lower()}, which marks a "
                f"bad answer. {_ADVICE}"
            )
        if not is_missing(parsed(self._values.get("pictures"))):
            raise Unusable(
                f"it depends on its {self._names['pictures']!r}, which a language model cannot "
                f"be shown. {_ADVICE}"
            )

    def _chat(self) -> list[Turn]:
        part = next((each for each in ("messages", "chat") if each in self._names), None)
        turns = self._turns(part) if part else []
        if "chosen" in self._names:
            return self._answered(turns, "chosen" if part else None)
        if not is_missing(self._values.get("completion")):
            if turns[-1].role != "assistant":
                return self._answered(turns, "completion")
            self._note_unused(self._names["completion"])
        return turns

    def _exchange(self) -> tuple[list[Turn], Literal["", "\n"] | None]:
        part = "chosen" if "chosen" in self._names else "completion"
        if holds_turns(self._values["prompt"]):
            for unused in {"context", "history"} & self._names.keys():
                self._note_unused(self._names[unused])
            return self._answered(self._turns("prompt"), part), None
        question = self._text("prompt")
        if context := self._text("context", is_needed=False):
            question += "\n\n" + context
        earlier = read_history(self._values.get("history"), self._place)
        turns = self._answered([*earlier, Turn("user", question)], part)
        if part == "completion":
            turns[: len(earlier)] = earlier  # Alpaca's history is taught too
        if len(turns) > 2 or turns[-1].reasoning or turns[-1].calls:
            return turns, None
        is_verbatim = plain_name(self._names["prompt"]) == "prompt" or question[-1].isspace()
        return turns, "" if is_verbatim else "\n"

    def _answered(self, prompt: list[Turn], part: str | None) -> list[Turn]:
        """Return the prompt and its answer. Only the answer is taught: a preference pair's prompt
        may hold the very reply that the pair corrects."""
        if part is None or holds_turns(self._values[part]):
            answer = self._turns(part or "chosen")
        else:
            reasoning = self._text("reasoning", is_needed=False)
            answer = [Turn("assistant", self._text(part), True, reasoning)]
        asked = [index + 1 for index, turn in enumerate(answer) if turn.role == "user"]
        if asked and answer[0].role != "assistant":  # it repeats the prompt
            prompt, answer = answer[: asked[-1]], answer[asked[-1] :]
        return [turn._replace(is_taught=False) for turn in prompt] + answer

    def _turns(self, part: str) -> list[Turn]:
        return read_turns(self._values[part], self._names[part], self._place, self.notes)

    def _text(self, part: str, *, is_needed: bool = True) -> str:
        text = as_text(self._values.get(part), self._names.get(part, ""), self._place)
        if is_needed and not text.strip():
            raise Unusable(f"{self._names[part]!r} is empty")
        return text if text.strip() else ""

    def _note_unused(self, name: str) -> None:
        self.notes.add(f"the field {name[:40]!r} is not used")
