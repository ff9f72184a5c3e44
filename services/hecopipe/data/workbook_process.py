"""The child process that reads a workbook from standard input, and prints it as lines of JSON.

A sheet is an object with its name, followed by a list for each row: its number and its cells.
"""

from __future__ import annotations

import datetime
import json
import sys

from hecopipe.core import confined

MAX_SECONDS, MAX_MEMORY_BYTES = 60, 2 << 30


def main() -> None:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    confined.limit_memory(MAX_MEMORY_BYTES)
    confined.limit_time(MAX_SECONDS)
    try:
        workbook = CalamineWorkbook.from_filelike(sys.stdin.buffer)
        for each in workbook.sheets_metadata:
            if each.typ != SheetTypeEnum.WorkSheet:
                continue
            is_hidden = each.visible != SheetVisibleEnum.Visible
            print(json.dumps({"sheet": each.name, "is_hidden": is_hidden}))
            if is_hidden:
                continue
            sheet = workbook.get_sheet_by_name(each.name)
            for number, row in enumerate(sheet.to_python(), (sheet.start or (0, 0))[0] + 1):
                if any(cell != "" for cell in row):
                    print(json.dumps([number, *map(_as_text, row)]))
    except CalamineError as error:
        print(json.dumps({"error": str(error)}))


def _as_text(cell: object) -> str:
    """Return a cell as a spreadsheet shows it when it has no number format."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime.time | datetime.datetime):
        return str(cell).removesuffix(":00")
    return str(cell)


if __name__ == "__main__":
    main()
