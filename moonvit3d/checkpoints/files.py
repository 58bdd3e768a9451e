"""The files of a checkpoint, in a folder or on the hub. Hub files are fetched one by one, as they are asked for."""

import errno
import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from moonvit3d._utils.files import StrPath, expand_home, file_checksum
from moonvit3d._utils.hub import USE_A_FOLDER, explain_refusal, is_not_found
from moonvit3d.errors import CheckpointError

Json = dict[str, Any]
_CONFIG_NAMES = ("config.json", "vision_config.json")  # some extracts use the second


def conversion_error(source: StrPath, kind: str) -> CheckpointError:
    """For weights that were renamed, transposed or quantized for another runtime."""
    return CheckpointError(
        f"{source}: is {kind} conversion, which cannot be loaded. Use the model that it was converted from, such as "
        "moonshotai/Kimi-K2.5. Only the files that hold its vision weights are downloaded."
    )


class CheckpointFiles:
    """`source` is the hub id or the absolute folder. `revision` is the commit that every file comes from."""

    def __init__(
        self,
        source: StrPath,
        *,
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> None:
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise CheckpointError(f"A model is named by a hub id or a folder, not {source!r}.")
        self._cache_dir = None if cache_dir is None else Path(cache_dir)
        self._token, self._local_files_only = token, local_files_only
        self.checksums: dict[str, tuple[str, str]] = {}  # by file name: its checksum, and the JSON file that gave it
        self._read: dict[Path, os.stat_result] = {}  # the weight files, as they were when first read
        self._absent: set[str] = set()
        self._config_name = _CONFIG_NAMES[0]

        path = expand_home(source)
        self.on_hub = not path.is_dir()
        if not self.on_hub:
            self.folder = path.resolve()
            self.source, self.revision = str(self.folder), None
            return
        if path.suffix.lower() == ".gguf":
            raise conversion_error(source, "a GGUF")
        if path.exists():
            raise CheckpointError(f"{source}: is a file. Pass the folder that holds config.json and the weights.")
        if not isinstance(source, str) or source.startswith((".", "~")) or PureWindowsPath(source).anchor:
            raise CheckpointError(f"{source}: no such folder. Check the path, or pass a hub id.")
        self.source, self.revision = source, revision
        self.folder = self.require_config().parent  # the cache names a snapshot after its commit
        self.revision = self.folder.name

    def find(self, name: str, *, unknown_is_absent: bool = False) -> Path | None:
        """A file's local path, or None if the checkpoint lacks it. It is fetched, and checked if it has a checksum.

        With `unknown_is_absent`, a file that is not cached counts as absent while the hub is out of reach.
        """
        parts = PurePosixPath(name)
        if PureWindowsPath(name).anchor or ".." in parts.parts or "\\" in name:
            raise CheckpointError(f"{self.source}: names the file '{name}', outside its own folder. Do not trust it.")
        if self.on_hub:
            path = self._fetch(name, unknown_is_absent)
        else:
            path = self.folder / name if (self.folder / name).is_file() else None

        if name in self.checksums:
            checksum, manifest = self.checksums[name]
            if path is None:
                raise CheckpointError(f"{self.source}: has no {name}. Copy the whole folder, or save the model again.")
            if file_checksum(path) != checksum:
                raise self.checksum_error(name, manifest)
        return path

    def require_config(self) -> Path:
        """The model's config file, under either of its names."""
        for name in _CONFIG_NAMES:
            try:
                if path := self.find(name):
                    self._config_name = name
                    return path
            except CheckpointError:  # the cache does not record that a mirror had no config.json
                if name == _CONFIG_NAMES[1] or not self._is_cached(_CONFIG_NAMES[1]):
                    raise
        if not self.on_hub:
            self.refuse_gguf(self.top_level_names())
        elif not self._local_files_only:
            self.refuse_gguf(self._listing or [])
        return self.require("config.json")

    def _is_cached(self, name: str) -> bool:
        with suppress(errors.HFValidationError):
            path = try_to_load_from_cache(self.source, name, cache_dir=self._cache_dir, revision=self.revision)
            return isinstance(path, str)
        return False

    def refuse_gguf(self, names: list[str]) -> None:
        """For a checkpoint that turned out to lack a config or safetensors. `names` are its files."""
        if any(name.lower().endswith(".gguf") for name in names):
            raise conversion_error(self.source, "a GGUF")

    def require_weights(self) -> Path:
        """Fetches and checks every weight file, and gives the folder, for a library that reads them itself."""
        index = self.find("model.safetensors.index.json", unknown_is_absent=True)
        shards = set(self.read_json(index).get("weight_map", {}).values()) if index else {"model.safetensors"}
        for name in sorted(shards - {path.name for path in self._read}):
            self.require(name)
        self.find("generation_config.json", unknown_is_absent=True)
        return self.folder

    def checksum_error(self, name: str, manifest: str) -> CheckpointError:
        """The error for a file that differs from its checksum in the JSON file `manifest`."""
        return CheckpointError(
            f"{self.folder / name}: is truncated, damaged or edited, since its checksum does not match. Restore it, or "
            f'save the model again. To keep a change made on purpose, remove "checksums" from {manifest}.'
        )

    def note_read(self, path: Path, *, may_be_new: bool = False) -> None:
        """A text encoder is read on first use, when a local file may hold another model than the tower came from."""
        if may_be_new or path not in self._read:
            self._read[path] = path.stat()
        self._require_unchanged(path)

    def check_not_overwritten(self) -> None:
        """Mapped tensors outlive a file that is replaced or deleted, but change with one that is written to."""
        for path, before in self._read.items():
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), before):
                    self._require_unchanged(path)

    def _require_unchanged(self, path: Path) -> None:
        now, before = path.stat(), self._read[path]
        if not self.on_hub and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise CheckpointError(f"{path}: has changed since the model was loaded from it. Load the model again.")

    def is_known_absent(self, name: str) -> bool:
        """Whether a file is surely not part of the checkpoint, without asking the hub."""
        if not self.on_hub:
            return not (self.folder / name).is_file()
        known = try_to_load_from_cache(self.source, name, cache_dir=self._cache_dir, revision=self.revision)
        return name in self._absent or not isinstance(known, str | None)  # the cache also records absent files

    def require(self, name: str) -> Path:
        """As `find`, but an absent file is a CheckpointError too."""
        if (path := self.find(name)) is None:
            raise CheckpointError(f"{self.source}: has no {name}. Check that this is a model and that it is complete.")
        return path

    def read_json(self, path: Path) -> Json:
        """The JSON object in a file, or a CheckpointError that names the file."""
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{path}: is not valid JSON ({error}). Repair it, or download it again.") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path}: does not hold a JSON object. Repair it, or download it again.")
        return values

    def top_level_names(self) -> list[str]:
        """Without the hub's own list, these are the files in the cache."""
        if self.on_hub and not self._local_files_only:
            if self._listing is not None:
                return sorted(name for name in self._listing if "/" not in name and not name.startswith("."))
            self.find("model.safetensors", unknown_is_absent=True)
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    @cached_property
    def _listing(self) -> list[str] | None:
        try:
            return HfApi(token=self._token).list_repo_files(self.source, revision=self.revision)
        except Exception:  # a mirror may serve files only
            return None

    def _download(self, name: str, local_files_only: bool) -> Path:
        options: Json = {"revision": self.revision, "cache_dir": self._cache_dir, "token": self._token}
        try:
            return Path(hf_hub_download(self.source, name, local_files_only=local_files_only, **options))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            with suppress(errors.LocalEntryNotFoundError):  # a cache that cannot take a newer commit serves its own
                return Path(hf_hub_download(self.source, name, local_files_only=True, **options))
            raise

    def _believe_not_found(self, name: str) -> None:
        """A mirror answers a plain 404 for a file that the model lacks, and for one that the mirror lacks."""
        if name not in _CONFIG_NAMES:
            if self._listing is not None:
                is_absent = name not in self._listing
            else:  # at least it must know the commit
                url = hf_hub_url(self.source, self._config_name, revision=self.revision)
                is_absent = False
                with suppress(errors.HfHubHTTPError):
                    is_absent = bool(get_hf_file_metadata(url, token=self._token))
            if not is_absent:
                raise CheckpointError(
                    f"{self.source}: the mirror does not serve {name} (HTTP 404), which the model may need. "
                    f"Unset HF_ENDPOINT, {USE_A_FOLDER}."
                )
        self._absent.add(name)

    def _fetch(self, name: str, unknown_is_absent: bool) -> Path | None:
        if name in self._absent:
            return None
        try:
            local_only = self._local_files_only or (unknown_is_absent and not self._is_worth_asking(name))
            return self._download(name, local_only)
        except errors.LocalEntryNotFoundError as error:
            if is_not_found(error):
                self._believe_not_found(name)
            if unknown_is_absent or self.is_known_absent(name):
                return None
            cause = explain_refusal(error) or (
                f"{name} is not in the cache, and the hub cannot be reached or is switched off. "
                f"Check the connection, {USE_A_FOLDER}."
            )
            raise CheckpointError(f"{self.source}: {cause}") from error
        except errors.EntryNotFoundError:
            self._absent.add(name)
            return None
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.source}: has no revision '{self.revision}'. Check its spelling.") from error
        except errors.HFValidationError as error:
            raise CheckpointError(f"{self.source}: is no folder here, and no valid hub id. Check the name.") from error
        except Exception as error:  # the hub's HTTP client, and so its exceptions, change between releases
            refusal = explain_refusal(error)
            if refusal and unknown_is_absent and any(self.folder.glob("*.safetensors")):
                return None  # an expired token does not take away a model that is in the cache
            reason = str(error).strip().partition("\n")[0]
            cause = refusal or f"fetching {name} failed ({reason}). Retry, {USE_A_FOLDER}."
            raise CheckpointError(f"{self.source}: {cause}") from error

    def _is_worth_asking(self, name: str) -> bool:
        """At most one request, without retries, so that a cached model does not wait for a hub that is out of reach."""
        if (self.folder / name).exists() or self.is_known_absent(name):
            return False
        try:
            HfApi(token=self._token).file_exists(self.source, name, revision=self.revision)
        except Exception as error:
            return explain_refusal(error) is not None
        return True
