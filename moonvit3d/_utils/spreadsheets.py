"""Writing CSV files whose text a spreadsheet shows as text."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from moonvit3d._utils.atomic import atomic_file

_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")


def write_spreadsheet(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Text that would run as a formula gets a leading apostrophe. Excel reads UTF-8 only after a byte order mark."""
    with (
        atomic_file(path) as staged,
        staged.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
