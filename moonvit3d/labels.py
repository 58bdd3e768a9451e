"""Reads a CSV file of `path,label` or `path,caption`, with an optional `split`, as spreadsheets save it."""

import csv
import io
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from moonvit3d._utils.files import StrPath, expand_home, listed_path

TRAINING_SPLITS = ("", "train", "training")
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_NumberedCells = Iterator[tuple[int, list[str]]]


class LabelledClip(NamedTuple):
    line: int
    path: Path
    text: str
    split: str  # in lower case; empty without that column


@dataclass(frozen=True)
class Labels:
    file: Path
    kind: Literal["label", "caption"]
    examples: list[LabelledClip]
    problems: list[str]  # one for each row that was left out, naming its line

    def of_split(self, split: str | None) -> tuple[str | None, list[LabelledClip]]:
        """The split to score, or None for "all", and its rows. By default "test", or else validation, or else all."""
        present = {example.split for example in self.examples}
        default = next((name for name in ("test", *VALIDATION_SPLITS) if name in present), "all")
        split = (split or default).strip().lower()
        if split in present:
            return split, [example for example in self.examples if example.split == split]
        if split != "all":
            raise ValueError(
                f"{self.file}: no row has the split {split!r}. Use {', '.join(sorted(present - {''} | {'all'}))}."
            )
        return None, self.examples


def read_labels(file: StrPath) -> Labels:
    """The good rows, and what is wrong with the others. Texts that differ only in case or spacing become one."""
    file = expand_home(file)
    try:
        columns, rows = _after_header(file, file.read_text(encoding="utf-8-sig"))
        kind: Literal["label", "caption"] = "label" if "label" in columns else "caption"
        examples, problems, spellings = [], [], dict[str, str]()
        for line, cells in rows:
            if [cell.lower() for cell in cells] == columns:  # two files were joined
                continue
            try:
                path, text, split = _parse(cells, columns, kind, file.parent)
                examples.append(LabelledClip(line, path, spellings.setdefault(text.casefold(), text), split))
            except (ValueError, OSError) as error:
                problems.append(f"{file}, line {line}: {error}")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise ValueError(f"{file}: cannot be opened ({error.strerror}). Check the path.") from error
    if not examples:
        raise ValueError(
            f"{problems[0]} No other row is usable." if problems else f"{file}: has a header, and no rows."
        )
    return Labels(file, kind, examples, problems)


def warn_of_unknown_splits(labels: Labels, scored: Iterable[LabelledClip]) -> None:
    """A mistyped split would otherwise lose its row without a word."""
    known = {*TRAINING_SPLITS, *VALIDATION_SPLITS, "test", *(example.split for example in scored)}
    if unknown := [example for example in labels.examples if example.split not in known]:
        warnings.warn(
            f"{labels.file}: {len(unknown):,} row(s) are left out, such as line {unknown[0].line}, whose split is "
            f"{unknown[0].split!r}. To use them, make that 'train', 'val' or 'test'.",
            stacklevel=3,
        )


def _rows(file: Path, text: str, delimiter: str) -> _NumberedCells:
    """Each row that is not blank, with its first line. Cells are trimmed, and empty ones at the end are dropped."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{file}, line {line}: is not CSV ({error}). Look for a quote that is not closed.") from error


def _after_header(file: Path, text: str) -> tuple[list[str], _NumberedCells]:
    for delimiter in _DELIMITERS:
        rows = _rows(file, text, delimiter)
        for line, cells in islice(rows, _MAX_TITLE_ROWS):
            columns = [cell.lower() for cell in cells]
            texts = columns.count("label") + columns.count("caption")
            if "path" in columns and texts:
                if texts > 1 or columns.count("path") > 1 or columns.count("split") > 1:
                    raise ValueError(f"{file}, line {line}: keep one path column, and one label or caption column.")
                return columns, rows
    first = text.strip().partition("\n")[0][:60]
    raise ValueError(
        f"{file}: has no header 'path,label' or 'path,caption'; it begins with {first!r}. Give the columns those "
        "names, and save it as 'CSV UTF-8'."
    )


def _parse(cells: list[str], columns: list[str], kind: str, folder: Path) -> tuple[Path, str, str]:
    if len(cells) > len(columns):
        raise ValueError(f"has {len(cells)} cells for {len(columns)} columns. Put quotes around a {kind} with commas.")
    row = dict(zip(columns, cells, strict=False))
    for name in ("path", kind):
        if not row.get(name):
            raise ValueError(f"has no {name}.")
    if any(_names_a_file(line, folder) for line in row[kind].splitlines()[1:]):
        raise ValueError(f"its {kind} runs on over the next rows. Close its quote.")
    text = unicodedata.normalize("NFC", " ".join(row[kind].split()))
    return _find(row["path"], folder), text, row.get("split", "").lower()


def _names_a_file(line: str, folder: Path) -> bool:
    return any(mark in line and (folder / line.split(mark)[0][:255]).is_file() for mark in _DELIMITERS)


def _find(name: str, folder: Path) -> Path:
    if (path := listed_path(name, folder)).is_file():
        return path.resolve()
    raise ValueError(f"{name} is not a file. Paths are relative to {folder.absolute()}.")
