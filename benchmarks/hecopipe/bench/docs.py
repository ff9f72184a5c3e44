"""Generate the docs' tables of figures from benchmarks/results, and measure one of them again.

Each table is one JSON file, NAME.json. A page shows it between the lines `<!-- results: NAME -->`
and `<!-- end -->`. docs/benchmarks/README.md describes the files.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hecopipe.core.errors import HecopipeError, InputError, describe

_RESULTS = Path("benchmarks/results")
_MACHINES_PAGE = Path("docs/benchmarks/pipelines.md")
_MARKER = r"^<!-- (?:results:.*|end )-->$"
_BLOCK = re.compile(
    rf"^<!-- results: ([\w-]+) -->\n(?:(?!{_MARKER}).*\n)*<!-- end -->$", re.MULTILINE
)
_PLACEHOLDER = re.compile(r"\b(TEXT|TRACE|OUT)\b")
# Both run on this interpreter, because sudo does not keep a virtual environment on the path.
_PROGRAMS = {"python": [sys.executable], "hecopipe": [sys.executable, "-m", "hecopipe.cli"]}

Rows = list[list[str]]


class Result(BaseModel):
    """One table of measured figures, with the commands and the machine that measured it."""

    model_config = ConfigDict(extra="forbid")

    commands: list[str] = Field(min_length=1)
    machine: str | None  # a name in the Machines table, or None if it was not recorded
    section: str = ""  # the heading above the table, where several printed tables are alike
    by_hand: str = ""  # how the table is copied from the output, if no command prints it
    columns: list[str] = Field(min_length=1)
    rows: Rows

    @model_validator(mode="after")
    def _check_rows(self) -> Result:
        for number, row in enumerate(self.rows, 1):
            if len(row) != len(self.columns):
                raise ValueError(f"row {number} has {len(row)} cells, not {len(self.columns)}")
        return self

    def to_json(self) -> str:
        """Return the file's text, with one row or command on each line so that diffs are short."""
        fields = []
        for key, value in self.model_dump(exclude_defaults=True).items():
            text = json.dumps(value, ensure_ascii=False)
            if key in ("commands", "rows") and value:
                lines = (f"    {json.dumps(each, ensure_ascii=False)}" for each in value)
                text = "[\n" + ",\n".join(lines) + "\n  ]"
            fields.append(f'  "{key}": {text}')
        return "{\n" + ",\n".join(fields) + "\n}\n"


def read_results(root: Path) -> dict[str, Result]:
    """Read and check every data file of the repository at `root`. The keys are their names."""
    if not (root / _RESULTS).is_dir():
        raise InputError(f"there is no {root / _RESULTS}: run this in HeCoPipe's repository")
    results, machines = {}, _machines(root)
    for path in sorted((root / _RESULTS).glob("*.json")):
        try:
            result = results[path.stem] = Result.model_validate_json(path.read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            raise HecopipeError(": ".join(map(str, (path, *first["loc"], first["msg"])))) from None
        if result.machine not in (None, *machines):
            raise HecopipeError(f"{path}: {result.machine!r} is not a machine of {_MACHINES_PAGE}")
    return results


def stale_pages(root: Path) -> dict[Path, str]:
    """Return the new text of each page whose tables differ from their data files.

    Raises `HecopipeError` if a marker or a data file has no partner.
    """
    results, stale = read_results(root), {}
    unused, problems = set(results), []
    for page in sorted((root / "docs").rglob("*.md")):
        old = new = page.read_text("utf-8")
        for marker in re.findall(_MARKER, _BLOCK.sub("", old), re.MULTILINE):
            problems.append(f"{page}: {marker} has no partner")
        for block in _BLOCK.finditer(old):
            unused.discard(name := block[1])
            if name in results:
                new = new.replace(block[0], _render(root, page, name, results[name]))
            else:
                problems.append(f"{page}: there is no {_RESULTS / name}.json")
        if new != old:
            stale[page] = new
    problems += [f"no page shows {_RESULTS / name}.json" for name in sorted(unused)]
    if problems:
        raise HecopipeError("\n".join(problems))
    return stale


def find_rows(output: str, result: Result) -> Rows:
    """Return the rows of the last printed table that has the result's columns and section.

    Any other columns of that table are left out.
    """
    for heading, (header, *rows) in reversed(list(_tables(output))):
        fits = set(result.columns) <= set(header) and result.section in ("", heading)
        if fits and rows and all(len(row) == len(header) for row in rows):
            return [[row[header.index(column)] for column in result.columns] for row in rows]
    raise HecopipeError(f"the output has no table with the columns {result.columns}")


def measure_again(
    root: Path, name: str, machine: str | None, inputs: Mapping[str, Sequence[Path]]
) -> None:
    """Run a table's commands, and store the table that they print unless it is copied by hand.

    `inputs` has the paths that replace each placeholder in the commands.
    """
    results, path = read_results(root), root / _RESULTS / f"{name}.json"
    if name not in results:
        raise InputError(f"--measure {name!r} is not one of {', '.join(results)}")
    if machine not in (machines := _machines(root)):
        raise InputError(
            f"give --machine, as one of {', '.join(map(repr, machines))}, or first add yours to "
            f"the Machines table of {_MACHINES_PAGE}"
        )
    result = results[name]
    commands = [_arguments(command, inputs) for command in result.commands]
    output = "\n".join(_run(command, root) for command in commands)
    if result.by_hand:
        print(
            f"\nNothing was stored, because this table is copied from the output above by hand. "
            f"{result.by_hand}\nPut the figures and the machine into {path}, then run "
            "`python -m hecopipe.bench.docs`."
        )
    else:
        result.rows, result.machine = find_rows(output, result), machine
        path.write_text(result.to_json(), "utf-8")
        print(f"\nStored {path}. Check the sentences that quote its figures.")


def _tables(markdown: str) -> Iterator[tuple[str, Rows]]:
    """Yield each Markdown table, header first, with the nearest heading above it."""
    heading = ""
    for is_table, group in groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in group]
            yield heading, rows[:1] + rows[2:]
        else:
            headings = [line.lstrip("# ") for line in group if line.startswith("#")]
            heading = headings[-1] if headings else heading


def _machines(root: Path) -> list[str]:
    tables = dict(_tables((root / _MACHINES_PAGE).read_text("utf-8")))
    return [row[0] for row in tables.get("Machines", [])[1:]]


def _render(root: Path, page: Path, name: str, result: Result) -> str:
    """Return a marked block: the table, and a line with its data file, machine and commands."""

    def link(target: Path) -> str:
        return Path(os.path.relpath(root / target, page.parent)).as_posix()

    def row(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    source = f"Data: [`{name}`]({link(_RESULTS / f'{name}.json')})."
    if result.machine:
        source += f" Machine: [{result.machine}]({link(_MACHINES_PAGE)}#machines)."
    if len(result.commands) == 1:
        source += f"\nCommand: `{result.commands[0]}`."
    else:
        source += "\n".join([" Commands:\n", "```sh", *result.commands, "```"])
    table = row(result.columns), "|" + "---|" * len(result.columns), *map(row, result.rows)
    return "\n".join([f"<!-- results: {name} -->", *table, "", source, "<!-- end -->"])


def _arguments(command: str, inputs: Mapping[str, Sequence[Path]]) -> list[str]:
    """Split a command into words. A word with a placeholder is repeated for each of its paths."""
    program, *words = shlex.split(command)
    arguments = list(_PROGRAMS.get(program, [program]))
    for word in words:
        if not (found := _PLACEHOLDER.search(word)):
            arguments.append(word)
        elif paths := inputs.get(found[0]):
            arguments += [word.replace(found[0], str(path.resolve())) for path in paths]
        else:
            raise InputError(f"give --{found[0].lower()}: the command is `{command}`")
    return arguments


def _run(command: Sequence[str], folder: Path) -> str:
    """Run a command in `folder`, show its output as it comes, and return that output."""
    print(f"$ {shlex.join(command)}", flush=True)
    lines = []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        raise HecopipeError(f"the command ended with status {process.returncode}")
    return "".join(lines)


app = typer.Typer(add_completion=False)


@app.command()
def main(
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if a page is out of date.")
    ] = False,
    measure: Annotated[
        str | None, typer.Option(help="Measure this table again first.", metavar="NAME")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(help="This machine's name in the Machines table.", metavar="NAME")
    ] = None,
    text: Annotated[
        Path | None,
        typer.Option(help="The text file that replaces TEXT.", exists=True, dir_okay=False),
    ] = None,
    trace: Annotated[
        list[Path] | None,
        typer.Option(help="A Wi-Fi trace that replaces TRACE. Repeatable.", exists=True),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The folder that replaces OUT.", show_default="a new one in runs/"),
    ] = None,
    root: Annotated[Path, typer.Option(help="The root of HeCoPipe's repository.")] = Path(),
) -> None:
    """Rewrite the marked tables in every page under docs/ from benchmarks/results."""
    try:
        if measure:
            if check:
                raise InputError("--check writes nothing, so it cannot go with --measure")
            out = out or root / "runs" / f"{measure}-{time.strftime('%Y%m%d-%H%M%S')}"
            inputs = {"TEXT": [text] if text else [], "TRACE": trace or [], "OUT": [out]}
            measure_again(root, measure, machine, inputs)
        stale = stale_pages(root)
        if check and stale:
            pages = ", ".join(map(str, stale))
            raise HecopipeError(f"out of date: {pages}; run `python -m hecopipe.bench.docs`")
        for page, content in stale.items():
            page.write_text(content, "utf-8")
            print(f"Rewrote {page}")
    except (HecopipeError, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        raise typer.Exit(getattr(error, "exit_status", 1)) from None


if __name__ == "__main__":
    app()
