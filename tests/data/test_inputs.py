"""What is taught is what the file means, and whatever is left out is reported."""

import json
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from hecopipe.client.inputs import Inputs
from hecopipe.client.origin import Origin
from hecopipe.core.errors import InputError
from hecopipe.data.builder import DatasetBuilder
from hecopipe.data.corpus import SKIPPED
from hecopipe.inference.text_processor import TextProcessor
from hecopipe.model.config import parse_config
from hecopipe.schema.serve_spec import GenerateSpec
from hecopipe.schema.spec import parse_spec
from hecopipe.storage.files import FileRef
from hecopipe.storage.model_files import read_config
from support.chat import write_chat_model
from support.cluster import assert_refused, hecopipe
from support.templated import write_templated_model

INPUTS = Path(__file__).parent / "inputs"
ASKED, ANSWERED = {"role": "user", "content": "Bins?"}, {"role": "assistant", "content": "Tuesday."}


class Read:
    """`rows` has each turn as (role: words), with what is taught in brackets."""

    def __init__(self, model, path, cache_folder, options):
        config = parse_config(read_config(model, "m"))
        builder = DatasetBuilder(model, config, "m", parse_spec(options), cache_folder)
        self.corpus = corpus = builder.read(path, FileRef.of(path))
        self.examples = corpus.counts.dialogues + corpus.counts.documents
        self.skipped = [(each["line"], each["reason"]) for each in corpus.remarks(SKIPPED)]
        self.said, self.rows = "\n".join(builder.remarks(corpus)), []
        for index in range(len(corpus.marked)):
            runs = groupby(zip(*corpus.marked.marked_tokens(index), strict=True), lambda t: t[1])
            text = "".join(
                ("[{}]" if on else "{}").format(builder.tokenizer.decode([t for t, _ in run]))
                for on, run in runs
            )
            text = re.sub(r"\n?<\|im_start\|>(\w+)\n", r"(\1: ", text)
            self.rows.append(text.replace("<|im_end|>", ")"))
        self.taught = [each for row in self.rows for each in re.findall(r"(?s)\[(.*?)\)\]", row)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: write_templated_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def read(model, tmp_path):
    def run(given, name="plain", **options):
        path = INPUTS / given if isinstance(given, str) else given
        if isinstance(given, list):
            (path := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, given)))
        return Read(model(name) if isinstance(name, str) else name, path, tmp_path / "c", options)

    return run


@pytest.mark.parametrize(
    ("file", "name", "rows", "said"),
    [
        ("kto.jsonl", "plain", ["(user: When is bin day?)(assistant: [Tuesday.)]"], "bad answer"),
        (
            "dpo-sharegpt.jsonl",
            "plain",
            [
                "(user: When is bin day?)(assistant: Friday, I guess.)(user: Are you sure?)"
                "(assistant: [Sorry: Tuesday.)]"
            ],
            "'rejected' is not used",
        ),
        (
            "dpo-alpaca.jsonl",
            "plain",
            [
                "(system: Be brief.)(user: Translate to French.\n\nGood morning)"
                "(assistant: [Bonjour)]"
            ],
            "'rejected' is not used",
        ),
        (
            "turn-flags.jsonl",
            "plain",
            ["(user: Bins?)(assistant: No idea.)(user: Please check.)(assistant: [Tuesday.)]"] * 3,
            "",
        ),
        (
            "pretemplated.jsonl",
            "plain",
            ["(user: When is bin day?)(assistant: [Tuesday.)]"],
            "is read as that chat",
        ),
        (
            "reasoning-field.jsonl",
            "thinking",
            ["(user: Six eggs, two break?)(assistant: [<think>Six less two.</think>Four.)]"],
            "",
        ),
        (
            "think.jsonl",
            "drops-thoughts",
            [
                "(user: Six eggs, two break?)"
                "(assistant: [<think>\nSix less two.\n</think>\n\nFour.)]"
            ],
            "",
        ),
        (
            "system-turn.jsonl",
            "drops-system",
            [
                "(system: Be brief.)(user: Key?)(assistant: [Under the pot.)](user: Bins?)"
                "(assistant: [Tuesday.)]"
            ],
            "",
        ),
        (
            "short-reply.jsonl",
            "thinking",
            [
                "(user: Bins: (a) Tuesday or (b) Friday?)"
                "(assistant: [<think>The rota says Tuesday.</think>a)]",
                "(user: Bins: (a) Tuesday or (b) Friday?)(assistant: a)(user: Why?)"
                "(assistant: [<think></think>The rota.)]",
            ],
            "",
        ),
        ("parts-value.jsonl", "plain", ["(user: When is bin day?)(assistant: [Tuesday.)]"], ""),
        (
            "parts-glued.jsonl",
            "plain",
            ["(user: Read this note.\nWhen is bin day?)(assistant: [Tuesday.)]"],
            "",
        ),
        ("prompt-as-turns.jsonl", "plain", ["(user: When is bin day?)(assistant: [Tuesday.)]"], ""),
        (
            "system-turn.jsonl",
            "strict",
            [
                "(user: Be brief.\n\nKey?)(assistant: [Under the pot.)](user: Bins?)"
                "(assistant: [Tuesday.)]"
            ],
            "system turn, so it joins the user's",
        ),
        (
            "one-odd-chat.jsonl",
            "strict",
            ["(user: Bins?)(assistant: [Tuesday.)]"],
            "line 2: the model's chat template refuses it: a user must begin",
        ),
        ("nan.jsonl", "plain", ["(user: Bins?)(assistant: [Tuesday.)]"], ""),
        *(
            (
                f"faq.{kind}",
                "plain",
                ["(user: When is bin day?)(assistant: [Tuesday.)]"],
                "workbook",
            )
            for kind in ("xlsx", "xls", "ods")
        ),
    ],
    ids=lambda each: each[:25] if isinstance(each, str) else "",
)
def test_what_is_taught_and_what_is_said(read, file, name, rows, said):
    found = read(file, name)
    assert found.rows == rows
    assert said in found.said
    assert found.examples == (3 if file == "turn-flags.jsonl" else 1)
    assert len(found.skipped) == (file in ("kto.jsonl", "one-odd-chat.jsonl"))


@pytest.mark.parametrize(
    ("file", "taught"),
    [
        ("czech-cp1250.csv", ["Pod květináčem u dveří."]),
        ("polish-cp1250.csv", ["Pod doniczką, obok łóżka."]),
        ("german-macroman.csv", ["Unter dem größeren Topf."]),
        ("big5.csv", ["在花盆下面。"]),
        ("number.jsonl", ["4", "00501", "1.5"]),
    ],
)
def test_answers_are_as_they_were_typed(read, file, taught):
    assert read(file).taught == taught


def test_a_number_keeps_its_spelling_and_a_named_encoding_wins(read, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"q": 1e3, "a": 1.50}\n{"q": "Open?", "a": true}')
    assert read(tmp_path / "p.jsonl").taught == ["1.50", "true"]
    assert read("czech-cp1250.csv", encoding="latin-1").taught == ["Pod kvìtináèem u dveøí."]


@pytest.mark.parametrize(
    ("file", "reason"), [("images.jsonl", "its 'images'"), ("empty-question.jsonl", "is empty")]
)
def test_what_cannot_be_taught_is_skipped_with_the_reason(read, file, reason):
    found = read([json.loads((INPUTS / file).read_text()), {"messages": [ASKED, ANSWERED]}])
    assert found.taught == ["Tuesday."]
    assert [(line, reason in text) for line, text in found.skipped] == [(1, True)]
    with pytest.raises(InputError, match=f"nothing in .* can be trained on.*{reason}"):
        read(file)


def test_text_beside_an_answer_is_ambiguous_until_a_flag_chooses(read):
    words = "'text' and 'output'.*--prompt-column text --completion-column output.*--text-column"
    with pytest.raises(InputError, match=words):
        read("text-and-output.jsonl")
    pair = read("text-and-output.jsonl", prompt_column="text", completion_column="output")
    assert pair.taught == ["negative"]
    assert "'output' is not used" in read("text-and-output.jsonl", text_column="text").said


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Bins?", "chosen": "Tuesday.", "rejected": "No."},
        {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [ANSWERED | {"content": "No."}]},
        {"chosen": [ASKED, ANSWERED], "rejected": [ASKED, ANSWERED | {"content": "No."}]},
        {"prompt": "Bins?", "chosen": [ASKED, ANSWERED], "rejected": [], "messages": [ASKED]},
        {"prompt": "Bins?", "response": "No.", "chosen": "Tuesday.", "rejected": "No."},
        {"messages": [ASKED], "response": "Tuesday."},
        {"messages": [ASKED, ANSWERED], "label": True, "images": []},
        {"question": "Bins?", "answer": "Tuesday.", "tools": "a bin, and gloves"},
    ],
)
def test_other_forms_of_one_exchange(read, record):
    assert read([record]).rows == ["(user: Bins?)(assistant: [Tuesday.)]"]


def test_a_marker_anywhere_else_stays_text(read):
    chat = json.loads((INPUTS / "pretemplated.jsonl").read_text())["text"]
    for text in (f"Like so: {chat}", f"{chat} and so on", chat.rpartition("<|im_start|>")[0]):
        found = read([{"text": text}])
        assert not found.rows and "taught as text" in found.said
        assert max(found.corpus.packed.tokens[:-1]) < 256


def test_generate_joins_the_system_text_as_training_does(read, model):
    folder = model("strict")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Key?"}]
    text_processor = TextProcessor(folder, parse_config(read_config(folder, "m")))
    text = text_processor.begin(GenerateSpec(messages=messages), 1000)
    assert text.tokens == read("system-turn.jsonl", "strict").corpus.counts.prompts[0].tokens
    assert "joins the user's" in text.notes[0]


@pytest.mark.slow
def test_an_end_token_that_the_model_lacks_is_refused(model, tmp_path):
    given = f"--model={model('end-beyond-embedding')}", INPUTS / "faq.jsonl"
    assert_refused(hecopipe("data", *given), "token 256", "<|im_end|>", "only 256")


def test_an_untidy_workbook(read):
    found = read("untidy.xlsx")
    assert found.taught == ["4", "1.5", "00501", "2026-03-01", "09:30", "TRUE"]
    assert found.skipped == [
        (0, "it has no header that names the columns"),
        (11, "'Answer' is empty"),
        (0, "it is hidden"),
    ]
    assert "sheet 'FAQ', row 11" in found.said and "'Owner' is not used" in found.said


def test_a_workbook_that_is_damaged_or_vast_is_refused(read, tmp_path):
    (tmp_path / "cut.xlsx").write_bytes((INPUTS / "faq.xlsx").read_bytes()[:2000])
    with pytest.raises(InputError, match=r"cut\.xlsx cannot be read as a workbook"):
        read(tmp_path / "cut.xlsx")
    with pytest.raises(InputError, match=r"far-cell\.xlsx .*save it .*as CSV"):
        read("far-cell.xlsx")


SCHEMA = {"name": "rota", "description": "Look up.", "parameters": {"type": "object"}}
CALL = {"name": "rota", "arguments": {"bin": "glass"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
TOOL_CHATS = {
    "openai": {
        "tools": [{"type": "function", "function": SCHEMA}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "function", "function": AS_TEXT}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "tue"},
            ANSWERED,
        ],
    },
    "older openai": {
        "functions": [SCHEMA],
        "messages": [
            ASKED,
            {"role": "assistant", "content": None, "function_call": AS_TEXT},
            {"role": "function", "name": "rota", "content": "tue"},
            ANSWERED,
        ],
    },
    "sharegpt": {
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            {"from": "human", "value": "Bins?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "tue"},
            {"from": "gpt", "value": "Tuesday."},
        ],
    },
}


@pytest.mark.parametrize("form", TOOL_CHATS)
def test_a_chat_that_calls_tools(read, tmp_path, form):
    model = write_chat_model(tmp_path / "m", template=None, max_position_embeddings=512)
    tools = json.dumps([{"type": "function", "function": SCHEMA}])
    assert read([TOOL_CHATS[form]], model).rows == [
        f"Tools:\n{tools}\n\nUser:\nBins?\n\nAssistant:\n[Call: {json.dumps(CALL)}<|end|>]\n\n"
        "Tool:\ntue\n\nAssistant:\n[Tuesday.<|end|>]"
    ]
    (row,) = read(
        [TOOL_CHATS[form]], write_chat_model(tmp_path / "n", max_position_embeddings=900)
    ).rows
    assert json.dumps(SCHEMA) in row
    assert f"[<tool_call>\n{json.dumps(CALL)}\n</tool_call><|end|>]" in row
    assert "user\n<tool_response>\ntue\n</tool_response>" in row


def test_parquet_does_not_add_one_calls_arguments_to_another(read, tmp_path):
    calls = [{"name": "f", "arguments": {key: "x"}} for key in "ab"]
    chats = [{"messages": [ASKED, {"role": "assistant", "tool_calls": [each]}]} for each in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "d.parquet")
    model = write_chat_model(tmp_path / "m", template=None, max_position_embeddings=512)
    rows = read(tmp_path / "d.parquet", model).rows
    assert [json.dumps(call) in row for call, row in zip(calls, rows, strict=True)] == [True] * 2


def test_prompts_beside_chats_get_the_template_that_the_result_will_have(read, tmp_path):
    model = write_chat_model(tmp_path / "m", template=None)
    found = read([{"q": "Bins?", "a": "Tuesday."}, {"messages": [ASKED, ANSWERED]}], model)
    assert found.rows == ["User:\nBins?\n\nAssistant:\n[Tuesday.<|end|>]"] * 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "slow"),
        ("{{ 'a'.center(messages | length * 9999999999) }}", "memory"),
    ],
)
@pytest.mark.slow
def test_a_template_is_bounded(read, tmp_path, template, cause):
    with pytest.raises(InputError, match=f"chat template .*{cause}"):
        read("faq.jsonl", write_chat_model(tmp_path / "m", template=template))
    assert read("nan.jsonl").examples == 1


@pytest.fixture
def notes(tmp_path):
    for index in range(10):
        (tmp_path / "notes" / "shots" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "notes" / f"{index}.md").write_text(f"Note {index}.")
    for index in range(8):
        (tmp_path / "notes/shots" / "ab"[index % 2] / f"{index}.png").write_bytes(b"\x89PNG\0")
    return tmp_path / "notes"


@pytest.mark.slow
def test_the_model_says_whether_a_folder_is_text_or_images(notes, model, tmp_path):
    shown = json.loads(hecopipe("data", notes, f"--model={model('plain')}", "--json").stdout)
    assert (shown["examples"], len(shown["skipped"])) == (10, 8)
    (classifier := tmp_path / "classifier").mkdir()
    (classifier / "config.json").write_text('{"model_type": "resnet"}')
    (classifier / "model.safetensors").touch()
    for folder, unit in ((model("plain"), "tokens"), (classifier, "images")):
        spec = parse_spec({"workers": 2})
        assert (
            Inputs.find(Origin.of_new_run(str(folder), spec), notes, None, spec, tmp_path).unit
            == unit
        )
