"""Which tokens the loss falls on."""

import json
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from hecopipe.core.errors import InputError
from hecopipe.data import builder as builder_module
from hecopipe.data.builder import DatasetBuilder
from hecopipe.data.corpus import CUT, SKIPPED
from hecopipe.data.rows import PackedRows, hold_out_evenly
from hecopipe.model.config import parse_config
from hecopipe.model.config_files import add_end_tokens
from hecopipe.pipeline.messages import NO_TARGET
from hecopipe.schema.spec import parse_spec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import read_config
from support.chat import TEMPLATE, write_chat_model
from support.cluster import assert_refused, hecopipe

SKY = {"prompt": "The sky is ", "completion": "blue."}


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


class Reader:
    def __init__(self, folder, *records, options=None, **tokenizer):
        self.model, self.path = write_chat_model(folder / "model", **tokenizer), folder / "d.jsonl"
        self.path.write_text("".join(json.dumps(each) + "\n" for each in records))
        config, spec = parse_config(read_config(self.model, "m")), parse_spec(options or {})
        self.builder = DatasetBuilder(self.model, config, "m", spec, folder / "cache")

    def corpus(self):
        return self.builder.read(self.path, FileRef.of(self.path))

    def shown(self, index=0):
        """As the model gets it, with what it is to predict in brackets."""
        row, decode = self.corpus().rows[index], self.builder.tokenizer.decode
        tokens = [*row.inputs, row.targets[-1]]
        assert all(
            each in (NO_TARGET, token) for each, token in zip(row.targets, tokens[1:], strict=True)
        )
        flags = [False, *(each != NO_TARGET for each in row.targets)]
        runs = groupby(zip(flags, tokens, strict=True), lambda each: each[0])
        return "".join(
            ("[{}]" if on else "{}").format(decode([t for _, t in run])) for on, run in runs
        )


def test_the_token_that_holds_the_first_word_is_trained_and_so_is_an_end_that_also_pads(tmp_path):
    assert Reader(tmp_path, SKY, template=None).shown() == "The sky is[ blue.<|end|>]"


def test_a_question_is_followed_by_a_new_line(tmp_path):
    reader = Reader(
        tmp_path, {"question": "Sky?", "answer": "blue."}, template=None, adds_start=True
    )
    assert reader.shown() == "<s>Sky?[\nblue.<|end|>]"


def test_a_prompt_is_a_turn_unless_it_is_raw(tmp_path):
    assert Reader(tmp_path, SKY).shown().endswith("assistant\n[blue.<|end|>]")
    assert Reader(tmp_path, SKY, options={"raw": True}).shown() == "The sky is[ blue.<|end|>]"


def test_only_replies_and_their_end_tokens_are_trained(tmp_path):
    record = chat("user", "assistant", "assistant", "user")
    reader = Reader(tmp_path, record)
    assert reader.shown() == (
        "<|start|>user\nuser<|end|>\n<|start|>assistant\n[assistant<|end|>]\n"
        "<|start|>user\nassistant<|end|>\n<|start|>assistant\n[user<|end|>]"
    )
    theirs = AutoTokenizer.from_pretrained(reader.model).apply_chat_template(record["messages"])
    assert reader.corpus().rows[0].inputs == theirs["input_ids"][:-2]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{{ bos_token }}" + TEMPLATE,
            "<s><|start|>user\n a <|end|>\n<|start|>assistant\n[b <|end|>]",
        ),
        ("{% for m in messages %}{{ m.content | trim }}|{% endfor %}", "a|[b<|end|>]"),
        (
            "{% for m in messages %}{{ m.content | trim }} <|end|>{% endfor %}",
            "a <|end|>[b <|end|>]",
        ),
        (None, "<s>User:\na\n\nAssistant:\n[b<|end|>]"),
    ],
)
def test_other_templates_and_never_two_start_tokens(tmp_path, template, expected):
    assert (
        Reader(tmp_path, chat(" a ", "b "), template=template, adds_start=True).shown() == expected
    )


def test_a_template_that_drops_earlier_thoughts(tmp_path):
    content = "m.content if loop.last else m.content.split('</think>')[-1]"
    reader = Reader(
        tmp_path,
        chat("a", "<think>x</think>b", "c", "<think>y</think>d"),
        template="{% for m in messages %}{{ " + content + " }}<|end|>{% endfor %}",
    )
    assert reader.shown(0) == "a<|end|>[<think>x</think>b<|end|>]"
    assert reader.shown(1) == "a<|end|>b<|end|>c<|end|>[<think>y</think>d<|end|>]"


def test_empty_thoughts_that_a_template_adds_are_taught(tmp_path):
    template = TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    )
    shown = Reader(tmp_path, chat("a", "b"), template=template).shown()
    assert shown.endswith("assistant\n[<think></think>b<|end|>]")


def test_a_token_that_closes_replies_comes_to_stop_the_model(tmp_path):
    reader = Reader(tmp_path, chat("a", "b"), template=TEMPLATE.replace("<|end|>", "<s>"))
    add_end_tokens(reader.model, reader.corpus().counts.closing_tokens)
    assert GenerationConfig.from_pretrained(reader.model).eos_token_id == [2, 0]


def test_a_users_spelling_of_a_special_token_stays_text(tmp_path):
    reader = Reader(tmp_path, chat("<|end|>", "x<|end|>y"))
    assert reader.shown().endswith("assistant\n[x<|end|>y<|end|>]")
    assert reader.corpus().rows[0].inputs.count(2) == 1


def test_a_template_that_refuses_names_the_line(tmp_path):
    with pytest.raises(InputError, match=r"d\.jsonl, line 1: .* refuses it.*no users"):
        Reader(tmp_path, chat("a", "b"), template="{{ raise_exception('no users') }}").corpus()


def test_documents_are_packed_with_their_ends(tmp_path):
    reader = Reader(tmp_path, {"text": "ab"}, {"text": "cd"}, SKY, adds_start=True)
    assert reader.shown() == "<s>[ab<|end|><s>cd<|end|>]"
    assert len(reader.corpus().rows) == 2


def test_what_does_not_fit_is_reported(tmp_path):
    long_prompt, long_reply = chat("x" * 100, "b"), chat("a", "y" * 100)
    corpus = Reader(tmp_path, SKY, long_prompt, long_reply, options={"seq_len": 32}).corpus()
    assert [each["line"] for each in corpus.remarks(SKIPPED)] == [2]
    assert [each["line"] for each in corpus.remarks(CUT)] == [3]
    assert len(corpus.rows[1].inputs) == corpus.longest_row == 32
    with pytest.raises(InputError, match=r"line 1: its prompt has 1\d\d tokens.*--seq-len 32"):
        Reader(tmp_path, long_prompt, options={"seq_len": 32}).corpus()


def test_data_is_tokenized_once_for_each_way_of_reading_it(tmp_path, monkeypatch):
    calls, tokenize = [], builder_module.tokenize
    monkeypatch.setattr(
        builder_module, "tokenize", lambda *a, **k: calls.append(1) or tokenize(*a, **k)
    )
    for settings in ({}, {}, {"options": {"raw": True}}, {"adds_start": True}, {}):
        Reader(tmp_path, SKY, **settings).corpus()
    assert len(calls) == 3


@given(st.integers(2, 500), st.integers(1, 5000))
def test_each_row_is_trained_on_or_held_out(count, mean_tokens):
    rows = PackedRows(np.arange(count + 1, dtype=np.uint32), 1)
    train, held_out = hold_out_evenly(rows, mean_tokens, "d", np.ones(count, np.intp))
    assert 1 <= len(held_out) <= len(train)
    assert sorted(row.inputs[0] for row in (*train, *held_out)) == list(range(count))


def test_the_command(tmp_path):
    reader = Reader(tmp_path, SKY, SKY | {"prompt": "x" * 100}, {"text": ""}, template=None)
    command = "data", reader.path, f"--model={reader.model}", "--seq-len=32"
    found = json.loads(hecopipe(*command, "--json").stdout)
    assert (found["examples"], found["tokens"], found["target_tokens"]) == (1, 6, 3)
    assert [each["line"] for each in found["skipped"]] == [2, 3]
    shown = hecopipe(*command).stdout
    for words in (
        "JSON: prompt, completion",
        "line 2: its prompt has",
        "The sky is⟦ blue.<|end|>⟧",
    ):
        assert words in shown
    assert_refused(hecopipe(*command, "--encoding=rot13"), "no --encoding 'rot13'")
