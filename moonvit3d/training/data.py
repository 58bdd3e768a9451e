"""Reads and checks training data, holds some of it out, and orders the rest."""

import csv
import json
import random
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from moonvit3d._utils.atomic import atomic_file
from moonvit3d._utils.files import listed_path
from moonvit3d.labels import (
    TRAINING_SPLITS,
    VALIDATION_SPLITS,
    LabelledClip,
    Labels,
    read_labels,
    warn_of_unknown_splits,
)
from moonvit3d.media import Clip, open_media
from moonvit3d.sampling import Sampling

_HELD_OUT_SPLITS = (*VALIDATION_SPLITS, "test")  # in order of preference
_MIN_CLIPS_TO_HOLD_OUT, _MAX_HELD_OUT_CLIPS = 50, 500
Item = TypeVar("Item")
T = TypeVar("T")
_LISTED_PROBLEMS = 20
_MISTAKEN_FOR_MEDIA = {"image", "images", "video", "videos", "path", "file", "media"}
_CHOOSES_FRAMES = {*vars(Sampling()), "video_start", "video_end"}


def check_lines(path: Path, numbered: Iterable[tuple[int, Item]], check: Callable[[int, Item], T]) -> list[T]:
    """Check every line, and report all bad ones at once."""
    results, problems = [], []
    for number, item in numbered:
        try:
            results.append(check(number, item))
        except ValueError as error:
            problems.append((number, str(error)))
    if problems:
        listed = " ".join(f"Line {number}: {cause}" for number, cause in problems[:_LISTED_PROBLEMS])
        rest = ", ".join(str(number) for number, _ in problems[_LISTED_PROBLEMS : 10 * _LISTED_PROBLEMS])
        raise ValueError(f"{path}: {len(problems)} bad line(s). {listed}{f' Next are lines {rest}.' if rest else ''}")
    return results


def read_json_lines(path: Path, example: str, parse: Callable[[int, dict[str, Any]], T]) -> list[T]:
    """Read a file with one JSON object on each line that is not blank."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error

    if lines[0].strip() == "[":
        raise ValueError(f"{path}: is one JSON array. Write one object per line instead, such as {example}.")

    def check(number: int, line: str) -> T:
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not JSON ({error.msg}, column {error.colno}). Write one object per line.") from error
        if not isinstance(values, dict):
            raise ValueError(f"must be an object, such as {example}.")
        return parse(number, values)

    return check_lines(path, ((number, line) for number, line in enumerate(lines, 1) if line.strip()), check)


def require_text(values: dict[str, Any], key: str) -> str:
    text = values.get(key)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'needs "{key}" as a text in quotes that is not empty.')
    return text


def media_names(values: dict[str, Any], applied: Collection[str] = ()) -> list[str]:
    """A line's media paths as they are written, or a ValueError. The caller reads the `applied` keys."""
    if keys := [key for key in values if key.strip().lower() in _MISTAKEN_FOR_MEDIA and key not in ("media", *applied)]:
        raise ValueError(f'has "{keys[0]}", which would be ignored. Call it "media".')
    media = values.get("media")
    names = [] if media is None else [media] if isinstance(media, str) else media
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ValueError('needs "media" as a path or a list of paths.')
    return names


def media_files(media: Path | Clip) -> list[Path]:
    return list(media.frames) if isinstance(media, Clip) else [media]


def verify_media(path: Path) -> Path:
    """Gives the path back, or raises a MediaError if the file cannot be read."""
    with open_media(path) as source:
        source.verify()
    return path


class Sample(NamedTuple):
    number: int  # its place among the training samples
    is_budgeted: bool  # by Toggle


class Pairs(NamedTuple):
    kind: str  # "label" or "caption"
    training: list[LabelledClip]
    held_out: list[LabelledClip]


def read_pairs(path: Path, held_out: str | None) -> Pairs:
    """Checks JSON lines of `media`, `text` and `split`, or `evaluate`'s CSV file, and opens every file that is used."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        is_json = path.suffix.lower() in (".jsonl", ".json") or file.read(4096).lstrip().startswith("{")
    labels = _read_json_pairs(path) if is_json else read_labels(path)
    if labels.problems:  # `evaluate` leaves such rows out, but a run of hours should not start without them
        raise ValueError(f"{len(labels.problems)} bad line(s). {' '.join(labels.problems[:20])}")

    training, scored = _split(labels, held_out)
    if len({example.text for example in training}) < 2:
        raise ValueError(f"{path}: training needs two or more different texts in rows whose split is 'train' or empty.")
    warn_of_unknown_splits(labels, scored)
    trained_clips, scored_rows, verify = {example.path for example in training}, set(scored), cache(verify_media)

    def check(_line: int, example: LabelledClip) -> None:
        verify(example.path)
        if example in scored_rows and example.path in trained_clips:
            raise ValueError(f"{example.path.name} is held out, but also trained on. Keep each clip in one split.")

    check_lines(path, ((example.line, example) for example in sorted(training + scored)), check)
    if not scored and held_out is None:
        warnings.warn(
            f"{path}: nothing is held out, so nothing shows what training gains. Give some rows the split 'test'.",
            stacklevel=2,
        )
    return Pairs(labels.kind, training, scored)


def _read_json_pairs(path: Path) -> Labels:
    spellings: dict[str, str] = {}

    def parse(number: int, values: dict[str, Any]) -> LabelledClip:
        text = unicodedata.normalize("NFC", " ".join(require_text(values, "text").split()))
        if len(names := media_names(values)) != 1:
            raise ValueError('needs "media" as one path.')
        for key in _CHOOSES_FRAMES.intersection(values):
            warnings.warn(f'{path}: "{key}" is ignored, since the run\'s options choose all frames.', stacklevel=1)
        split = "" if values.get("split") in (None, "") else require_text(values, "split").strip().lower()
        media = listed_path(names[0], path.parent).resolve()
        return LabelledClip(number, media, spellings.setdefault(text.casefold(), text), split)

    return Labels(path, "caption", read_json_lines(path, '{"media": ..., "text": ...}', parse), [])


def _split(labels: Labels, held_out: str | None) -> tuple[list[LabelledClip], list[LabelledClip]]:
    present = {example.split for example in labels.examples}
    training = [example for example in labels.examples if example.split in TRAINING_SPLITS]
    if held_out is None and present == {""}:
        return _hold_out_a_tenth(training)

    name = (held_out or next((name for name in _HELD_OUT_SPLITS if name in present), "none")).strip().lower()
    if name == "none":
        return training, []
    if name not in (others := present - {*TRAINING_SPLITS}):
        choices = ", ".join([*sorted(others), "none"])
        raise ValueError(f"{labels.file}: has no split {held_out!r} to hold out. Set --held-out to one of: {choices}.")
    return training, [example for example in labels.examples if example.split == name]


def write_split(pairs: Pairs, path: Path) -> None:
    """Writes a CSV file with which `evaluate` scores only the held-out clips."""
    with atomic_file(path) as staged, staged.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        splits = (("train", pairs.training), ("test", pairs.held_out))
        rows = [(each.path, each.text, split) for split, examples in splits for each in examples]
        csv.writer(file).writerows([("path", pairs.kind, "split"), *rows])


def _hold_out_a_tenth(examples: Sequence[LabelledClip]) -> tuple[list[LabelledClip], list[LabelledClip]]:
    """The same clips for every seed, so that runs can be compared."""
    clips = list(dict.fromkeys(example.path for example in examples))
    count = min(len(clips) // 10, _MAX_HELD_OUT_CLIPS) if len(clips) >= _MIN_CLIPS_TO_HOLD_OUT else 0
    chosen = set(random.Random(0).sample(clips, count))
    return [each for each in examples if each.path not in chosen], [each for each in examples if each.path in chosen]


@lru_cache(maxsize=2)
def _epoch_order(samples: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(samples), samples)


def batch_for(step: int, samples: int, batch_size: int, seed: int) -> list[int]:
    """A step's samples, from a new shuffle each epoch. It has no state, so resumed runs and all ranks agree."""
    places = (divmod(place, samples) for place in range(step * batch_size, (step + 1) * batch_size))
    return [_epoch_order(samples, seed, epoch)[index] for epoch, index in places]
