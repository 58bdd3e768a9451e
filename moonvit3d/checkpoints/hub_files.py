"""The files of a checkpoint on the hub. They are fetched one by one, as they are asked for, and all from one commit."""

import errno
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from moonvit3d._utils.files import StrPath
from moonvit3d._utils.hub import USE_A_FOLDER, explain_refusal, http_status
from moonvit3d.checkpoints.files import CONFIG_NAMES, CheckpointFiles, Json, refuse_gguf
from moonvit3d.errors import CheckpointError


class HubFiles(CheckpointFiles):
    """`source` is the hub id, `revision` is the commit, and `folder` is that commit's snapshot in the cache."""

    on_hub = True

    def __init__(
        self,
        source: str,
        *,
        revision: str | None = None,
        cache_dir: StrPath | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> None:
        self.source, self.revision = source, revision
        self._cache_dir = None if cache_dir is None else Path(cache_dir)
        self._token, self._local_files_only = token, local_files_only
        self._absent: set[str] = set()  # the cache does not record what a mirror lacks
        self._config = self._fetch_config()
        super().__init__(self._config.parent)
        self.source, self.revision = source, self._config.parent.name  # the cache names a snapshot after its commit

    def require_config(self) -> Path:
        return self._config

    def names(self) -> list[str]:
        """The files at the top level. If the hub does not list them, these are the ones in the cache."""
        if self._listing is not None:
            return sorted(name for name in self._listing if "/" not in name and not name.startswith("."))
        self.find("model.safetensors")
        return super().names()

    def is_known_absent(self, name: str) -> bool:
        return name in self._absent or not isinstance(self._in_cache(name), str | None)

    def _in_cache(self, name: str) -> object:
        """The file's path, a marker if the cache has recorded it as absent, or None."""
        return try_to_load_from_cache(self.source, name, cache_dir=self._cache_dir, revision=self.revision)

    def _locate(self, name: str, must_know: bool) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if self.is_known_absent(name) or not (must_know or self._is_worth_fetching(name)):
            return None
        return self._fetch(name)

    def _is_worth_fetching(self, name: str) -> bool:
        """Neither an outage nor an expired token should keep a cached model from loading."""
        status = None if self._local_files_only else self._status(name)
        return status in (200, 404) or (status == 401 and not any(self.folder.glob("*.safetensors")))

    def _status(self, name: str) -> int | None:
        """From one request, without the retries of a download. None if no hub answers."""
        try:
            url = hf_hub_url(self.source, name, revision=self.revision)
            return 200 if get_hf_file_metadata(url, token=self._token).commit_hash else None
        except Exception as error:
            return http_status(error)

    @cached_property
    def _listing(self) -> list[str] | None:
        if not self._local_files_only:
            with suppress(Exception):  # a mirror may serve files only
                return HfApi(token=self._token).list_repo_files(self.source, revision=self.revision)
        return None

    def _fetch_config(self) -> Path:
        # A name that is cached comes first, since asking for the other one would need the hub.
        for name in sorted(CONFIG_NAMES, key=lambda name: not isinstance(self._in_cache(name), str)):
            if path := self._fetch(name):
                return path
        refuse_gguf(self.source, self._listing or [])
        raise CheckpointError(f"{self.source}: has no config.json. Check that this is a model.")

    def _fetch(self, name: str) -> Path | None:
        """None if the model surely lacks the file."""
        try:
            return self._download(name)
        except errors.LocalEntryNotFoundError as error:
            if http_status(error) == 404:
                self._check_mirror(name)
            elif not self.is_known_absent(name):
                cause = f"{name} is not in the cache, and the hub cannot be reached or is switched off"
                cause = explain_refusal(error) or f"{cause}. Check the connection, {USE_A_FOLDER}."
                raise CheckpointError(f"{self.source}: {cause}") from error
        except errors.EntryNotFoundError:
            pass
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.source}: has no revision '{self.revision}'. Check its spelling.") from error
        except Exception as error:  # the hub's HTTP client, and so its exceptions, change between releases
            reason = str(error).strip().partition("\n")[0]
            cause = explain_refusal(error) or f"fetching {name} failed ({reason}). Retry, {USE_A_FOLDER}."
            raise CheckpointError(f"{self.source}: {cause}") from error
        self._absent.add(name)
        return None

    def _download(self, name: str) -> Path:
        options: Json = {"revision": self.revision, "cache_dir": self._cache_dir, "token": self._token}
        try:
            return Path(hf_hub_download(self.source, name, local_files_only=self._local_files_only, **options))
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                with suppress(errors.LocalEntryNotFoundError):  # a read-only cache serves the commit that it has
                    return Path(hf_hub_download(self.source, name, local_files_only=True, **options))
            raise

    def _check_mirror(self, name: str) -> None:
        """A mirror answers a plain 404 whether the model lacks a file, or only the mirror does. Refuse the latter."""
        if name in CONFIG_NAMES:
            return
        # Without a listing, the best evidence is that the mirror does serve another file of this commit.
        is_absent = self._status(self._config.name) == 200 if self._listing is None else name not in self._listing
        if not is_absent:
            raise CheckpointError(
                f"{self.source}: the mirror does not serve {name} (HTTP 404), which the model may need. "
                f"Unset HF_ENDPOINT, {USE_A_FOLDER}."
            )
