"""The training file: JSON lines with `question`, `answer` and optionally `media`."""

import json
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeVar

from moonvit3d.media import open_media

Item = TypeVar("Item")
Result = TypeVar("Result")
_LISTED_PROBLEMS = 20
_MISTAKEN_FOR_MEDIA = {"image", "images", "video", "videos", "path", "file", "media"}


@dataclass(frozen=True)
class Sample:
    """One line of the training file, with absolute media paths."""

    line: int
    question: str
    answer: str
    media: tuple[Path, ...]


def check_lines(path: Path, numbered: Iterable[tuple[int, Item]], check: Callable[[int, Item], Result]) -> list[Result]:
    """Check every line, and report all bad ones at once.

    Args:
        path: The file, for the message.
        numbered: Line numbers with their items.
        check: Raises ValueError for a bad item.

    Returns:
        What `check` gave for each line.

    Raises:
        ValueError: It names each bad line and its cause.
    """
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


def read_samples(path: Path) -> list[Sample]:
    """Read and check the whole training file, and open every media file.

    Args:
        path: A UTF-8 file of JSON lines.

    Returns:
        The samples, in the file's order.

    Raises:
        ValueError: A line is bad, or none has media.
        OSError: The file cannot be read.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error

    @cache
    def locate(name: str) -> Path:
        with open_media(located := path.absolute().parent / name) as source:
            source.verify()
        return located

    def parse(number: int, line: str) -> Sample:
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not JSON ({error.msg}, column {error.colno}). Write one object per line.") from error
        if not isinstance(values, dict):
            raise ValueError('must be an object, such as {"question": ..., "answer": ..., "media": ...}.')
        for key in ("question", "answer"):
            if not isinstance(values.get(key), str) or not values[key].strip():
                raise ValueError(f'needs "{key}" as a text in quotes that is not empty.')
        if "media" not in values and (keys := [key for key in values if key.strip().lower() in _MISTAKEN_FOR_MEDIA]):
            raise ValueError(f'has "{keys[0]}", which would be ignored. Call it "media".')
        media = values.get("media")
        names = [] if media is None else [media] if isinstance(media, str) else media
        if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
            raise ValueError('needs "media" as a path or a list of paths.')
        return Sample(number, values["question"], values["answer"], tuple(map(locate, names)))

    samples = check_lines(path, ((number, line) for number, line in enumerate(lines, 1) if line.strip()), parse)
    if not any(sample.media for sample in samples):
        raise ValueError(f'{path}: no line has "media", so there is nothing to train the encoder on.')
    return samples


@lru_cache(maxsize=2)
def _epoch_order(samples: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(samples), samples)


def batch_for(step: int, samples: list[Sample], batch_size: int, seed: int) -> list[Sample]:
    """Choose a step's samples. It keeps no state, so resumed runs and any number of ranks agree.

    Args:
        step: Counted from 0.
        samples: The whole data set, which is shuffled for each epoch.
        batch_size: Over all ranks.
        seed: For the shuffle.

    Returns:
        The global batch.
    """
    places = (divmod(place, len(samples)) for place in range(step * batch_size, (step + 1) * batch_size))
    return [samples[_epoch_order(len(samples), seed, epoch)[index]] for epoch, index in places]
