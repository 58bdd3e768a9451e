"""The model of an index. It is loaded when it is first needed, and must be the one that made the rows."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moonvit3d._utils.files import StrPath
from moonvit3d._utils.text import fill_template
from moonvit3d.config import DEFAULT_MODEL, ModelIdentity, MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.index.locations import is_absolute
from moonvit3d.index.parts import Floats
from moonvit3d.sampling import Sampling

if TYPE_CHECKING:
    from moonvit3d.checkpoints import Checkpoint, TextEncoderFiles
    from moonvit3d.inference.encoder import Encoder
    from moonvit3d.inference.text_encoder import TextEncoder

_HUB_OPTIONS = ("cache_dir", "token", "local_files_only")


class IndexModel:
    """`stored` is None for a new index. `given` is a loaded model, its name, or None for the index's own."""

    def __init__(
        self,
        folder: Path,
        stored: ModelIdentity | None,
        given: "Encoder | StrPath | None",
        load_options: Mapping[str, Any] | None,
    ) -> None:
        self._folder, self._stored, self._options = folder, stored, load_options or {}
        self._name: str | None = fspath(given) if isinstance(given, str | PathLike) else None
        self._given: Encoder | None = None if isinstance(given, str | PathLike) else given
        if self._given is not None and not hasattr(self._given, "encode_text"):
            raise ValueError(f"encoder must be an Encoder, a hub id or a folder, not {given!r}.")
        # A commit on the hub cannot change, so nothing has to be loaded to know that it is still the same model.
        self._is_pinned = bool(stored and stored.revision and not self._given and self._name in (None, stored.source))
        self.needs_checking = given is not None and not self._is_pinned

    @cached_property
    def encoder(self) -> "Encoder":
        from moonvit3d.inference.encoder import Encoder

        if (encoder := self._given) is None:
            source, revision = self._source_and_revision()
            encoder = Encoder.from_pretrained(source, **{"revision": revision, **self._options})
        self.check(encoder.model.identity)
        return encoder

    def asked_precision(self) -> dict[str, Any]:
        """What the caller asked for, not what this machine chose. Passing a loaded model asks for its precision."""
        if self._given:
            return {"dtype": str(self._given.model.dtype), "quantize": self._given.model.identity.quantize}
        return {name: self._options.get(name) for name in ("dtype", "quantize")}

    def check(self, used: ModelIdentity) -> None:
        if self._stored and used.fingerprint != self._stored.fingerprint:
            raise ValueError(
                f"{self._folder}: was built by {self._stored}, not by {used}. "
                "Use that model, or index again into another folder."
            )

    def config(self) -> MoonViT3DConfig:
        """This reads no weights."""
        return self._given.config if self._given else self._checkpoint.config

    def encode_text(self, text: str) -> Floats:
        if self._is_pinned:  # the vision tower is not needed
            return self._text_encoder(fill_template(self.config().text_template, [text]))[0].numpy()
        self._require_text_files()  # for its error message
        return self.encoder.encode_text(text)[0].numpy()

    @cached_property
    def scale_and_bias(self) -> tuple[float, float] | None:
        """SigLIP's, if the model has them. They are read once, since the file may be replaced."""
        with suppress(CheckpointError):
            return self._require_text_files().scale_and_bias()
        return None

    def _require_text_files(self) -> "TextEncoderFiles":
        files = self._checkpoint.text_encoder_files if self._is_pinned else self.encoder.model.text_encoder_files
        if files is None:
            raise ValueError(
                f"{self._folder}: its model, {self._stored}, has no text encoder. Search by example with --like."
            )
        return files

    @cached_property
    def _text_encoder(self) -> "TextEncoder":
        import torch

        from moonvit3d.inference.text_encoder import TextEncoder

        return TextEncoder(self._require_text_files(), torch.device("cpu"), torch.float32)

    @cached_property
    def _checkpoint(self) -> "Checkpoint":
        from moonvit3d.checkpoints import open_checkpoint

        source, revision = self._source_and_revision()
        options = {name: self._options[name] for name in _HUB_OPTIONS if name in self._options}
        return open_checkpoint(source, revision=revision, **options)

    def _source_and_revision(self) -> tuple[str, str | None]:
        stored = self._stored
        if stored and stored.source and self._name in (None, stored.source):
            if is_absolute(stored.source) and not Path(stored.source).is_dir():
                raise CheckpointError(
                    f"{self._folder}: its model is no longer at {stored.source}. Say where it is (--model, encoder=)."
                )
            return stored.source, stored.revision
        if stored and self._name is None:
            raise ValueError(f"{self._folder}: was built by a model that is saved nowhere. Pass it as encoder=.")
        return DEFAULT_MODEL if self._name is None else self._name, None

    def check_sampling(self, given: Sampling, stored: Sampling) -> None:
        """An index keeps its sampling. An option may be given again, or may spell out a default of the checkpoint."""
        for name, value in given.to_dict().items():
            own = getattr(stored, name)
            if value != (self._default(name, stored) if own is None else own):
                raise ValueError(
                    f"{self._folder}: was built with {stored}, and this run has {name}={value!r}. "
                    "Leave that option out, or use another folder."
                )

    def _default(self, name: str, sampling: Sampling) -> object:
        """An unset option has the value of the config's field of the same name, with these exceptions."""
        config = self.config()
        exceptions = {
            "start_seconds": 0,
            "fps": None if sampling.num_frames else config.fps,
            "max_patches": config.max_frame_patches if config.max_frame_patches == config.max_image_patches else None,
        }
        return exceptions.get(name, getattr(config, name, None))
