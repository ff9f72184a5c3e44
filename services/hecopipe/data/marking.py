"""A dialogue as tokens, with those marked that the loss falls on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from hecopipe.data.samples import Dialogue, Turn
from hecopipe.errors import InputError

Span = tuple[int, int]
Encoded = tuple[list[int], list[Span]]  # the tokens, and the characters that each stands for

# Unicode keeps these for a program's own use. They show where a template puts each content.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKS = re.compile(f"{_OPEN}(\\d+){_OPEN}(.*?){_CLOSE}", re.DOTALL)


class Vocabulary(Protocol):
    start: list[int]
    end: list[int]
    has_template: bool
    special: re.Pattern[str]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]: ...

    def locate_all(self, texts: Sequence[str], *, as_text: bool) -> list[Encoded]:
        """Unless `as_text`, what spells a special token becomes one."""

    def render(self, turns: Sequence[tuple[str, str]], *, opens_reply: bool = False) -> str: ...


@dataclass(frozen=True)
class Script:
    text: str
    taught: Sequence[Span]
    # What a template put around: None if it is all the user's.
    contents: Sequence[Span] | None = None
    lacks_end: bool = True


def script_of(dialogue: Dialogue, vocabulary: Vocabulary, *, raw: bool) -> Script:
    if dialogue.joint is None or (vocabulary.has_template and not raw):
        try:
            return chat_script(dialogue.turns, vocabulary)
        except InputError as error:
            raise dialogue.place.error(str(error)) from None
    # The joint is taught too, so that a bare question is enough to get the answer.
    prompt = "\n\n".join(turn.content for turn in dialogue.turns[:-1])
    text = prompt + dialogue.joint + dialogue.turns[-1].content
    return Script(text, [(len(prompt), len(text))])


def chat_script(
    turns: Sequence[Turn], vocabulary: Vocabulary, *, opens_reply: bool = False
) -> Script:
    """Most templates do not say where the replies are, so that is found out."""
    text = vocabulary.render([turn[:2] for turn in turns], opens_reply=opens_reply)
    marked = [(turn.role, _marked(index, turn.content)) for index, turn in enumerate(turns)]
    spans = _find_marks(vocabulary.render(marked, opens_reply=opens_reply), text)
    spans = spans or _find_contents(turns, text)
    taught, lacks_end = [], False
    for index, (start, end) in spans.items():
        if turns[index].is_taught:
            following = min((each for each, _ in spans.values() if each >= end), default=len(text))
            closing = vocabulary.special.search(text, end, following)
            if closing and text[end : closing.start()].strip():
                closing = None
            taught.append((start, closing.end() if closing else end))
            lacks_end = closing is None
    if not (taught or opens_reply):
        raise InputError("the model's chat template leaves out the replies")
    if taught:
        taught[-1] = _reply_start(turns[:-1], text, taught[-1][0], vocabulary), taught[-1][1]
    return Script(
        text if opens_reply else text[: taught[-1][1]], taught, [*spans.values()], lacks_end
    )


def mark_all(
    scripts: Sequence[Script], vocabulary: Vocabulary
) -> list[tuple[list[int], NDArray[np.bool_]]]:
    """Each one's tokens, and whether each is taught. One that straddles the edge is."""
    bare = [each for each in scripts if each.contents is None]
    usual = [s for s in scripts if s.contents is not None and not _spells_special(s, vocabulary)]
    found: dict[int, Encoded] = {}
    for group, as_text in ((bare, True), (usual, False)):
        encoded = vocabulary.locate_all([each.text for each in group], as_text=as_text)
        found.update(zip(map(id, group), encoded, strict=True))
    marked = []
    for script in scripts:
        tokens, offsets = found.get(id(script)) or _encode_in_parts(script, vocabulary)
        starts, ends = np.array(offsets).reshape(-1, 2).T
        is_taught = np.zeros(len(tokens), bool)
        for start, end in script.taught:
            is_taught |= (ends > start) & (starts < end)
        before = vocabulary.start if script.contents is None else []  # a template has its own
        after = vocabulary.end if script.lacks_end else []
        flags = np.concatenate([np.zeros(len(before), bool), is_taught, np.ones(len(after), bool)])
        marked.append((before + tokens + after, flags))
    return marked


def _reply_start(before: Sequence[Turn], text: str, start: int, vocabulary: Vocabulary) -> int:
    """What a template adds before the last reply, like empty thoughts, is the model's to say."""
    said = [turn[:2] for turn in before]
    opening = vocabulary.render(said, opens_reply=True) if said else text
    has_more = text.startswith(opening) and text[len(opening) : start].strip()
    return len(opening) if has_more and opening != vocabulary.render(said) else start


def _marked(index: int, content: str) -> str:
    """Inside its white space, which templates trim."""
    if not (core := content.strip()):
        return content
    return content.replace(core, f"{_OPEN}{index}{_OPEN}{core}{_CLOSE}", 1)


def _find_marks(marked: str, text: str) -> dict[int, Span]:
    """Nothing if the template did not treat the marked contents as it did the real ones."""
    if _MARKS.sub(lambda match: match[2], marked) != text:
        return {}
    spans, removed = {}, 0
    for match in _MARKS.finditer(marked):
        start = match.start() - removed
        spans[int(match[1])] = start, start + len(match[2])
        removed += len(match[0]) - len(match[2])
    return spans


def _find_contents(turns: Sequence[Turn], text: str) -> dict[int, Span]:
    """For templates that take contents apart, as those of reasoning models do. From the end, since
    they keep the last turn whole, and of the others at least what follows the thoughts."""
    spans, limit = {}, len(text)
    for index in reversed(range(len(turns))):
        content = turns[index].content.strip()
        first_word, answer = content.split(None, 1)[:1], content.rpartition("</think>")[2].strip()
        kept = content if content in text[:limit] else answer
        if not kept:
            continue
        if (start := text.rfind(kept, 0, limit)) < 0:
            raise InputError("the model's chat template changes a turn, so its place is unknown")
        end = start + len(kept)
        if kept != content and index == len(turns) - 1 and first_word[0].startswith("<think>"):
            start = min(start, max(0, text.rfind("<think>", 0, start)) or start)
        spans[index], limit = (start, end), start
    return dict(sorted(spans.items()))


def _spells_special(script: Script, vocabulary: Vocabulary) -> bool:
    return any(vocabulary.special.search(script.text, *span) for span in script.contents or ())


def _encode_in_parts(script: Script, vocabulary: Vocabulary) -> Encoded:
    """The template's special tokens are tokens, and the user's spelling of one stays text."""
    edges = [0]
    for match in vocabulary.special.finditer(script.text):
        if not any(a < match.end() and match.start() < b for a, b in script.contents or ()):
            edges += match.span()
    tokens: list[int] = []
    offsets: list[Span] = []
    for index, (start, end) in enumerate(zip(edges, [*edges[1:], len(script.text)], strict=True)):
        ((ids, spans),) = vocabulary.locate_all([script.text[start:end]], as_text=index % 2 == 0)
        tokens += ids
        offsets += ((start + a, start + b) for a, b in spans)
    return tokens, offsets
