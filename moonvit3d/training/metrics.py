"""The metrics log: one line of JSON per step."""

import json
import re
from pathlib import Path

from moonvit3d._utils.atomic import atomic_file, naming_write_errors

_FIRST_LINE = re.compile(
    rb'\{"step": 1, "loss": \S+, "gradient_norm": \S+, "learning_rate": \S+, "seconds": \S+(\}\n|, ")'
)


def check_log(path: Path) -> None:
    """Refuse another trainer's log of the same name, which a new run would empty.

    Args:
        path: Where the log goes.

    Raises:
        ValueError: Another program wrote it.
    """
    if path.exists() and path.stat().st_size and not _FIRST_LINE.match(path.read_bytes()):
        raise ValueError(f"{path}: is not this command's log, and training would overwrite it. Choose a new folder.")


def rewind_log(path: Path, steps: int) -> None:
    """Drop the lines that a killed run wrote after its last checkpoint.

    Args:
        path: The log, which is created if it is absent.
        steps: How many lines to keep.
    """
    kept = path.read_bytes().splitlines(keepends=True)[:steps] if path.exists() else []
    with atomic_file(path) as staged:
        staged.write_bytes(b"".join(kept))


def log_step(
    path: Path, step: int, learning_rate: float, seconds: float, *, loss: float, gradient_norm: float, **others: object
) -> None:
    """Append one line.

    Args:
        path: The log.
        step: Counted from 1.
        learning_rate: The projector's or the head's, in this step.
        seconds: How long the step took.
        loss: The mean over the answer tokens, or over the clips.
        gradient_norm: Before clipping.
        **others: Toggle's counts and the held-out scores, where there are any.
    """
    record = {"step": step, "loss": loss, "gradient_norm": gradient_norm, "learning_rate": learning_rate}
    with naming_write_errors(path), path.open("a") as log:
        log.write(json.dumps(record | {"seconds": seconds} | others) + "\n")
