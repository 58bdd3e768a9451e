"""Tells which family a checkpoint is, converts it, and checks it strictly."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

from einops import EinopsError
from huggingface_hub.errors import HFValidationError

from moonvit3d._utils.checks import check_format_version
from moonvit3d._utils.files import StrPath, expand_home
from moonvit3d.architectures import is_architecture
from moonvit3d.checkpoints.families import moonshot, native, native_vlm
from moonvit3d.checkpoints.families.family import Family, Tensors, with_time_weight
from moonvit3d.checkpoints.families.inflated import SIGLIP, SMOLVLM
from moonvit3d.checkpoints.files import CheckpointFiles, Json, conversion_error, refuse_gguf
from moonvit3d.checkpoints.hub_files import HubFiles
from moonvit3d.checkpoints.shards import INDEX, read_tensors
from moonvit3d.checkpoints.text_encoder import TextEncoderFiles
from moonvit3d.config import MoonViT3DConfig
from moonvit3d.errors import CheckpointError
from moonvit3d.sampling import Sampling

_INFLATED = {"siglip": SIGLIP, "siglip_vision_model": SIGLIP, "smolvlm": SMOLVLM, "idefics3": SMOLVLM}
_NAFLEX = ("siglip2", "siglip2_vision_model")  # SigLIP 2 at a fixed resolution has the type "siglip"
_REMEDY = "Check that config.json belongs to these weights, or download the checkpoint again."


class Checkpoint:
    """Opening one reads its config. Only `read` touches the weights."""

    def __init__(self, files: CheckpointFiles) -> None:
        self.files = files
        self.raw_config = raw = files.read_json(files.require_config())
        with self._translating_errors():
            self.family = self._identify(raw)
            if self.family is native.NATIVE:
                self.config, self.records = native.read_config(raw, files), native.fingerprinted_records(raw)
            else:
                preprocessor = {} if self.family is native_vlm.NATIVE_VLM else read_preprocessor_config(files)
                self.config, self.records = self.family.read_config(raw, preprocessor), {}
            self.rounded_from: dict[str, str] = dict(raw.get("rounded_from", {}))  # see `IdentityTracker`
        is_native, text_config = self.family is native.NATIVE, raw.get("text_config")
        has_text = raw.get("model_type") == "siglip" or (is_native and text_config is not None)
        self.text_encoder_files = TextEncoderFiles(files, text_config or {}, is_native) if has_text else None

    @cached_property
    def is_vlm(self) -> bool:
        """Whether it has a language model that `VideoLM` can load."""
        if self.family is native.NATIVE:
            return self.files.find(native.VLM_DESCRIPTION) is not None
        return self.family in (SMOLVLM, native_vlm.NATIVE_VLM)

    @property
    def sampling(self) -> Sampling:
        """The sampling that a VLM was saved with."""
        if not self.is_vlm or self.family is SMOLVLM:
            return Sampling()
        with self._translating_errors():
            return Sampling.from_stored(native_vlm.read_processor_settings(self.files).get("sampling", {}))

    def read(self) -> tuple[MoonViT3DConfig, Tensors]:
        """The config, and the tensors under our names. For an extract, only the tensors tell its projector."""
        theirs = read_tensors(self.files, self.family.is_vision)
        with self._translating_errors():
            if not theirs:
                raise ValueError("it holds no vision tensors")
            config, tensors = self.family.convert(self.config, theirs)
        lacks_projector = config.projector != "none" and not any(name.startswith("projector.") for name in tensors)
        if lacks_projector and self.family is moonshot.MOONSHOT and not self.files.find(INDEX):
            message = f"{self.files.source} holds a tower and no projector, so its tokens are merged tower features."
            warnings.warn(message, stacklevel=2)
            config = replace(config, projector="none")
        return config, with_time_weight(tensors)

    def check(self, tensors: Tensors, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise unless the tensors are exactly those that the model has."""
        with self._translating_errors():
            patch_weight, size = tensors.get("tower.patch_embed.weight"), self.config.patch_size
            if patch_weight is not None and patch_weight.shape[1:] == (size, size, 3) and size != 3:
                raise conversion_error(self.files.source, "an MLX")  # its convolutions have their channels last
            for problem, names in (("missing", shapes.keys() - tensors), ("unexpected", tensors.keys() - shapes)):
                if names:
                    listed = ", ".join(sorted(map(self.family.their_name, names))[:3])
                    raise ValueError(f"{problem} vision tensors ({len(names)} in all): {listed}")
            for name, tensor in tensors.items():
                theirs, found, wanted = self.family.their_name(name), tuple(tensor.shape), tuple(shapes[name])
                if found != wanted:
                    raise ValueError(f"{theirs} has shape {found}, where the config needs {wanted}")
                if not tensor.is_floating_point() or tensor.element_size() < 2:
                    raise ValueError(f"{theirs} is {tensor.dtype}, and quantized weights cannot be loaded")

    def _identify(self, raw: Json) -> Family:
        if native.recognises(raw):
            is_encoder = raw["model_type"] == native.MODEL_TYPE
            newest = native.FORMAT_VERSION if is_encoder else native_vlm.FORMAT_VERSION
            check_format_version(raw["format_version"], newest, self.files.folder / "config.json", CheckpointError)
            self.files.verify_manifest("config.json", raw)
            return native.NATIVE if is_encoder else native_vlm.NATIVE_VLM
        if "group_size" in (raw.get("quantization") or ()):  # MLX's key; transformers' is `quantization_config`
            raise conversion_error(self.files.source, "an MLX")
        if raw.get("model_type") in _INFLATED:
            return _INFLATED[raw["model_type"]]
        if raw.get("model_type") in _NAFLEX:
            raise CheckpointError(
                f"{self.files.source}: is SigLIP 2 NaFlex, whose patch embedding and resizing are not supported. "
                "Use a fixed-resolution SigLIP or SigLIP 2, such as google/siglip2-base-patch16-224."
            )
        if moonshot.architecture(raw):
            return moonshot.MOONSHOT
        raise CheckpointError(
            f"{self.files.source}: in config.json, the model type {raw.get('model_type')!r} is unknown. Use a "
            "checkpoint of Kimi K2.5, Kimi K3, Kimi-VL, MoonViT, LocateAnything, SigLIP or SmolVLM, or a folder from "
            "save_pretrained."
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Adds the checkpoint's name to a converter's error. A config of the wrong structure can raise any of these."""
        try:
            yield
        except CheckpointError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, EinopsError) as error:
            cause = str(error).rstrip(".") if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            raise CheckpointError(f"{self.files.source}: {cause}. {_REMEDY}") from error


def open_checkpoint(source: StrPath, **hub_options: Any) -> Checkpoint:
    """Read the config of a folder or a hub id, and no weights. The options are those of `HubFiles`."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise CheckpointError(f"A model is named by a hub id or a folder, not {source!r}.")
    if (path := expand_home(source)).is_dir():
        return Checkpoint(CheckpointFiles(path))
    refuse_gguf(source, [path.suffix])
    if path.exists():
        raise CheckpointError(f"{source}: is a file. Pass the folder that holds config.json and the weights.")
    if is_architecture(source):
        raise CheckpointError(
            f"{source}: names an architecture, which has no weights. Pass a folder, or a hub id such as "
            "moonshotai/Kimi-K2.5."
        )
    if not isinstance(source, str) or source.startswith((".", "~")) or PureWindowsPath(source).anchor:
        raise CheckpointError(f"{source}: no such folder. Check the path, or pass a hub id.")
    try:
        return Checkpoint(HubFiles(source, **hub_options))
    except HFValidationError as error:
        raise CheckpointError(f"{source}: is neither a folder nor a valid hub id. Check the name.") from error


def read_preprocessor_config(files: CheckpointFiles) -> Json:
    """The image processor's settings, if any. transformers 5 nests them in the processor's file, which comes first."""
    nested, separate = "processor_config.json", "preprocessor_config.json"
    # A model that was fetched before must load without the hub, even if the cache cannot tell which files it has.
    was_fetched = files.is_known_absent(separate) or any(
        path.name == separate or path.suffix == ".safetensors" for path in files.folder.iterdir()
    )
    processor = files.read_json(path) if (path := files.find(nested, must_know=not was_fetched)) else {}
    if isinstance(processor.get("image_processor"), dict):
        return {**processor["image_processor"], "video_processor": processor.get("video_processor")}
    if path := files.find(separate, must_know=not was_fetched):
        return files.read_json(path)
    if not files.is_known_absent(separate) or not (processor or files.is_known_absent(nested)):
        warnings.warn(
            f"{files.source}: the cache has no preprocessor config, and the hub cannot be asked for one, so the "
            "default preprocessing is used. Load the model once with access to the hub to be sure.",
            stacklevel=2,
        )
    return {}
