"""The files in a checkpoint's folder, and the checksums that a saved folder keeps of them.

A manifest is a JSON file with a `checksums` entry, which covers its own values and the files beside it.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from moonvit3d._utils.files import StrPath, data_checksum, expand_home, file_checksum, holds_checksum
from moonvit3d.errors import CheckpointError

Json = dict[str, Any]
CONFIG_NAMES = ("config.json", "vision_config.json")  # some extracts use the second


class CheckpointFiles:
    """A local folder. Messages and identities call it `source`."""

    on_hub = False
    revision: str | None = None

    def __init__(self, folder: StrPath) -> None:
        self.folder = expand_home(folder).resolve()
        self.source = str(self.folder)
        self.checksums: dict[str, tuple[str, str]] = {}  # by file name: its checksum, and the manifest that gave it
        self.mapped: dict[Path, os.stat_result] = {}  # the weight files, as they were when they were read

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    def is_known_absent(self, name: str) -> bool:
        return not (self.folder / name).is_file()

    def _locate(self, name: str, must_know: bool) -> Path | None:
        return None if self.is_known_absent(name) else self.folder / name

    def find(self, name: str, *, must_know: bool = False) -> Path | None:
        """A file's local path, or None if the checkpoint lacks it. A file that has a checksum is checked.

        While the hub is out of reach, a file that is not cached counts as absent. With `must_know`, that is an error.
        """
        if PureWindowsPath(name).anchor or ".." in PurePosixPath(name).parts or "\\" in name:
            raise CheckpointError(f"{self.source}: names the file '{name}', outside its own folder. Do not trust it.")
        path = self._locate(name, must_know or name in self.checksums)
        if name in self.checksums:
            checksum, manifest = self.checksums[name]
            if path is None:
                raise CheckpointError(f"{self.source}: has no {name}. Copy the whole folder, or save the model again.")
            if file_checksum(path) != checksum:
                raise self.checksum_error(name, manifest)
        return path

    def require(self, name: str) -> Path:
        if (path := self.find(name, must_know=True)) is None:
            raise CheckpointError(f"{self.source}: has no {name}. Check that this is a model and that it is complete.")
        return path

    def require_config(self) -> Path:
        for name in CONFIG_NAMES:
            if path := self.find(name):
                return path
        refuse_gguf(self.source, self.names())
        return self.require("config.json")

    def require_weights(self) -> Path:
        """Fetch and check every weight file, for a library that reads them itself. Returns the folder."""
        index = self.find("model.safetensors.index.json")
        shards = set(self.read_json(index).get("weight_map", {}).values()) if index else {"model.safetensors"}
        for name in sorted(shards - {path.name for path in self.mapped}):
            self.require(name)
        self.find("generation_config.json")
        return self.folder

    def read_json(self, path: Path) -> Json:
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path}: is not valid JSON ({error}). Repair it, or download it again.") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path}: does not hold a JSON object. Repair it, or download it again.")
        return values

    def verify_manifest(self, name: str, values: Json) -> None:
        """Check a manifest's own checksum, if it has one. `find` then checks the files that it covers."""
        if "checksums" not in values and not holds_checksum(values):
            return
        others = dict(values["checksums"]) if isinstance(values.get("checksums"), dict) else {}
        own = others.pop(name, None)
        if own != data_checksum(values | {"checksums": others}):
            raise self.checksum_error(name, name)
        self.checksums |= {other: (checksum, name) for other, checksum in others.items()}

    def checksum_error(self, name: str, manifest: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder / name}: is truncated, damaged or edited, since its checksum does not match. Restore it, or "
            f'save the model again. To keep a change made on purpose, remove "checksums" from {manifest}.'
        )

    def require_unchanged(self, path: Path) -> None:
        """A text encoder is read on first use. By then, a local file may hold another model than the tower's."""
        now = path.stat()
        before = self.mapped.setdefault(path, now)
        if not self.on_hub and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise CheckpointError(f"{path}: has changed since the model was loaded from it. Load the model again.")

    def check_not_overwritten(self) -> None:
        """Mapped tensors survive when their file is replaced or deleted, but they change when it is written to."""
        for path, before in self.mapped.items():
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), before):
                    self.require_unchanged(path)


def write_manifest(path: Path, values: Json, covered: Iterable[Path]) -> None:
    """Write `values` as JSON, with checksums of themselves and of finished files in or below the same folder."""
    others = {file.relative_to(path.parent).as_posix(): file_checksum(file) for file in sorted(covered)}
    own = data_checksum(json.loads(json.dumps(values | {"checksums": others})))  # of the values as they will be read
    path.write_text(json.dumps(values | {"checksums": {path.name: own} | others}, indent=2) + "\n")


def conversion_error(source: StrPath, kind: str) -> CheckpointError:
    """For weights that were renamed, transposed or quantized for another runtime."""
    return CheckpointError(
        f"{source}: is {kind} conversion, which cannot be loaded. Use the model that it was converted from, such as "
        "moonshotai/Kimi-K2.5. Only the files that hold its vision weights are downloaded."
    )


def refuse_gguf(source: StrPath, names: Iterable[str]) -> None:
    if any(name.lower().endswith(".gguf") for name in names):
        raise conversion_error(source, "a GGUF")
