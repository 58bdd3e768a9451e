"""Decides which model serves an index, and loads it only when it is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from moonvit3d.checkpoints import open_checkpoint
from moonvit3d.config import ModelIdentity, MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.inference.encoder import Encoder


@dataclass(frozen=True)
class LoadOptions:
    """What the command line passes instead of an encoder."""

    source: str | None = None  # None: the index's own model
    default_source: str | None = None  # for a new index
    options: Mapping[str, Any] = field(default_factory=dict)  # of Encoder.from_pretrained
    fastest: bool = False  # with no dtype given, bfloat16 on a CPU that has it


class LazyEncoder:
    def __init__(self, folder: Path, stored: ModelIdentity | None, given: Encoder | LoadOptions | None) -> None:
        """`stored` is None for a new index."""
        if not isinstance(given, Encoder | LoadOptions | None):
            raise ValueError(f"encoder must be an Encoder, not {given!r}. Load one with Encoder.from_pretrained.")
        self._folder, self._stored = folder, stored
        self._loaded = given if isinstance(given, Encoder) else None
        self._loading = given if isinstance(given, LoadOptions) else LoadOptions()
        self.is_given = bool(self._loaded or self._loading.source or self._loading.options.get("quantize"))

    def config(self) -> MoonViT3DConfig:
        """Without reading any weights."""
        if self._loaded:
            return self._loaded.config
        source, revision = self._source_and_revision()
        return open_checkpoint(source, revision=revision).config

    @cached_property
    def encoder(self) -> Encoder:
        encoder = self._loaded or self._load()
        self.check(encoder.model.identity)
        return encoder

    def check(self, used: ModelIdentity) -> None:
        if self._stored and used.fingerprint != self._stored.fingerprint:
            raise ValueError(
                f"{self._folder}: was built by {self._stored}, not by {used}. "
                "Use that model, or index again into another folder."
            )

    def _source_and_revision(self) -> tuple[str, str | None]:
        stored, source = self._stored, self._loading.source
        if stored and stored.source and source in (None, stored.source):
            if Path(stored.source).is_absolute() and not Path(stored.source).is_dir():
                raise CheckpointError(
                    f"{self._folder}: its model is no longer at {stored.source}. Say where it is (--model, encoder=)."
                )
            return stored.source, stored.revision
        if stored and source is None:
            raise ValueError(f"{self._folder}: was built by a model that is saved nowhere. Pass it as encoder=.")
        if (source := source or self._loading.default_source) is None:
            raise ValueError(f"{self._folder}: holds no index yet, so a model is needed. Pass encoder=.")
        return source, None

    def _load(self) -> Encoder:
        source, revision = self._source_and_revision()
        options = dict(self._loading.options)
        if self._stored and "quantize" in options:  # a build passes it; a search needs no int8 hardware
            options["quantize"] = options["quantize"] or self._stored.quantize
        if self._loading.fastest:
            options["quantize"] = options.get("quantize") or "auto"
        return Encoder.from_pretrained(source, revision=revision, **options)
