"""The docs' tables of figures are generated from data files, and one can be measured again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hecopipe.bench import docs
from hecopipe.bench.coding.tables import markdown
from hecopipe.bench.coding.trials import TRIALS, Setting
from hecopipe.bench.coding.tuning import Cell, Run, Tuned

REPOSITORY = Path(__file__).parents[2]
PAGE, DATA = "docs/guides/page.md", "benchmarks/results/speed.json"
BLOCK = "<!-- results: speed -->\n<!-- end -->\n"
MEASURE = "--measure=speed", "--machine=Fast"
SPEED = {
    "commands": ["python show.py TEXT"],
    "machine": "Slow",
    "columns": ["", "Tokens/s"],
    "rows": [["A café", "1,200"]],
}


@pytest.fixture
def root(tmp_path):
    """A repository with one table, whose command prints the file that it is given."""
    files = {
        "docs/benchmarks/pipelines.md": "## Machines\n\n| Called |\n|---|\n| Slow |\n| Fast |\n",
        PAGE: f"Before\n\n{BLOCK}\nAfter\n",
        DATA: json.dumps(SPEED),
        "show.py": "import sys\nfor path in sys.argv[1:]: print(open(path).read())",
        "output": "| | Bits | Tokens/s |\n|---|---|---|\n| New | 2 | 3,400 |\n\n| Other |\n|---|\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    return tmp_path


def run(root, *arguments):
    return CliRunner().invoke(docs.app, [f"--root={root}", *arguments])


def edit(root, **fields):
    (root / DATA).write_text(json.dumps(SPEED | fields))


def test_the_repositorys_pages_are_up_to_date():
    assert not list(docs.stale_pages(REPOSITORY)), "run `python -m hecopipe.bench.docs`"


def test_check_fails_until_the_page_is_rewritten(root):
    assert (run(root, "--check").exit_code, BLOCK in (root / PAGE).read_text()) == (1, True)
    assert run(root).exit_code == 0
    assert (root / PAGE).read_text("utf-8") == (
        "Before\n\n<!-- results: speed -->\n| | Tokens/s |\n|---|---|\n| A café | 1,200 |\n\n"
        "Data: [`speed`](../../benchmarks/results/speed.json). "
        "Machine: [Slow](../benchmarks/pipelines.md#machines).\n"
        "Command: `python show.py TEXT`.\n<!-- end -->\n\nAfter\n"
    )
    assert run(root, "--check").exit_code == 0


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (PAGE, "No table\n", "no page shows"),
        (PAGE, BLOCK + BLOCK.replace("speed", "other"), "there is no benchmarks/results/other"),
        (PAGE, f"<!-- results: speed -->\nProse\n{BLOCK}", "speed --> has no partner"),
        (PAGE, f"{BLOCK}<!-- end -->\n", "end --> has no partner"),
        (DATA, "{", "Invalid JSON"),
        (DATA, json.dumps(SPEED | {"rows": [["1"]]}), "row 1 has 1 cells, not 2"),
        (DATA, json.dumps(SPEED | {"machine": "Mine"}), "'Mine' is not a machine"),
    ],
)
def test_broken_markers_and_data_files_are_reported(root, file, text, message):
    (root / file).write_text(text)
    before = (root / PAGE).read_text()
    for result in (run(root, "--check"), run(root)):
        assert (result.exit_code, message in result.output) == (1, True), result.output
    assert (root / PAGE).read_text() == before


def test_measuring_stores_the_printed_table_and_rewrites_the_page(root):
    assert run(root, *MEASURE, f"--text={root / 'output'}").exit_code == 0
    stored = json.loads((root / DATA).read_text())
    assert stored == SPEED | {"machine": "Fast", "rows": [["New", "3,400"]]}
    assert "| New | 3,400 |" in (root / PAGE).read_text()


def test_a_section_chooses_among_like_tables_and_a_placeholder_takes_several_files(root):
    for name in "ab":
        (root / name).write_text(f"### {name}\n\n| | Tokens/s |\n|---|---|\n| {name} | 1 |\n")
    edit(root, commands=["python show.py TRACE"], section="a")
    assert run(root, *MEASURE, f"--trace={root / 'a'}", f"--trace={root / 'b'}").exit_code == 0
    assert json.loads((root / DATA).read_text())["rows"] == [["a", "1"]]


@pytest.mark.parametrize(
    ("fields", "options", "status", "message"),
    [
        ({"by_hand": "Join the rows."}, MEASURE, 0, "by hand. Join the rows."),
        ({"columns": ["", "Seconds"]}, MEASURE, 1, "no table with the columns"),
        ({"commands": ["python show.py TEXT missing"]}, MEASURE, 1, "ended with status 1"),
        ({"commands": ["python show.py TRACE"]}, MEASURE, 2, "give --trace"),
        ({}, ("--measure=speed", "--machine=Mine"), 2, "'Slow', 'Fast'"),
        ({}, ("--measure=sped", "--machine=Fast"), 2, "not one of speed"),
    ],
)
def test_measuring_says_why_it_stored_nothing(root, fields, options, status, message):
    edit(root, **fields)
    result = run(root, *options, f"--text={root / 'output'}")
    assert (result.exit_code, message in result.output) == (status, True), result.output
    assert json.loads((root / DATA).read_text()) == SPEED | fields


def test_the_coding_benchmark_prints_the_table_that_the_docs_show():
    trial = replace(TRIALS["coding"], kinds=("none",), schemes=("dgd",), seeds=(0,), most_steps=20)
    tuned = Tuned(Setting(0.1, 0.6), 1, runs=[Run(10, 0.3)], common_runs=[Run(None, 0.5)])
    output = markdown(trial, {Cell("none", 0, "dgd"): tuned})
    rows = docs.find_rows(output, docs.read_results(REPOSITORY)["coding-no-stragglers"])
    each_s = "1.02", "(0.50)", "never", "10", "10"
    assert rows == [["`dgd`", *(", ".join([cell] * 3) for cell in each_s)]]
