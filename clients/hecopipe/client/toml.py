"""Reading a TOML file in whichever encoding an editor saved it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from hecopipe.core.errors import InputError
from hecopipe.data.text import decode_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's table, with '-' replaced by '_' in its top-level keys."""
    try:
        table = tomllib.loads("".join(decode_text(path, str(path))))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    settings = {name.replace("-", "_"): value for name, value in table.items()}
    if len(settings) < len(table):
        raise InputError(f"{path} gives one setting twice, once with '-' and once with '_'")
    return settings
