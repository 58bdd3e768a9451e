"""The `checksums` entry of a saved folder's JSON file, which covers that file's values and the files beside it."""

import json
from collections.abc import Iterable
from pathlib import Path

from moonvit3d._utils.files import data_checksum, file_checksum, holds_checksum
from moonvit3d.checkpoints.files import CheckpointFiles, Json

_KEY = "checksums"


def write_manifest(path: Path, values: Json, covered: Iterable[Path]) -> None:
    """Writes `values` as JSON, with checksums of themselves and of finished files in or below the same folder."""
    others = {file.relative_to(path.parent).as_posix(): file_checksum(file) for file in sorted(covered)}
    own = data_checksum(json.loads(json.dumps(values | {_KEY: others})))  # of the values as they will be read
    path.write_text(json.dumps(values | {_KEY: {path.name: own} | others}, indent=2) + "\n")


def verify_manifest(files: CheckpointFiles, name: str, values: Json) -> None:
    """Checks a JSON file's own checksum, if it has one, and has `files` check the others as they are asked for."""
    if _KEY not in values and not holds_checksum(values):
        return
    others = dict(values[_KEY]) if isinstance(values.get(_KEY), dict) else {}
    own = others.pop(name, None)
    if own != data_checksum(values | {_KEY: others}):
        raise files.checksum_error(name, name)
    files.checksums |= {other: (checksum, name) for other, checksum in others.items()}
