"""A dialogue as rows of tokens, with the tokens marked that the loss falls on."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import takewhile

from hecopipe.data.chat import ChatFormat, Exchange
from hecopipe.data.samples import Dialogue
from hecopipe.data.vocabulary import Vocabulary, encode_escaped


@dataclass
class MarkedRow:
    tokens: list[int]
    replies: list[range]  # the places of the tokens that are taught


@dataclass
class Marked:
    rows: list[MarkedRow] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)


def mark_chat(dialogue: Dialogue, chat: ChatFormat, vocabulary: Vocabulary, limit: int) -> Marked:
    """Return a row for each reply, or one for several where a reply's prompt continues the row.

    Once a prompt is over `limit` tokens, only the last reply is marked, to tell the length needed.
    """
    marked, turns = Marked(), dialogue.turns
    rows = marked.rows
    for index in (index for index, turn in enumerate(turns) if turn.is_taught):
        if rows and rows[-1].replies[-1].start > limit and index + 1 < len(turns):
            continue
        exchange = chat.exchange(turns[: index + 1], dialogue.tools)
        marked.notes.update(exchange.notes)
        prompt, reply = _encode(exchange, vocabulary)
        is_continued = rows and prompt[: len(rows[-1].tokens)] == rows[-1].tokens
        earlier = rows.pop().replies if is_continued else []
        tokens = prompt + reply
        rows.append(MarkedRow(tokens, [*earlier, range(len(prompt), len(tokens))]))
    return marked


def mark_completion(dialogue: Dialogue, vocabulary: Vocabulary) -> Marked:
    """Return a prompt and its completion with no template. The joint between them is taught too,
    so that a bare question is enough to get the answer."""
    asked = "\n\n".join(turn.content for turn in dialogue.turns[:-1])
    answer = (dialogue.joint or "") + dialogue.turns[-1].content
    prompt, whole, alone = vocabulary.encode_all([asked, asked + answer, answer])
    if asked[-1].isspace():  # that space belongs to the next word's token
        pairs = zip(prompt, whole, strict=False)
        prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
    tokens = vocabulary.start + prompt + reply + vocabulary.end
    return Marked([MarkedRow(tokens, [range(len(vocabulary.start + prompt), len(tokens))])])


def _encode(exchange: Exchange, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The prompt gets the tokens that it has in use, where no reply follows it yet."""
    prompt = encode_escaped(exchange.prompt, vocabulary)
    whole = encode_escaped(exchange.prompt + exchange.reply, vocabulary)
    if whole[: len(prompt)] == prompt:
        return prompt, whole[len(prompt) :]
    return prompt, encode_escaped(exchange.reply, vocabulary)
