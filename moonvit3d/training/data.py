"""Reads and checks training files of JSON lines, and orders the samples."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from moonvit3d._utils.files import listed_path
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import MediaError
from moonvit3d.media import open_media
from moonvit3d.preprocess import InputPlan, plan_input
from moonvit3d.sampling import Sampling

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


def read_json_lines(path: Path, example: str, parse: Callable[[int, dict[str, Any]], Result]) -> list[Result]:
    """Read a file with one JSON object on each line that is not blank.

    Args:
        path: A UTF-8 file.
        example: A good line, for messages.
        parse: Takes a line's number and object, and raises ValueError if it is bad.

    Returns:
        What `parse` gave for each line.

    Raises:
        ValueError: It names each bad line and its cause.
        OSError: The file cannot be read.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error

    if lines[0].strip() == "[":
        raise ValueError(f"{path}: is one JSON array. Write one object per line instead, such as {example}.")

    def check(number: int, line: str) -> Result:
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"is not JSON ({error.msg}, column {error.colno}). Write one object per line.") from error
        if not isinstance(values, dict):
            raise ValueError(f"must be an object, such as {example}.")
        return parse(number, values)

    return check_lines(path, ((number, line) for number, line in enumerate(lines, 1) if line.strip()), check)


def require_text(values: dict[str, Any], key: str) -> str:
    """A line's text under this key, or a ValueError."""
    text = values.get(key)
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f'needs "{key}" as a text in quotes that is not empty.')
    return text


def media_names(values: dict[str, Any]) -> list[str]:
    """A line's media paths as they are written, or a ValueError."""
    if "media" not in values and (keys := [key for key in values if key.strip().lower() in _MISTAKEN_FOR_MEDIA]):
        raise ValueError(f'has "{keys[0]}", which would be ignored. Call it "media".')
    media = values.get("media")
    names = [] if media is None else [media] if isinstance(media, str) else media
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ValueError('needs "media" as a path or a list of paths.')
    return names


def verify_media(path: Path) -> Path:
    """Gives the path back, or raises a MediaError if the file cannot be read."""
    with open_media(path) as source:
        source.verify()
    return path


def plan_media(path: Path, config: MoonViT3DConfig, sampling: Sampling, budget: int | None) -> InputPlan:
    """A file's plan at its free size, or a MediaError if it is over a limit or cannot fit Toggle's budget."""
    with open_media(path) as source:
        free = plan_input(source, config, sampling)
        if budget:
            try:
                plan_input(source, config, replace(sampling, max_tokens=budget))
            except MediaError as error:
                raise MediaError(str(error).replace(f"max_tokens={budget}", f"--toggle-tokens {budget}")) from error
        return free


def read_samples(path: Path) -> list[Sample]:
    """Read and check the whole training file, and open every media file.

    Args:
        path: JSON lines with `question`, `answer` and optionally `media`.

    Returns:
        The samples, in the file's order.

    Raises:
        ValueError: A line is bad, or none has media.
        OSError: The file cannot be read.
    """
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ValueError(f"{path}: a table of labels or captions needs --objective retrieval.")
    locate = cache(lambda name: verify_media(listed_path(name, path.absolute().parent)))

    def parse(number: int, values: dict[str, Any]) -> Sample:
        if "text" in values and "question" not in values:
            raise ValueError('has "text" and no "question". For such pairs, add --objective retrieval.')
        question, answer = require_text(values, "question"), require_text(values, "answer")
        return Sample(number, question, answer, tuple(map(locate, media_names(values))))

    samples = read_json_lines(path, '{"question": ..., "answer": ..., "media": ...}', parse)
    if not any(sample.media for sample in samples):
        raise ValueError(f'{path}: no line has "media", so there is nothing to train the encoder on.')
    return samples


@lru_cache(maxsize=2)
def _epoch_order(samples: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(samples), samples)


def batch_for(step: int, samples: Sequence[Item], batch_size: int, seed: int) -> list[Item]:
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
