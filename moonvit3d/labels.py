"""Reads a CSV file that lists clips, as spreadsheets save it: with labels or captions, or with any other columns."""

import csv
import io
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from moonvit3d._utils.files import StrPath, expand_home, listed_path

TRAINING_SPLITS = ("", "train", "training")
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_NumberedCells = Iterator[tuple[int, list[str]]]
_Row = TypeVar("_Row")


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
        """The split to score, or None for "all", and its rows. By default "test", or else validation.

        Without either, all rows are scored, unless the file sets some apart under another name.
        """
        present = {example.split for example in self.examples}
        split = split or next((name for name in ("test", *VALIDATION_SPLITS) if name in present), None)
        if not split and len(present) > 1 and (unknown := sorted(present - {*TRAINING_SPLITS})):
            choices = " or ".join(f"--split {name}" for name in (*unknown[:5], "all"))
            raise ValueError(f"{self.file}: has no split 'test' or 'val'. Say which rows to score, with {choices}.")
        split = (split or "all").strip().lower()
        if split in present:
            return split, [example for example in self.examples if example.split == split]
        if split != "all":
            raise ValueError(
                f"{self.file}: no row has the split {split!r}. Use {', '.join(sorted(present - {''} | {'all'}))}."
            )
        return None, self.examples


class Listing(NamedTuple):
    """Files, with what a CSV file says about them."""

    columns: list[str]  # other than the path
    rows: list[tuple[str, tuple[str, ...]]]  # an absolute path, and a cell for each of those columns
    problems: list[str]  # one for each input that was left out
    passed_over: dict[str, int]  # files of other types in the folders, by suffix


def read_labels(file: StrPath) -> Labels:
    """The good rows, and what is wrong with the others. Texts that differ only in case or spacing become one."""
    file, spellings = expand_home(file), dict[str, str]()
    header, rows = _after_header(file, needs_text=True)
    columns = [name.lower() for name in header]
    kind: Literal["label", "caption"] = "label" if "label" in columns else "caption"

    def parse(line: int, path: Path, cells: list[str]) -> LabelledClip:
        row = dict(zip(columns, cells, strict=True))
        if not (text := unicodedata.normalize("NFC", " ".join(row[kind].split()))):
            raise ValueError(f"has no {kind}.")
        spelling = spellings.setdefault(text.casefold(), text)
        return LabelledClip(line, path.resolve(), spelling, row.get("split", "").lower())

    return Labels(file, kind, *_parse_rows(file, columns, rows, parse))


def read_listing(file: StrPath) -> Listing:
    """As `read_labels`, but only a `path` column is needed, and the other cells stay as they are."""
    header, rows = _after_header(file := expand_home(file), needs_text=False)
    columns = [name.lower() for name in header]
    others = [index for index, name in enumerate(columns) if name != "path"]

    def parse(_line: int, path: Path, cells: list[str]) -> tuple[str, tuple[str, ...]]:
        return str(path.parent.resolve() / path.name), tuple(cells[index] for index in others)

    return Listing([header[index] for index in others], *_parse_rows(file, columns, rows, parse), {})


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


def _after_header(file: Path, *, needs_text: bool) -> tuple[list[str], _NumberedCells]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise ValueError(f"{file}: cannot be opened ({error.strerror}). Check the path.") from error

    for delimiter in _DELIMITERS:
        rows = _rows(file, text, delimiter)
        for line, cells in islice(rows, _MAX_TITLE_ROWS):
            columns = [cell.lower() for cell in cells]
            texts = columns.count("label") + columns.count("caption")
            if "path" in columns and (texts or not needs_text):
                if columns.count("path") > 1 or (needs_text and max(texts, columns.count("split")) > 1):
                    raise ValueError(f"{file}, line {line}: keep one path column, and one label or caption column.")
                if times := " and ".join(name for name in ("start_seconds", "end_seconds") if name in columns):
                    raise ValueError(
                        f"{file}, line {line}: {times} cannot be set for each row. Cut the segments into files of "
                        "their own, or rename these columns to use the whole files."
                    )
                return cells, rows
    first = text.strip().partition("\n")[0][:60]
    wanted = "'path,label' or 'path,caption'" if needs_text else "with a column 'path'"
    raise ValueError(
        f"{file}: has no header {wanted}; it begins with {first!r}. Name the columns so, and save it as 'CSV UTF-8'."
    )


def _parse_rows(
    file: Path, columns: list[str], rows: _NumberedCells, parse: Callable[[int, Path, list[str]], _Row]
) -> tuple[list[_Row], list[str]]:
    """What `parse` makes of each good row's line, file and cells, and what is wrong with each of the others."""
    parsed, problems = [], []
    for line, cells in rows:
        if [cell.lower() for cell in cells] == columns:  # two files were joined
            continue
        cells += [""] * (len(columns) - len(cells))
        try:
            _check_cells(cells, columns, file.parent)
            parsed.append(parse(line, _find(cells[columns.index("path")], file.parent), cells))
        except (ValueError, OSError) as error:
            problems.append(f"{file}, line {line}: {error}")
    if not parsed:
        raise ValueError(
            f"{problems[0]} No other row is usable." if problems else f"{file}: has a header, and no rows."
        )
    return parsed, problems


def _check_cells(cells: list[str], columns: list[str], folder: Path) -> None:
    if len(cells) > len(columns):
        raise ValueError(f"has {len(cells)} cells for {len(columns)} columns. Put quotes around a text with commas.")
    for column, cell in zip(columns, cells, strict=True):
        if any(_names_a_file(line, folder) for line in cell.splitlines()[1:]):
            raise ValueError(f"its {column} runs on over the next rows. Close its quote.")


def _names_a_file(line: str, folder: Path) -> bool:
    return any(mark in line and (folder / line.split(mark)[0][:255]).is_file() for mark in _DELIMITERS)


def _find(name: str, folder: Path) -> Path:
    if not name:
        raise ValueError("has no path.")
    if (path := listed_path(name, folder)).is_file():
        return path
    raise ValueError(f"{name} is not a file. Paths are relative to {folder.absolute()}.")
