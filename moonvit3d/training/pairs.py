"""The data for retrieval: clips with their texts, from JSON lines or a CSV file, and the split that is held out."""

import random
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from moonvit3d._utils.files import listed_path
from moonvit3d.evaluation.labels import (
    TRAINING_SPLITS,
    VALIDATION_SPLITS,
    Example,
    Labels,
    read_labels,
    warn_of_unknown_splits,
)
from moonvit3d.training.data import check_lines, media_names, read_json_lines, require_text, verify_media

_HELD_OUT_SPLITS = (*VALIDATION_SPLITS, "test")  # in order of preference
_MIN_CLIPS_TO_HOLD_OUT, _MAX_HELD_OUT_CLIPS = 50, 500


class Pairs(NamedTuple):
    kind: str  # "label" or "caption"
    training: list[Example]
    held_out: list[Example]


def read_pairs(path: Path, held_out: str | None) -> Pairs:
    """Read and check the whole training file, and open every media file that is used.

    Args:
        path: JSON lines of `media`, `text` and optionally `split`, or the CSV file that `evaluate` reads.
        held_out: The split to score, or "none". By default a validation split, or else the test split. If the file
            has no splits, it is a tenth of the clips.

    Returns:
        The rows to train on and to score.

    Raises:
        ValueError: A line is bad, or the splits are unfit.
        OSError: The file cannot be read.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        is_json = path.suffix.lower() in (".jsonl", ".json") or file.read(4096).lstrip().startswith("{")
    labels = _read_json_pairs(path) if is_json else read_labels(path)
    if labels.problems:  # `evaluate` leaves such rows out, but a run of hours should not start without them
        raise ValueError(f"{len(labels.problems)} bad line(s). {' '.join(labels.problems[:20])}")

    training, scored = _split(labels, held_out)
    if len({example.text for example in training}) < 2:
        raise ValueError(
            f"{path}: training needs rows of two or more different texts, in the split 'train' or in none."
        )
    warn_of_unknown_splits(labels, scored)
    trained_clips, scored_rows, verify = {example.path for example in training}, set(scored), cache(verify_media)

    def check(_line: int, example: Example) -> None:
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

    def parse(number: int, values: dict[str, Any]) -> Example:
        text = unicodedata.normalize("NFC", " ".join(require_text(values, "text").split()))
        if len(names := media_names(values)) != 1:
            raise ValueError('needs "media" as one path.')
        split = "" if values.get("split") in (None, "") else require_text(values, "split").strip().lower()
        media = listed_path(names[0], path.parent).resolve()
        return Example(number, media, spellings.setdefault(text.casefold(), text), split)

    return Labels(path, "caption", read_json_lines(path, '{"media": ..., "text": ...}', parse), [])


def _split(labels: Labels, held_out: str | None) -> tuple[list[Example], list[Example]]:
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


def _hold_out_a_tenth(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """The same clips for every seed, so that runs can be compared."""
    clips = list(dict.fromkeys(example.path for example in examples))
    count = min(len(clips) // 10, _MAX_HELD_OUT_CLIPS) if len(clips) >= _MIN_CLIPS_TO_HOLD_OUT else 0
    chosen = set(random.Random(0).sample(clips, count))
    return [each for each in examples if each.path not in chosen], [each for each in examples if each.path in chosen]
