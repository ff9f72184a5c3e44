"""Every format and shape, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from hecopipe.client.inputs import find_data
from hecopipe.core.errors import InputError
from hecopipe.data.reading import Reading
from hecopipe.data.samples import MAX_RECORD_CHARACTERS, Document, Skipped
from hecopipe.schema.spec import parse_spec

PAIRS = [
    ("Café, or tea?", 'Two lines;\nthe "second" has\ta tab.'),
    ("007", "NaN"),
    ("=SUM(A1)", "null"),
    ("2024-01-02", "€ 1,50"),
]
RECORDS = [{"question": q, "answer": a} for q, a in PAIRS]
TURNS = [[("user", q), ("assistant", a)] for q, a in PAIRS]


def table(rows=(("question", "answer"), *PAIRS), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records)


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def plain(sample):
    if isinstance(sample, Skipped):
        return f"{sample.place}: {sample.reason}"
    if isinstance(sample, Document):
        return "".join(sample.pieces)
    return [turn[:2] for turn in sample.turns]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("read") / "file"

    def run(content, name="d", **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [plain(each) for each in Reading(path, name, parse_spec(options))]

    return run


TEXTS = {
    "csv": table(),
    "semicolons": table(delimiter=";"),
    "tsv": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "title": 'My "FAQ" of 2024,\n\n' + table(),
    "a title that could be a header": "Content,\n" + table(),
    "a header of two lines": table([("question", "answer", "Notes\n(own, if any)"), *PAIRS]),
    "excel's hint": "sep=;\n" + table(delimiter=";"),
    "headers": table([(" Question ", "ANSWER"), *PAIRS]),
    "empty rows": table([("question", "answer"), (), ("", ""), *PAIRS, (" ", "")]),
    "extra columns": table(
        [("", "id", "answer", "question", ""), *(("", 1, a, q, "") for q, a in PAIRS)]
    ),
    "no last line end": table().rstrip("\n"),
    "json lines": lines(RECORDS),
    "blank lines": "\n" + lines(RECORDS).replace("}\n", "},\n \n"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in RECORDS),
    "wrapped": json.dumps({"version": 1, "data": RECORDS}),
    "extra fields": lines({"Prompt ": q, "n": [1], "COMPLETION": a} for q, a in PAIRS),
}


@pytest.mark.parametrize("form", TEXTS)
def test_a_file_reads_the_same_however_it_is_saved_and_named(read, form):
    for name in ("d.csv", "d.jsonl", "d.txt", "d"):
        assert read(TEXTS[form], name) == TURNS, name
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for line_end in ("\n", "\r\n", "\r"):
            assert read(TEXTS[form].replace("\n", line_end).encode(encoding)) == TURNS, encoding


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "content", [table().encode(), lines(RECORDS).encode(), parquet(RECORDS)], ids="cjp"
)
def test_a_packed_file(read, pack, content):
    assert read(content) == read(pack(content)) == TURNS
    assert read(pack(content[:30]) + pack(content[30:])) == TURNS
    with pytest.raises(InputError, match="d is damaged, or cut short"):
        read(pack(content)[:-9])


def test_a_zstd_window_past_the_limit_is_named(read):
    settings = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    with pytest.raises(InputError, match="--long: unpack it"):
        read(
            packer.compress(b"text")
            + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            + packer.flush()
        )


CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "U"},
    {"role": "assistant", "content": "A"},
]
SHARED = [
    {"from": "system", "value": "S"},
    {"from": "Human", "value": "U"},
    {"from": "gpt", "value": "A"},
]
SAID = [("system", "S"), ("user", "U"), ("assistant", "A")]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"text": "T", "url": "u"}, {}, "T"),
        ({"prompt": "U", "completion": "A", "text": "T"}, {}, SAID[1:]),
        ({"messages": CHAT}, {}, SAID),
        ({"messages": [*CHAT, CHAT[1]]}, {}, SAID),
        ({"conversations": SHARED}, {}, SAID),
        ({"system": "S", "conversations": SHARED[1:]}, {}, SAID),
        ({"instruction": "U", "input": "", "output": "A"}, {}, SAID[1:]),
        ({"instruction": "U", "input": "I", "output": "A"}, {}, [("user", "U\n\nI"), SAID[2]]),
        ({"input": "U", "output": "A"}, {}, SAID[1:]),
        (
            {"Die Frage": "U", "b": "A"},
            {"prompt_column": "die_frage", "completion_column": "b"},
            SAID[1:],
        ),
        ({"question": "U", "b": "A"}, {"completion_column": "b"}, SAID[1:]),
        ({"prompt": "U", "completion": "A"}, {"text_column": "prompt"}, "U"),
        ({"log": CHAT, "n": "1"}, {"messages_column": "log"}, SAID),
    ],
)
def test_each_shape_in_each_format(read, record, options, expected):
    as_json = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
    for content in (
        lines([record]),
        parquet([record]),
        table([record, as_json]),
        table([record, record.values()]),
    ):
        assert read(content, **options) == [expected]


def test_further_forms(read):
    assert read(lines([CHAT, CHAT])) == read(json.dumps([CHAT, CHAT]), "d.json") == [SAID, SAID]
    assert (
        read('["a", "b"]', "d.json") == read('[{"content": "a"}, {"content": "b"}]') == ["a", "b"]
    )
    assert read(lines([{"id": 1, "turns": CHAT}])) == [SAID]
    assert read('[{"role": "hr", "q": "U", "a": "A", "conversation": "7"}]') == [SAID[1:]]
    assert read(lines([{"q": "U", "a": "A", "history": [["U", "A"]]}])) == [SAID[1:] * 2]
    assert read("q,a,notes\nU,A\nU,A\n", "d.txt") == [SAID[1:]] * 2
    assert read("x,y\nq,a\nU,A\n", "d.csv") == ["d.csv, line 1: it is above the header", SAID[1:]]
    assert read("„groß“ ist's".encode("cp1252")) == ["„groß“ ist's"]
    parts = [{"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
    assert read(lines([{"messages": CHAT[:2] + parts}])) == [SAID]
    assert read("text\none, two\n", "d.csv") == ["one, two"]
    assert read('q, a\nU, "A, B"\n', "d.csv") == [[("user", "U"), ("assistant", "A, B")]]
    assert read('q\ta\n"U" said\tA\nV\t"B\n', "d.tsv")[0] == [("user", '"U" said'), SAID[2]]
    assert read("Привет, мир".encode("koi8-r"), encoding="koi8-r") == ["Привет, мир"]


@pytest.mark.parametrize("english_rows", [0, 50])
@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1250", "Kde je náhradní klíč?", "Pod květináčem u dveří."),
        ("cp1250", "Gdzie jest klucz?", "Pod doniczką, obok łóżka."),
        ("cp1250", "Kto?", "Wałęsa"),
        ("mac_roman", "Wo ist der Schlüssel?", "Unter dem größeren Topf."),
        ("big5", "備用鑰匙在哪裡？", "在花盆下面。"),  # noqa: RUF001
        ("cp932", "鍵はどこですか", "植木鉢の下です"),
        ("cp1251", "Где ключ?", "Под горшком"),
        ("cp1252", "¿Dónde está la llave?", "Mañana se la doy al señor"),
        ("cp1252", "How warm is the café?", "About 25 °C"),
    ],
)
def test_a_code_page_is_recognised(read, encoding, question, answer, english_rows):
    rows = [("question", "answer"), *[("Which door?", "The green one.")] * english_rows]
    text = table([*rows, (question, answer)], delimiter=";").replace("\n", "\r\n")
    assert read(text.encode(encoding), "d.csv")[-1] == [("user", question), ("assistant", answer)]


@pytest.mark.parametrize(
    "text",
    [
        "{curly} prose\n",
        '{"a": 1} is JSON\n',
        "[1] A footnote\n",
        "text\nis the first word\n",
        "Question, answer\nand so it went\nall day\n",
        "name,age\nAda,36\n",
        "PAR1 is a protein\n",
        "My notes\nabout the\nbody",
        "# FAQ\n| Question | Answer |\n|---|---|\n| U | A |\n",
    ],
)
def test_text_stays_text(read, text):
    assert read(text, "notes.txt") == [text]


def test_the_format_can_be_named(read):
    assert read(table(), "d.csv", data_format="text") == [table()]


def test_no_row_is_dropped_silently(read):
    assert read("q,a\nU,A\nU,\n,A\nq,a\nTotal\n", "d.csv")[1:] == [
        "d.csv, line 3: 'a' is empty",
        "d.csv, line 4: 'q' is empty",
        "d.csv, line 5: it repeats the header",
        "d.csv, line 6: 'a' is empty",
    ]
    heard = [{"role": "user", "content": [{"type": "input_audio"}]}, CHAT[2]]
    found = read(
        lines([{"text": "T"}, {"text": None}, {"messages": CHAT[:2]}, {"messages": heard}])
    )
    assert [each.split(": ")[0] for each in found[1:]] == ["d, line 2", "d, line 3", "d, line 4"]


GOOD, LONG = '{"text": "a"}\n', "x" * (MAX_RECORD_CHARACTERS + 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", GOOD * 2 + '{"text": 5}', "d.jsonl, line 3: the field 'text' is a number"),
        ("d.jsonl", GOOD + '{"text": "a\n' + GOOD, "line 2: this is not valid JSON"),
        ("d.jsonl", GOOD * 50_000 + '{"text": "a"\n' + GOOD, "line 50001: this is not valid JSON"),
        ("d.jsonl", GOOD + '{"txt": "a"}', "line 2: it has 'txt', and not text"),
        ("d.jsonl", GOOD + "5", "line 2: a record must be an object"),
        ("d.jsonl", '{"text": "\\ud83d"}', "line 1: the field 'text' has '\\ud83d'"),
        ("d.jsonl", '{"text": ' + "[" * 100_000, "line 1: this JSON is nested too deeply"),
        (
            "d.jsonl",
            '{"messages": [{"role": "cat", "content": ""}]}',
            "messages[0] has the role 'cat'",
        ),
        ("d.jsonl", '{"messages": "hello"}', "'messages' must be a list of turns"),
        ("d.jsonl", '{"text": ""}', "nothing in d.jsonl can be trained on; d.jsonl, line 1"),
        (
            "d.json",
            '[{"text": "a"}, {"text": []}]',
            "line 1 (record 2): the field 'text' is a list",
        ),
        ("d.json", '[{"text": "a"},\n', "line 2: the file ends inside an array"),
        ("d.json", "[]", "d.json is empty"),
        ("d.csv", "q,a\n", "d.csv is empty"),
        ("d.csv", "id,type\n1,title\n3,body\n4,title\n", "line 1: it has 'id', 'type', and not"),
        ("d.csv", "question,A,B\nU,1,2\n", "line 1: it has 'question', 'A', 'B', and not"),
        ("d.tsv", 'q\ta\nU\t"A\nV\t27"\n', "line 2: a cell opens with"),
        ("d.jsonl", lines(CHAT), "line 1: it is one turn"),
        ("d.csv", 'q,a\n"1\n2",3\nU,A, and B\n', "line 4: it has 3 cells, and the header 2"),
        ("d.csv", 'q,a\nU,A\nU,"A\nU,A\n', "line 3: a quoted cell is not closed"),
        ("d.csv", "Title\nFrage;Antwort\nU;A\n", "line 2: it has 'Frage', 'Antwort', and not"),
        (
            "d.csv",
            "q,answer,response\nU,A,B\n",
            "both 'answer' and 'response' could be the completion",
        ),
        ("d.csv", "q,a\né,é\n".encode() + b"\xe9,x\n", "line 3: byte 0xe9"),
        ("d.csv", b"PK\x03\x04", "d.csv is a document or a zip archive"),
        ("d.parquet", parquet([{"text": 5}]), "d.parquet, row 1: the field 'text' is a number"),
        ("d.parquet", parquet(RECORDS)[:-20], "d.parquet is a damaged Parquet file"),
        (
            "d.jsonl",
            f'{GOOD}{{"text": "{LONG}"}}',
            "line 2: a record may have 4,000,000 characters",
        ),
        ("d.csv", f"q,a\nU,{LONG}", "line 2: a record may have"),
    ],
    ids=lambda each: each[:30] if isinstance(each, str) else "",
)
def test_what_is_broken_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, name)


def test_a_column_that_is_not_there(read):
    with pytest.raises(InputError, match="--text-column 'body' is not among 'question', 'answer'"):
        read(table(), "d.csv", text_column="body")


CELLS = st.text('ab ,;\t"\n\\{}é界', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"))
def test_any_cell_survives(read, pairs, separator):
    if separator == "\t":  # a cell with tabs and lines may be rows, which is refused
        pairs = [(q.replace("\t", " "), a.replace("\t", " ")) for q, a in pairs]
    expected = [[("user", q), ("assistant", a)] for q, a in pairs]
    assert read(table([("prompt", "reply"), *pairs], delimiter=separator), "d.csv") == expected
    assert read(json.dumps([{"q": q, "a": a} for q, a in pairs])) == expected


@pytest.mark.parametrize(
    "write", [lines, json.dumps, lambda r: table([r[0], *map(dict.values, r)])]
)
@pytest.mark.slow
def test_records_that_straddle_the_pieces_of_a_large_file(read, write):
    assert read(write(RECORDS * 9000)) == TURNS * 9000


def test_a_link_in_an_archive_is_reported(tmp_path):
    (tmp_path / "a.txt").write_text("A")
    (tmp_path / "b.txt").symlink_to("a.txt")
    with tarfile.open(tmp_path / "notes.tar", "w") as archive:
        for name in ("a.txt", "b.txt"):
            archive.add(tmp_path / name, name)
    reading = Reading(tmp_path / "notes.tar", "notes.tar", parse_spec({}))
    assert [plain(each) for each in reading][1:] == ["notes.tar/b.txt: it is a link"]


def test_a_folder(tmp_path):
    files = {
        "a.txt": b"A",
        "sub/b.md": "B".encode("utf-16"),
        "sub/c.jsonl.gz": gzip.compress(GOOD.encode()),
        "d.parquet": parquet(RECORDS[:1]),
        "e.txt": b"",
        "README.md": b"about",
        "plot.png": b"\x89PNG\0",
        ".DS_Store": b"\0",
    }
    for name, content in files.items():
        (tmp_path / "notes" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "notes" / name).write_bytes(content)
    file, path = find_data(tmp_path / "notes", parse_spec({}), tmp_path / "packed")
    assert [plain(each) for each in Reading(path, file.name, parse_spec({}))] == [
        "notes/README.md: it is about the data",
        "A",
        TURNS[0],
        "notes/e.txt: it is empty",
        "notes/plot.png: it is not text",
        "B",
        "a",
    ]
    (tmp_path / "notes/sub/bad.jsonl").write_text('{"text": 5}')
    with pytest.raises(InputError, match=r"notes/sub/bad\.jsonl, line 1"):
        find_data(tmp_path / "notes", parse_spec({}), tmp_path / "packed")


def test_a_data_set_by_name(tmp_path, monkeypatch):
    """The library takes a folder as it does a name on the hub."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("faq").mkdir()
    Path("faq/train.parquet").write_bytes(parquet([each | {"n": b"1"} for each in RECORDS]))
    Path("faq/test.parquet").write_bytes(parquet([RECORDS[0] | {"n": b"1"}]))
    for name, expected in (("hf:faq", TURNS), ("hf:faq:test", TURNS[:1])):
        file, path = find_data(Path(name), parse_spec({}), tmp_path / "fetched")
        assert [plain(each) for each in Reading(path, file.name, parse_spec({}))] == expected
    with pytest.raises(InputError, match="could not read hf:faq:other"):
        find_data(Path("hf:faq:other"), parse_spec({}), tmp_path / "fetched")
