"""The files of a checkpoint, in a folder or on the hub. Hub files are fetched one by one, as they are asked for."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from moonvit3d._utils.paths import StrPath, expand_home
from moonvit3d.errors import CheckpointError

Json = dict[str, Any]
_USE_A_FOLDER = "or download the model elsewhere and pass its local folder"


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
        path = expand_home(source)
        self.on_hub = not path.is_dir()
        if not self.on_hub:
            self.folder = path.resolve()
            self.source, self.revision = str(self.folder), None
            return
        if path.exists():
            raise CheckpointError(f"{source}: is a file. Pass the folder that holds config.json and the weights.")
        if not isinstance(source, str) or source.startswith(("/", ".", "~")):
            raise CheckpointError(f"{source}: no such folder. Check the path, or pass a hub id.")
        self.source, self.revision = source, revision
        self.folder = self.require("config.json").parent  # the cache names a snapshot after its commit
        self.revision = self.folder.name

    def find(self, name: str, *, unknown_is_absent: bool = False) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        parts = PurePosixPath(name)
        if parts.is_absolute() or ".." in parts.parts or "\\" in name:
            raise CheckpointError(f"{self.source}: names the file '{name}', outside its own folder. Do not trust it.")
        if not self.on_hub:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return self._download(name)
        except errors.LocalEntryNotFoundError as error:
            known = try_to_load_from_cache(self.source, name, cache_dir=self._cache_dir, revision=self.revision)
            if unknown_is_absent or known is not None:  # the cache also remembers what the hub does not have
                return None
            raise CheckpointError(
                f"{self.source}: {name} is not in the cache, and the hub cannot be reached or is switched off. "
                f"Check the connection, {_USE_A_FOLDER}."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.source}: has no revision '{self.revision}'. Check its spelling.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.source}: is no folder here, and no model on the hub that you may read. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from error
        except Exception as error:  # the hub's HTTP client, and so its exceptions, change between releases
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.source}: fetching {name} failed ({reason}). Retry, {_USE_A_FOLDER}."
            ) from error

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise CheckpointError(f"{self.source}: has no {name}. Check that this is a model and that it is complete.")
        return path

    def read_json(self, path: Path) -> Json:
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
            try:
                names = HfApi(token=self._token).list_repo_files(self.source, revision=self.revision)
                return sorted(name for name in names if "/" not in name and not name.startswith("."))
            except Exception:
                self.find("model.safetensors", unknown_is_absent=True)
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    def _download(self, name: str) -> Path:
        path = hf_hub_download(
            self.source,
            name,
            revision=self.revision,
            cache_dir=self._cache_dir,
            token=self._token,
            local_files_only=self._local_files_only,
        )
        return Path(path)
