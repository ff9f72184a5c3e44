"""Tokenizing a dialogue into rows, and marking the tokens that count in the loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import takewhile

from hecopipe.data.chat import ChatFormat, Exchange
from hecopipe.data.escaping import encode_escaped
from hecopipe.data.samples import Dialogue
from hecopipe.model.tokenizer import Tokenizer


@dataclass
class MarkedRow:
    tokens: list[int]
    replies: list[range]  # the indices of the tokens that count in the loss


@dataclass
class Marked:
    rows: list[MarkedRow] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)


def mark_chat(dialogue: Dialogue, chat: ChatFormat, tokenizer: Tokenizer, limit: int) -> Marked:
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
        prompt, reply = _encode(exchange, tokenizer)
        is_continued = rows and prompt[: len(rows[-1].tokens)] == rows[-1].tokens
        earlier = rows.pop().replies if is_continued else []
        tokens = prompt + reply
        rows.append(MarkedRow(tokens, [*earlier, range(len(prompt), len(tokens))]))
    return marked


def mark_completion(dialogue: Dialogue, tokenizer: Tokenizer) -> Marked:
    """Return a prompt and its completion as one row, with no template. The separator between them
    counts in the loss too, so that a bare question is enough to get the answer."""
    asked = "\n\n".join(turn.content for turn in dialogue.turns[:-1])
    answer = (dialogue.joint or "") + dialogue.turns[-1].content
    prompt, whole, alone = tokenizer.encode_all([asked, asked + answer, answer])
    if asked[-1].isspace():  # that space belongs to the next word's token
        pairs = zip(prompt, whole, strict=False)
        prompt = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
    tokens = tokenizer.start + prompt + reply + tokenizer.end
    return Marked([MarkedRow(tokens, [range(len(tokenizer.start + prompt), len(tokens))])])


def _encode(exchange: Exchange, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the prompt's tokens, exactly as generation would encode it alone, and the reply's."""
    prompt = encode_escaped(exchange.prompt, tokenizer)
    whole = encode_escaped(exchange.prompt + exchange.reply, tokenizer)
    if whole[: len(prompt)] == prompt:
        return prompt, whole[len(prompt) :]
    return prompt, encode_escaped(exchange.reply, tokenizer)
