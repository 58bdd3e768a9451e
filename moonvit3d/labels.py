"""Reads a CSV file that lists clips, as spreadsheets save it: with labels or captions, or with any other columns."""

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
        """The name and the rows of the split to score. The name is None for "all".

        The default is "test", or else a validation split, or else all rows. If the file holds rows out under another
        name, the caller must choose.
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
    rows: list[tuple[str, list[str]]]  # an absolute path, and a cell for each of those columns
    problems: list[str]  # one for each input that was left out
    passed_over: dict[str, int]  # files of other types in the folders, by suffix


def read_labels(file: StrPath) -> Labels:
    """The good rows, and what is wrong with the others. Texts that differ only in case or spacing become one."""
    file, spellings, examples = expand_home(file), dict[str, str](), []
    header, rows, problems = _read_table(file, needs_text=True)
    columns = [name.lower() for name in header]
    kind: Literal["label", "caption"] = "label" if "label" in columns else "caption"
    for line, path, cells in rows:
        row = dict(zip(columns, cells, strict=True))
        text = unicodedata.normalize("NFC", " ".join(row[kind].split()))
        text = spellings.setdefault(text.casefold(), text)
        examples.append(LabelledClip(line, path.resolve(), text, row.get("split", "").lower()))
    return Labels(file, kind, examples, problems)


def read_listing(file: Path) -> Listing:
    """As `read_labels`, but only a `path` column is needed, and the other cells stay as they are."""
    header, rows, problems = _read_table(file, needs_text=False)
    others = [index for index, name in enumerate(header) if name.lower() != "path"]
    files = [(str(path.parent.resolve() / path.name), [cells[index] for index in others]) for _, path, cells in rows]
    return Listing([header[index] for index in others], files, problems, {})


def warn_of_unknown_splits(labels: Labels, scored: Iterable[LabelledClip]) -> None:
    """Without this warning, a row whose split is mistyped would be left out silently."""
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


def _read_table(file: Path, *, needs_text: bool) -> tuple[list[str], list[tuple[int, Path, list[str]]], list[str]]:
    """The header; the line, file and cells of each good row; and what is wrong with each of the other rows."""
    header, rows = _after_header(file, needs_text=needs_text)
    columns, good, problems = [name.lower() for name in header], [], []
    required = ("path", "label", "caption") if needs_text else ("path",)
    for line, cells in rows:
        if [cell.lower() for cell in cells] == columns:  # two files were joined
            continue
        cells += [""] * (len(columns) - len(cells))
        try:
            good.append((line, _check_row(cells, columns, required, file.parent), cells))
        except (ValueError, OSError) as error:
            problems.append(f"{file}, line {line}: {error}")
    if not good:
        raise ValueError(f"{problems[0]} No other row is usable." if problems else f"{file}: has a header but no rows.")
    return header, good, problems


def _check_row(cells: list[str], columns: list[str], required: tuple[str, ...], folder: Path) -> Path:
    """Gives the row's file, or raises a ValueError that says what is wrong."""
    if len(cells) > len(columns):
        raise ValueError(f"has {len(cells)} cells for {len(columns)} columns. Put quotes around a text with commas.")
    for column, cell in zip(columns, cells, strict=True):
        if any(_names_a_file(line, folder) for line in cell.splitlines()[1:]):
            raise ValueError(f"its {column} runs on over the next rows. Close its quote.")
        if not cell and column in required:
            raise ValueError(f"has no {column}.")
    name = cells[columns.index("path")]
    if not (path := listed_path(name, folder)).is_file():
        raise ValueError(f"{name} is not a file. Paths are relative to {folder.absolute()}.")
    return path


def _names_a_file(line: str, folder: Path) -> bool:
    return any(mark in line and (folder / line.split(mark)[0][:255]).is_file() for mark in _DELIMITERS)
