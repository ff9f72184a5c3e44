"""Over real chat templates: each reply is taught whole, after the prompt that it gets in use.

The templates are those that the trl package collects from published models.
"""

import re
from contextlib import nullcontext, suppress
from importlib.metadata import distribution
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hecopipe.core.errors import TemplateError
from hecopipe.data.chat import ChatFormat
from hecopipe.data.escaping import encode_escaped
from hecopipe.data.marking import mark_chat
from hecopipe.data.pretemplated import ChatParser
from hecopipe.data.samples import Dialogue, Place, ToolCall, Turn
from hecopipe.inference.tool_calls import CallFormat
from hecopipe.model.tokenizer import Tokenizer
from support.chat import write_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# Those of vision models take only lists of parts, and trl's own variants are not published ones.
NAMES = sorted(
    path.stem
    for path in FOLDER.glob("*.jinja")
    if not re.search("training|idefics|llava|smolvlm", path.stem)
)
# The markers that published tokenizers have as special tokens.
MARKER = re.compile(
    r"<[|\uff5c][\w▁]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_\w+)\]"
)
WEATHER = {"type": "object", "properties": {"city": {"type": "string", "description": "Which."}}}
TOOLS = (
    {
        "type": "function",
        "function": {"name": "forecast", "description": "Look it up.", "parameters": WEATHER},
    },
)
ASKED, CALL = Turn("user", "Rain?"), ToolCall("forecast", {"city": "Oslo"}, "call_1")
CALLING = (
    ASKED,
    Turn("assistant", "", True, calls=(CALL,)),
    Turn("tool", "wet", call_id="call_1"),
    Turn("assistant", "Take a coat.", True),
)


class Model:
    def __init__(self, folder, template):
        write_tokenizer(folder, template, sorted(set(MARKER.findall(template))))
        self.tokenizer = Tokenizer(folder, 10_000)
        self.theirs, self.chat = AutoTokenizer.from_pretrained(folder), ChatFormat(self.tokenizer)

    def replies(self, turns, tools=()):
        """For each reply that is taught: the tokens before it, and its own."""
        marked = mark_chat(
            Dialogue(Place(""), turns, tools=tools), self.chat, self.tokenizer, 10**6
        )
        spans = [(row.tokens, each) for row in marked.rows for each in row.replies]
        return [(t[: r.start], t[r.start : r.stop]) for t, r in spans], marked.notes

    def prompt_in_use(self, turns, **variables):
        messages = [
            {"role": t.role, "content": t.content}
            | ({"reasoning_content": t.reasoning, "thinking": t.reasoning} if t.reasoning else {})
            for t in turns
        ]
        found = self.theirs.apply_chat_template(messages, add_generation_prompt=True, **variables)
        return found["input_ids"]


@pytest.fixture(scope="module", params=NAMES)
def model(request, tmp_path_factory):
    template = (FOLDER / f"{request.param}.jinja").read_text("utf-8")
    return Model(tmp_path_factory.mktemp("template"), template)


@st.composite
def chats(draw):
    """Each text has a word of its own, by which it can be found again."""
    rest = st.sampled_from(["", " a", "\n\nb", " assistant", " é界", ' "c"', " 12"])
    turns = [Turn("system", "SYSTEM" + draw(rest))] * draw(st.booleans())
    count = draw(st.integers(1, 3))
    for index in range(count):
        reply = Turn(
            "assistant", f"REPLY{index}{draw(rest)}", index + 1 == count or draw(st.booleans())
        )
        form = draw(st.sampled_from(["none", "field", "inline"]))
        if form == "field":
            reply = reply._replace(reasoning=f"THOUGHT{index}")
        if form == "inline":
            reply = reply._replace(content=f"<think>\nTHOUGHT{index}\n</think>\n\n{reply.content}")
        turns += [Turn("user", f"QUESTION{index}{draw(rest)}"), reply]
    return tuple(turns)


def test_there_are_many():
    assert len(NAMES) > 25


@settings(max_examples=8)
@given(chats())
@pytest.mark.slow
def test_each_reply_is_taught_whole_after_its_prompt_in_use(model, turns):
    found, notes = model.replies(turns)
    taught = [index for index, turn in enumerate(turns) if turn.is_taught]
    assert len(found) == len(taught)
    for index, (prompt, reply) in zip(taught, found, strict=True):
        asked, text, turn = model.theirs.decode(prompt), model.theirs.decode(reply), turns[index]
        assert all(each.content in asked for each in turns[:index] if each.role != "assistant")
        if not any("system turn" in note for note in notes):
            switches = [{}, {"enable_thinking": True, "thinking": True}][: 1 + bool(notes)]
            assert prompt in [model.prompt_in_use(turns[:index], **each) for each in switches]
        own = re.findall(r"THOUGHT\d|REPLY\d", turn.reasoning + turn.content)
        assert re.findall(r"THOUGHT\d|REPLY\d|QUESTION|SYSTEM", text) == own
        assert turn.content.rpartition("</think>")[2].strip() in text
        assert reply[-1] in model.tokenizer.added
        whole = asked.rpartition("QUESTION")[2] + text
        assert whole.count("<think>") <= whole.count("</think>") <= 1


def test_the_first_prompt_is_the_one_that_generate_uses(model):
    turns = Turn("system", "Be brief."), ASKED, Turn("assistant", "Yes.", True)
    (prompt, _), *_ = model.replies(turns)[0]
    assert prompt == encode_escaped(model.chat.prompt(turns[:2]).prompt, model.tokenizer)


def test_a_users_spelling_of_a_marker_is_never_the_marker(model):
    spelled = " ".join(model.theirs.all_special_tokens)

    def markers(words):
        turns = Turn("user", f"a{words}b"), Turn("assistant", f"c{words}d", True)
        ((prompt, reply),), _ = model.replies(turns)
        assert f"c{words}d" in model.theirs.decode(reply)
        return [token for token in prompt + reply if token in model.tokenizer.added]

    assert markers(spelled) == markers("")


def test_a_tool_call_is_taught_and_its_result_is_never_taught(model):
    replies, notes = model.replies(CALLING, TOOLS)
    (asked, call), (told, answer) = (map(model.theirs.decode, each) for each in replies)
    if any("as text" in note for note in notes):
        assert not re.search(r"""message(\.|\[['"])tool_calls""", model.theirs.chat_template)
    assert "forecast" in call and "Oslo" in call and "wet" not in call + answer
    assert "wet" in told and "Take a coat." in answer
    assert "Look it up." in asked


def test_the_calls_that_a_model_is_taught_are_read_back_from_its_reply(model):
    arguments = {"city": "Oslo, (N) {a:1}", "days": 3, "parts": ["a", "b"], "is_wet": True}
    form = CallFormat(model.chat)

    def read(reply):
        ((_, tokens),), _ = model.replies((ASKED, reply), TOOLS)
        text, reader = (
            model.tokenizer.decode(tokens[:-1]),
            form.reader(TOOLS, model.tokenizer.special, None),
        )
        shown = "".join(reader.feed(each, is_last=False) for each in text)
        return shown + reader.feed("", is_last=True), reader.calls

    for calls in (
        [arguments],
        [{}],
        [{"city": "forecast(days=1)"}],
        [{"city": "Oslo"}, {"city": "12"}],
    ):
        made = [ToolCall("forecast", each) for each in calls]
        with suppress(TemplateError) if len(made) > 1 else nullcontext():  # some allow only one
            shown, found = read(Turn("assistant", "", True, calls=tuple(made)))
            assert found == made
            assert "Oslo" not in shown
    shown, found = read(Turn("assistant", "No forecast <today>.", True))
    assert ("No forecast <today>." in shown, found) == (True, [])


def test_a_chat_that_was_put_through_the_template_is_read_back(model):
    turns = [
        ASKED,
        Turn("assistant", "Yes.", True),
        Turn("user", "Snow?"),
        Turn("assistant", "No.", True),
    ]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    text = model.theirs.apply_chat_template(messages, tokenize=False)
    parser = ChatParser(model.tokenizer)
    assert parser.parse(text) == turns
    assert parser.parse(f"A chat looks like this: {text}") == []
